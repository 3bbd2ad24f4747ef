// Fits plans to lists of words, and writes those lists.
#pragma once

#include "rows/forms.h"

namespace featstore::rows {

constexpr size_t kNoFit = SIZE_MAX / 4;  // as a size

// For lists of up to `most` words.
class ListCoder {
 public:
  ListCoder(size_t most, const KernelSet& kernels);

  // One mean and one k for all the words. With `is_for_all`, each word is sure to fit.
  Plan Fit(const Words& words, bool is_for_all);

  // A mean and a k for each of `width` columns. They go to `columns`.
  Plan FitColumns(const Words& words, size_t width, Columns* columns);

  // The size of a list without its plan, or kNoFit.
  size_t Measure(const Plan& plan, const Words& words);

  // Of the list that was measured last.
  double MeanHighPart() const {
    return static_cast<double>(high_sum_) / static_cast<double>(count_);
  }
  uint8_t* Write(uint8_t* out) const;  // and up to 8 bytes more

 private:
  Plan Split(const Words& words);

  const KernelSet& kernels_;
  const Scratch heads_, codes_, tails_;
  Plan plan_;
  size_t count_ = 0, high_bytes_ = 0;
  uint64_t high_sum_ = 0;
};

}  // namespace featstore::rows
