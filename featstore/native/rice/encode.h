// Encodes Rice chunks. Each function gives no bytes if it cannot keep the values.
#pragma once

#include "lilcom/encode.h"
#include "rice/fit.h"

namespace featstore {

// The values that lilcom gives. The chunk is lilcom's own where that is smaller.
Encoded EncodeGrid(const float* values, const Shape& shape, int tick_power,
                   const KernelSet& kernels);

// Each frame's error is at most `error` times its norm. A 1-D chunk is one frame.
Encoded EncodeRelative(const float* values, const Shape& shape, double error,
                       const KernelSet& kernels);

struct ValueType {
  size_t size;        // 1, 2, 4 or 8 bytes
  bool is_signed;     // of integers
  int fraction_bits;  // of floats: those of the top 16 that are not the exponent's. 0 for integers.
};

Encoded EncodeExact(const uint8_t* values, const Shape& shape, ValueType type,
                    const KernelSet& kernels);

// The code of each frame's step, or none where EncodeRelative gives nothing. `ticks` needs room for
// a vector more.
List RoundFrames(const float* values, size_t frames, size_t span, double error, int32_t* ticks,
                 const KernelSet& kernels);

}  // namespace featstore
