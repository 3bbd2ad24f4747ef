// A lilcom chunk's header, and the job of decoding some of its frames.
#pragma once

#include <cmath>
#include <cstdlib>

#include "lilcom/stream.h"

namespace featstore {

constexpr int kMaxRank = 15;
constexpr size_t kMaxChunkHeader = 160;  // 32 integers of 34 bits, and the magic
constexpr uint64_t kMaxChunkValues = uint64_t{1} << 28;

struct Chunk {
  Stream codes;  // at the first code
  int rank;
  int tick_power;
  uint32_t shape[kMaxRank];
  int32_t coefficients[kMaxRank];
  uint32_t frame_size;  // values in one step of axis 0

  // False if the bytes do not start a chunk within the limits. Needs kSlack around them.
  bool Open(const uint8_t* bytes, size_t size) {
    if (size < 3 || bytes[0] != 0x4C || bytes[1] != 0) return false;
    codes.Open(bytes + 2, size - 2);
    if (!ReadInteger(1, kMaxRank, &rank) || !ReadInteger(-20, 20, &tick_power)) return false;
    uint64_t values = 1;
    for (int axis = 0; axis < rank; ++axis) {
      int extent;
      if (!ReadInteger(1, INT32_MAX, &extent) || !ReadInteger(-256, 256, &coefficients[axis])) {
        return false;
      }
      shape[axis] = extent;
      values *= extent;
      if (values > kMaxChunkValues) return false;
    }
    frame_size = static_cast<uint32_t>(values / shape[0]);
    return true;
  }

  float Step() const { return std::ldexp(1.0f, tick_power); }
  float Weight(int axis) const { return coefficients[axis] / 256.0f; }

  // Whether a rounding difference can grow from value to value.
  bool IsUnstable() const {
    int sum = 0;
    for (int axis = 0; axis < rank; ++axis) sum += std::abs(coefficients[axis]);
    return sum > 256;
  }

 private:
  bool ReadInteger(int low, int high, int* result) {
    uint32_t value;
    if (!codes.Next(&value)) return false;
    *result = ToSigned(value);
    return low <= *result && *result <= high;
  }
};

enum class Outcome : uint8_t { kDecoded, kMalformed, kDiverged };

// Frames [first, last) of a chunk go to `out`. Needs first < last <= shape[0].
struct Job {
  Chunk chunk;
  uint32_t first;
  uint32_t last;
  bool fused;  // the arithmetic of lilcom's Arm build
  float* out;
  Outcome outcome;

  uint64_t Work() const { return uint64_t{last} * chunk.frame_size; }

  // Judges the job once `codes` has delivered the last frame's last value.
  void Finish(const Stream& codes, float last_value) {
    if (last == chunk.shape[0] && !codes.AtEnd()) {
      outcome = Outcome::kMalformed;
    } else {
      const bool sane = std::fabs(last_value) < chunk.Step() * 0x1p40f;  // false for NaN too
      outcome = sane ? Outcome::kDecoded : Outcome::kDiverged;
    }
  }
};

}  // namespace featstore
