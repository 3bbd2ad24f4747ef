// Decodes lilcom chunks.
#pragma once

#include <vector>

#include "lilcom/chunk.h"

namespace featstore {

// Runs every job and sets its outcome. The chunks lie in one allocation, with kSlack at each end.
void Decode(std::vector<Job>& jobs, Isa isa);

// One chunk of any shape, value by value.
void DecodeScalar(Job& job, Isa isa);

#if FEATSTORE_HAS_AVX2
// Lanes address bits with 32-bit integers, so the chunks of one call lie within this many bytes.
constexpr size_t kLaneSpan = size_t{1} << 27;

// Many chunks at once, one to a lane. They share a frame size and an arithmetic, predict from the
// previous frame and the previous value only, and lie after `base`. This uses up their streams.
void DecodeLanes(Job* const* jobs, size_t count, const uint8_t* base);
#endif

}  // namespace featstore
