#include "pipeline/locator.h"

namespace featstore {
namespace {

constexpr size_t kTailSize = 26;
constexpr size_t kMaxShapeBytes = 48;
constexpr size_t kMaxDigits = 15;

bool ParseShape(Bytes packed, size_t time_axis, Layout* layout) {
  uint64_t shape[kMaxShapeBytes];
  size_t rank = 0;
  for (size_t at = 0; at < packed.size; ++rank) {
    shape[rank] = 0;
    for (int shift = 0;; shift += 7) {
      if (at == packed.size || shift > 42 || (shift > 0 && packed.data[at] == 0)) return false;
      shape[rank] |= uint64_t{packed.data[at] & 127U} << shift;
      if (packed.data[at++] < 128) break;
    }
  }
  return layout->SetShape(shape, rank, time_axis);
}

}  // namespace

Bounds ParseKey(std::string_view key) {
  const size_t chunks = std::count(key.begin(), key.end(), ',');
  if (chunks == 0 || chunks > kMaxChunks) return {};
  Bounds bounds;
  bounds.reserve(chunks + 1);
  for (size_t at = 0; at <= key.size(); ++at) {
    uint64_t value = 0;
    const size_t start = at;
    for (; at < key.size() && key[at] != ','; ++at) {
      if (key[at] < '0' || key[at] > '9' || at - start == kMaxDigits) return {};
      value = value * 10 + (key[at] - '0');
    }
    if (at == start || (!bounds.empty() && (value == 0 || value > INT32_MAX))) return {};
    bounds.push_back(bounds.empty() ? value : bounds.back() + value);
  }
  return bounds;
}

size_t LocatorReach(size_t chunks) { return 8 * chunks + kMaxShapeBytes + kTailSize; }

bool ParseLocator(Bytes before, const Bounds& bounds, const KernelSet& kernels, Locator* locator) {
  if (before.size < kTailSize) return false;
  const uint8_t* tail = before.data + before.size - kTailSize;
  const size_t chunks = bounds.size() - 1, shape_size = tail[21];
  const size_t size = 8 * chunks + shape_size + kTailSize;
  if (shape_size > kMaxShapeBytes || size > before.size) return false;
  const uint8_t* table = locator->table = tail + kTailSize - size;
  locator->fingerprint = {Load<uint64_t>(tail), Load<uint32_t>(tail + 22)};
  const uint32_t seed = kernels.crc32c(0, reinterpret_cast<const uint8_t*>(bounds.data()), 8);
  if (kernels.crc32c(seed, table, size - 4) != locator->fingerprint.checksum) return false;
  for (size_t i = 0; i < chunks; ++i) {
    if (Load<uint32_t>(table + 8 * i) != bounds[i + 1] - bounds[i]) return false;
  }

  Layout& layout = locator->layout;
  layout.chunk_frames = Load<uint32_t>(tail + 12);
  layout.codec = tail[16];
  layout.dtype = DType{tail[17]};
  layout.tick_power = static_cast<int8_t>(tail[18]);
  layout.arithmetic = Arithmetic{tail[19]};
  return ParseShape({tail - shape_size, shape_size}, tail[20], &layout) && IsValid(layout) &&
         layout.ChunkCount() == chunks;
}

}  // namespace featstore
