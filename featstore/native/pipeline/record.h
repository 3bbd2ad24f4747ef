// Storage keys and locators (spec/format.md), as far as a batch of lilcom records needs them.
// Whatever these functions decline, featstore/format parses, and explains if it is wrong.
#pragma once

#include <string_view>
#include <vector>

#include "lilcom/chunk.h"

namespace featstore {

using Crc32c = uint32_t (*)(uint32_t crc, const uint8_t* data, size_t size);

constexpr size_t kMaxChunks = size_t{1} << 20;
constexpr size_t kLocatorTail = 26;
constexpr size_t kMaxShapeBytes = 48;

// How far before the first chunk the locator can start.
inline size_t LocatorReach(size_t chunks) { return 8 * chunks + kMaxShapeBytes + kLocatorTail; }

// Appends the offset of each chunk, then the end of the last.
bool ParseKey(std::string_view key, std::vector<uint64_t>* bounds);

// An array's geometry, with time as the first axis.
struct Layout {
  uint64_t frames = 0;
  uint32_t chunk_frames = 0;
  int rank = 0;
  uint32_t frame_shape[kMaxRank] = {};  // rank - 1 sizes

  bool HasFramesOf(const Layout& other) const;
  bool HasFramesOf(const Chunk& chunk) const;
};

struct Locator {
  Layout layout;
  uint64_t id_hash;
  uint32_t checksum;
  size_t size;  // from the chunk table's start to the first chunk
  int time_axis;
  int tick_power;
  bool fused;
};

// Checks the locator that ends at `end` against its checksum and the key's `bounds`.
// `available` bytes lie before `end`.
bool ParseLocator(const uint8_t* end, size_t available, const uint64_t* bounds, size_t chunks,
                  Crc32c crc, Locator* locator);

}  // namespace featstore
