// How an array is cut into chunks and coded: featstore/format/layout.py, with time first.
#pragma once

#include <algorithm>

#include "cpu.h"

namespace featstore {

constexpr int kMaxArrayRank = 32;
constexpr uint64_t kMaxValues = uint64_t{1} << 48;
constexpr uint64_t kMaxChunks = uint64_t{1} << 20;
constexpr uint64_t kMaxDecodedChunk = uint64_t{1} << 30;

// The codes of spec/format.md.
enum class DType : uint8_t {
  kInt8 = 2,
  kInt16,
  kInt32,
  kInt64,
  kUint8,
  kUint16,
  kFloat16 = 10,
  kFloat32,
  kFloat64,
  kComplex64,
  kComplex128,
  kBfloat16
};
enum class Arithmetic : uint8_t { kExact, kSeparate, kFused };

// Zero for an unknown dtype.
inline size_t SizeOf(DType dtype) {
  constexpr uint8_t kSizes[] = {0, 1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8, 8, 16, 2, 1, 1, 1, 1, 1};
  const auto code = static_cast<size_t>(dtype);
  return code < sizeof kSizes ? kSizes[code] : 0;
}

// Whether the kernel casts between two different dtypes. NumPy does any other cast.
inline bool CanCast(DType from, DType to) {
  const auto is_float = [](DType d) {
    return d == DType::kFloat32 || d == DType::kFloat16 || d == DType::kBfloat16;
  };
  const bool is_short = from == DType::kUint8 || from == DType::kInt16 || from == DType::kUint16 ||
                        from == DType::kInt32;
  return is_short ? to == DType::kInt64 || to == DType::kFloat32
                  : is_float(from) && is_float(to) && from != to;
}

struct Layout {
  uint64_t frames = 1;
  uint64_t frame_values = 1;
  uint32_t chunk_frames = 1;
  uint8_t codec = 0;
  DType dtype = DType::kFloat32;  // of the values as they read back
  int8_t tick_power = 0;
  Arithmetic arithmetic = Arithmetic::kExact;
  uint32_t relative_error = 0;  // as the bits of a float32
  uint8_t rank = 0;
  uint8_t time_axis = 0;
  uint64_t frame_shape[kMaxArrayRank - 1];  // FrameRank() sizes

  // False if the shape is over a limit.
  template <typename Size>
  bool SetShape(const Size* shape, size_t shape_rank, size_t shape_time_axis) {
    if (shape_rank > kMaxArrayRank || shape_time_axis >= std::max<size_t>(shape_rank, 1)) {
      return false;
    }
    rank = static_cast<uint8_t>(shape_rank), time_axis = static_cast<uint8_t>(shape_time_axis);
    frames = frame_values = 1;
    uint64_t product = 1;
    for (size_t axis = 0, kept = 0; axis < rank; ++axis) {
      const uint64_t size = shape[axis];
      if (__builtin_mul_overflow(product, std::max<uint64_t>(size, 1), &product)) return false;
      if (axis == time_axis) {
        frames = size;
      } else {
        frame_values *= frame_shape[kept++] = size;
      }
    }
    return product <= kMaxValues;
  }

  size_t FrameRank() const { return rank == 0 ? 0 : rank - 1; }
  bool HasValues() const { return frames > 0 && frame_values > 0; }
  uint64_t ChunkCount() const { return HasValues() ? (frames - 1) / chunk_frames + 1 : 1; }

  uint64_t FramesIn(uint64_t chunk) const {
    return std::min<uint64_t>(chunk_frames, frames - chunk * chunk_frames);
  }

  template <typename Size>
  bool HasFrameShape(const Size* shape, size_t shape_rank) const {
    return FrameRank() == shape_rank && std::equal(shape, shape + shape_rank, frame_shape);
  }
};

}  // namespace featstore
