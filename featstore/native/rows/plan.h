// A plan: how a list of words is cut up and Rice-coded (spec/rows.md).
#pragma once

#include <array>
#include <vector>

#include "rice/block.h"

namespace featstore::rows {

// What a row holds in place of its values: the low bits of its first byte.
enum class Form : uint8_t { kWords, kFloat16, kBfloat16, kFloat32, kGrid, kWhole, kSteps };
constexpr int kForms = 7;

// The rest of that byte.
enum class Method : uint8_t { kShared, kOwn, kSparse };
constexpr int kMethodShift = 3;

constexpr size_t kMaxRowWords = size_t{1} << 19;  // A complex value is two.

// The zigzagged distance of an exponent from its mean, for each rank. This is the order of their
// frequencies in bell-shaped data.
constexpr std::array<uint8_t, 16> kByRank = {0, 2, 1, 3, 5, 4, 7, 9, 11, 6, 13, 15, 8, 10, 12, 14};

struct WordType {
  uint8_t size = 4;
  bool is_signed = true;
  uint8_t fraction_bits = 0;  // of a float's head, below its exponent; 0 for an integer

  bool IsFloat() const { return fraction_bits > 0; }
  int MostTailBytes() const { return std::max(size - 2, 0); }
};

// A column's rows, with a complex value as two floats.
struct RowType {
  DType dtype;
  size_t parts;  // of a value
  size_t count, frames;
  int tick_power;

  RowType(DType value_dtype, size_t values, size_t frame_count, int power);

  size_t Size() const { return count * SizeOf(dtype); }
  bool IsOneInteger() const;
  bool HasForms() const { return dtype == DType::kFloat32 || dtype == DType::kFloat64; }
  DType StoredAs(Form form) const;  // float32 for ticks
  WordType WordsOf(Form form) const;
};

struct WordSummary {
  uint64_t least, most;  // with their signs extended
  uint64_t any;          // the OR of all
  size_t nonzero;
};

struct HeadSummary {
  uint64_t sum;
  uint16_t least, most;
};

struct HighSummary {
  uint64_t sum;
  bool is_in_range;
};

// The part of a plan that differs between columns.
struct Columns {
  struct alignas(32) Line {
    uint8_t bytes[32];
  };

  size_t width = 0;
  int shift = 0;                    // A mean is the plan's, and a byte shifted by this.
  std::vector<uint16_t> means, ks;  // each with a vector's worth of zeros after it
  size_t low_bytes = 0;             // of `width` codes
  bool is_wide = false;             // These two are the work of KernelSet::plan_columns.
  std::vector<Line> unpackers;

  void Resize(size_t count);
  void CountLowBytes();
};

struct Plan {
  Fold fold = Fold::kZigzag;
  uint8_t tail_bytes = 0, k = 0, kept_bits = 0;
  uint16_t mean = 0;
  uint64_t base = 0;
  const Columns* columns = nullptr;

  // The base that puts zero in the middle of the heads.
  uint64_t CentredBase() const { return 0 - (uint64_t{1} << (15 + 8 * tail_bytes)); }

  size_t LowBytes(size_t count) const {
    return columns != nullptr ? count / columns->width * columns->low_bytes : (count * k + 7) / 8;
  }

  size_t Size() const;
  uint8_t* Write(uint8_t* out) const;

  // Takes the plan off `bytes`. False if it is malformed, or has columns and no `room` for them.
  bool Read(Bytes* bytes, size_t count, Columns* room);
};

inline Bytes After(Bytes bytes, size_t skipped) {
  return {bytes.data + skipped, bytes.size - skipped};
}

}  // namespace featstore::rows
