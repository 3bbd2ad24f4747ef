#include "pipeline/record.h"

#include <algorithm>

namespace featstore {
namespace {

constexpr uint8_t kLilcomCodec = 1, kFloat32 = 11, kFusedArithmetic = 2;

// Gives the rank, or 0 for a shape that lilcom cannot hold.
int ParseShape(const uint8_t* bytes, size_t size, uint64_t* shape) {
  int rank = 0;
  for (size_t at = 0; at < size; ++rank) {
    if (rank == kMaxRank) return 0;
    shape[rank] = 0;
    for (int shift = 0;; shift += 7) {
      if (at == size || shift > 42) return 0;
      shape[rank] |= uint64_t{bytes[at] & 127u} << shift;
      if (bytes[at++] < 128) break;
    }
    if (shape[rank] == 0) return 0;
  }
  return rank;
}

}  // namespace

bool ParseKey(std::string_view key, std::vector<uint64_t>* bounds) {
  uint64_t offset = 0;
  size_t numbers = 0;
  for (size_t at = 0; at <= key.size(); ++at, ++numbers) {
    uint64_t value = 0;
    const size_t start = at;
    for (; at < key.size() && key[at] != ','; ++at) {
      if (key[at] < '0' || key[at] > '9' || at - start == 15) return false;
      value = value * 10 + (key[at] - '0');
    }
    if (at == start || numbers > kMaxChunks) return false;
    if (numbers > 0 && (value == 0 || value > INT32_MAX)) return false;
    bounds->push_back(offset += value);
  }
  return numbers >= 2;
}

bool Layout::HasFramesOf(const Layout& other) const {
  return rank == other.rank && std::equal(frame_shape, frame_shape + rank - 1, other.frame_shape);
}

bool Layout::HasFramesOf(const Chunk& chunk) const {
  return rank == chunk.rank && std::equal(frame_shape, frame_shape + rank - 1, chunk.shape + 1);
}

bool ParseLocator(const uint8_t* end, size_t available, const uint64_t* bounds, size_t chunks,
                  Crc32c crc, Locator* locator) {
  if (available < kLocatorTail) return false;
  const uint8_t* tail = end - kLocatorTail;
  const size_t shape_size = tail[21];
  locator->size = 8 * chunks + shape_size + kLocatorTail;
  if (shape_size > kMaxShapeBytes || locator->size > available) return false;
  const uint8_t* table = end - locator->size;
  locator->checksum = Load<uint32_t>(end - 4);
  const uint32_t seed = crc(0, reinterpret_cast<const uint8_t*>(bounds), 8);
  if (crc(seed, table, locator->size - 4) != locator->checksum) return false;
  for (size_t i = 0; i < chunks; ++i) {
    if (Load<uint32_t>(table + 8 * i) != bounds[i + 1] - bounds[i]) return false;
  }

  if (tail[16] != kLilcomCodec || tail[17] != kFloat32 || tail[19] > kFusedArithmetic) return false;
  locator->id_hash = Load<uint64_t>(tail);
  locator->tick_power = static_cast<int8_t>(tail[18]);
  if (std::abs(locator->tick_power) > 20) return false;
  locator->fused = tail[19] == kFusedArithmetic;
  locator->time_axis = tail[20];

  uint64_t shape[kMaxRank];
  Layout& layout = locator->layout;
  layout.rank = ParseShape(tail - shape_size, shape_size, shape);
  layout.chunk_frames = Load<uint32_t>(tail + 12);
  if (locator->time_axis >= layout.rank || layout.chunk_frames == 0) return false;
  layout.frames = shape[locator->time_axis];
  uint64_t values = std::min<uint64_t>(layout.frames, layout.chunk_frames);
  for (int axis = 0, kept = 0; axis < layout.rank; ++axis) {
    if (axis == locator->time_axis) continue;
    if (shape[axis] > kMaxChunkValues || (values *= shape[axis]) > kMaxChunkValues) return false;
    layout.frame_shape[kept++] = static_cast<uint32_t>(shape[axis]);
  }
  return values <= kMaxChunkValues && (layout.frames - 1) / layout.chunk_frames + 1 == chunks;
}

}  // namespace featstore
