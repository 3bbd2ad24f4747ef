// Encodes lilcom chunks with exact predictors (spec/lilcom.md).
#pragma once

#include "buffer.h"
#include "lilcom/chunk.h"

namespace featstore {

struct Encoded {
  Buffer memory;
  const uint8_t* data = nullptr;
  size_t size = 0;  // Zero if a value is NaN, infinite or 2^23 steps or more from zero.
};

// Needs a rank of 1 to kMaxRank, 1 to kMaxChunkValues values, and a tick_power of -20 to 20.
Encoded Encode(const float* values, const uint32_t* shape, int rank, int tick_power, Isa isa);

}  // namespace featstore
