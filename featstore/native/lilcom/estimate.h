// A quick guess at the size of a lilcom chunk, from short windows all over it. It errs low.
#pragma once

#include <array>
#include <numeric>
#include <vector>

#include "rice/bits.h"

namespace featstore {

constexpr size_t kEstimateWindows = 32, kEstimateWindow = 18;

// The fields of the values inside each window, as in spec/lilcom.md. A `stride` of 0 predicts
// nothing. The windows are the inner loops, which then become vector code.
inline std::array<int16_t, kEstimateWindows> WindowBits(const int32_t* ticks, size_t spacing,
                                                        size_t stride) {
  using Row = std::array<int16_t, kEstimateWindows>;
  Row widths[kEstimateWindow], bits = {};
  for (size_t w = 0; w < kEstimateWindows; ++w) {
    for (size_t j = 0, i = w * spacing; j < kEstimateWindow; ++j, ++i) {
      const uint64_t code = Zigzag(ticks[i] - (stride > 0 && i >= stride ? ticks[i - stride] : 0));
      // The exponent is the bit length. Baseline x86 counts zeros slowly on AMD processors.
      const auto odd = static_cast<double>(static_cast<int64_t>(2 * code + 1));
      widths[j][w] = static_cast<int16_t>(
          (Load<uint64_t>(reinterpret_cast<const uint8_t*>(&odd)) >> 52) - 1023);
    }
  }
  const auto limit = [](Row& own, const Row& neighbour) {
    for (size_t w = 0; w < kEstimateWindows; ++w) {
      own[w] = std::max(own[w], static_cast<int16_t>(neighbour[w] - 1));
    }
  };
  for (size_t j = 1; j < kEstimateWindow; ++j) limit(widths[j], widths[j - 1]);
  for (size_t j = kEstimateWindow - 1; j > 0; --j) limit(widths[j - 1], widths[j]);
  for (size_t j = 1; j + 1 < kEstimateWindow; ++j) {
    for (size_t w = 0; w < kEstimateWindows; ++w) {
      const int16_t before = widths[j - 1][w], own = widths[j][w], after = widths[j + 1][w];
      const int changes = static_cast<int>(after != own);
      const int top_is_stored = static_cast<int>(std::max(before, after) > own);
      bits[w] = static_cast<int16_t>(
          bits[w] + ((own + changes + top_is_stored) & -static_cast<int>(own > 0)));
    }
  }
  return bits;
}

// Zero where samples say too little: for a small chunk, or one whose windows differ too much.
inline uint64_t EstimateLilcomBits(const int32_t* ticks, const std::vector<size_t>& shape) {
  constexpr size_t kWindows = kEstimateWindows, kWindow = kEstimateWindow;
  size_t count = 1;
  for (const size_t size : shape) count *= size;
  if (count < 4 * kWindows * kWindow) return 0;
  const size_t spacing = ((count - kWindow) / (kWindows - 1) - 1) | 1;
  uint64_t least = UINT64_MAX;
  for (size_t axis = 0, stride = count; axis <= shape.size(); ++axis) {
    if (axis < shape.size() && shape[axis] == 1) continue;
    stride = axis < shape.size() ? stride / shape[axis] : 0;
    const auto each = WindowBits(ticks, spacing, stride);
    const auto [fewest, most] = std::minmax_element(each.begin(), each.end());
    const uint64_t bits = std::accumulate(each.begin(), each.end(), uint64_t{0});
    least = std::min(least, *most > 3 * *fewest ? 0 : bits);
  }
  return least * count / (kWindows * (kWindow - 2));
}

}  // namespace featstore
