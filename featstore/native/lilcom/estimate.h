// A quick guess at the size of a lilcom chunk, from short windows all over it. It errs low.
#pragma once

#include <vector>

#include "rice/bits.h"

namespace featstore {

// The fields of the values inside a window, as in spec/lilcom.md. A `stride` of 0 predicts nothing.
template <size_t kWindow>
uint64_t WindowBits(const int32_t* ticks, size_t start, size_t stride) {
  int widths[kWindow];
  for (size_t j = 0; j < kWindow; ++j) {
    const size_t i = start + j;
    widths[j] = BitLength(Zigzag(ticks[i] - (stride > 0 && i >= stride ? ticks[i - stride] : 0)));
    if (j > 0) widths[j] = std::max(widths[j], widths[j - 1] - 1);
  }
  for (size_t j = kWindow - 1; j > 0; --j) widths[j - 1] = std::max(widths[j - 1], widths[j] - 1);
  uint64_t bits = 0;
  for (size_t j = 1; j + 1 < kWindow; ++j) {
    const int changes = widths[j + 1] != widths[j] ? 1 : 0;
    const int top_is_stored = std::max(widths[j - 1], widths[j + 1]) > widths[j] ? 1 : 0;
    bits += widths[j] > 0 ? widths[j] + changes + top_is_stored : 0;
  }
  return bits;
}

// Zero where samples say too little: for a small chunk, or one whose windows differ too much.
inline uint64_t EstimateLilcomBits(const int32_t* ticks, const std::vector<size_t>& shape) {
  constexpr size_t kWindows = 32, kWindow = 18;
  size_t count = 1;
  for (const size_t size : shape) count *= size;
  if (count < 4 * kWindows * kWindow) return 0;
  const size_t spacing = ((count - kWindow) / (kWindows - 1) - 1) | 1;
  uint64_t least = UINT64_MAX;
  for (size_t axis = 0, stride = count; axis <= shape.size(); ++axis) {
    if (axis < shape.size() && shape[axis] == 1) continue;
    stride = axis < shape.size() ? stride / shape[axis] : 0;
    uint64_t bits = 0, most = 0, fewest = UINT64_MAX;
    for (size_t window = 0; window < kWindows; ++window) {
      const uint64_t some = WindowBits<kWindow>(ticks, window * spacing, stride);
      bits += some, most = std::max(most, some), fewest = std::min(fewest, some);
    }
    least = std::min(least, most > 3 * fewest ? 0 : bits);
  }
  return least * count / (kWindows * (kWindow - 2));
}

}  // namespace featstore
