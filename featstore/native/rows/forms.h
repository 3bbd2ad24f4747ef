// Chooses what a row holds in place of its values: ticks, narrower floats, or the values' words.
#pragma once

#include "rows/plan.h"
#include "scratch.h"

namespace featstore::rows {

// kKeptSteps rounds nothing. It is for rows that kRelative once rounded, whose steps it finds
// again.
enum class Rounding : uint8_t { kNone, kGrid, kRelative, kKeptSteps };

struct Settings {
  RowType type;
  Rounding rounding;
  double error;  // that each frame stays within
};

struct Words {
  const uint8_t* data = nullptr;
  size_t count = 0;
  WordType type;
  WordSummary summary{};
};

struct FormedRow {
  Form form = Form::kWords;
  Words words;
  List steps;
  const uint8_t* values = nullptr;  // of the row's dtype, before any rounding
  bool is_off_grid = false;         // The grid cannot hold it, so it is exact.
};

class Former {
 public:
  // `source` is the rows' dtype, or for float32 rows a 16-bit float.
  Former(const Settings& settings, DType source, const KernelSet& kernels);

  // The result holds until the next call.
  FormedRow FormOf(const uint8_t* row) const;

 private:
  bool RoundToGrid(const float* values, FormedRow* row) const;
  bool RoundToSteps(const float* values, FormedRow* row) const;
  bool KeepSteps(const float* values, FormedRow* row) const;
  void KeepFloats(const float* values, FormedRow* row) const;
  void Set(Form form, const void* words, FormedRow* row) const;

  const Settings& settings_;
  const DType source_;
  const KernelSet& kernels_;
  const size_t count_;
  const Scratch floats_, ticks_, halves_;
};

}  // namespace featstore::rows
