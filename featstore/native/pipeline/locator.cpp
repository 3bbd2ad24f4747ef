#include "pipeline/locator.h"

namespace featstore {
namespace {

constexpr size_t kTailSize = 26;
constexpr size_t kMaxShapeBytes = 48;

// Also takes the codec's parameters, which follow the shape.
bool ParseShape(Bytes packed, size_t time_axis, Locator* locator) {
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
  Layout& layout = locator->layout;
  const Codec* codec = FindCodec(layout.codec);
  if (codec == nullptr || rank < codec->parameters) return false;
  rank -= codec->parameters;
  const uint64_t* parameters = shape + rank;
  if (codec->parameters >= 2) {
    if (parameters[0] - 1 >= UINT32_MAX || parameters[1] - 1 > UINT32_MAX) return false;
    layout.chunk_frames = static_cast<uint32_t>(parameters[0]);
    locator->digest = static_cast<uint32_t>(parameters[1] - 1);
  }
  if (codec->parameters >= 3) {
    if (parameters[2] == 0 || parameters[2] >= 0x3F800000) return false;  // the bits of 1.0
    layout.relative_error = static_cast<uint32_t>(parameters[2]);
  }
  return layout.SetShape(shape, rank, time_axis);
}

}  // namespace

std::optional<uint32_t> TakeCheck(std::string_view* key) {
  constexpr size_t kDigits = 8;
  if (key->size() <= kDigits || (*key)[key->size() - kDigits - 1] != '@') return std::nullopt;
  uint32_t check = 0;
  for (const char digit : key->substr(key->size() - kDigits)) {
    const size_t value = std::string_view("0123456789abcdef").find(digit);
    if (value == std::string_view::npos) return std::nullopt;
    check = check << 4U | static_cast<uint32_t>(value);
  }
  key->remove_suffix(kDigits + 1);
  return check;
}

Bounds ParseKey(std::string_view key) {
  const size_t chunks = std::count(key.begin(), key.end(), ',');
  if (chunks == 0 || chunks > kMaxChunks) return {};
  Bounds bounds;
  bounds.reserve(chunks + 1);
  for (KeyNumbers numbers(key); numbers.HasMore();) {
    const std::optional<uint64_t> value = numbers.Next();
    if (!value || (!bounds.empty() && (*value == 0 || *value > INT32_MAX))) return {};
    bounds.push_back(bounds.empty() ? *value : bounds.back() + *value);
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
  const uint8_t* table = locator->parts = tail + kTailSize - size;
  locator->fingerprint = {Load<uint64_t>(tail), Load<uint32_t>(tail + 22)};
  // A sample's field has no descriptor of its own, and its check is the low half of its mark.
  locator->check = Load<uint32_t>(Load<uint32_t>(tail + 8) == 0 ? tail : tail + 22);
  const uint32_t seed = kernels.crc32c(0, reinterpret_cast<const uint8_t*>(bounds.data()), 8);
  if (kernels.crc32c(seed, table, size - 4) != locator->fingerprint.checksum) return false;
  for (size_t i = 0; i < chunks; ++i) {
    if (Load<uint32_t>(table + 8 * i) != bounds[i + 1] - bounds[i]) return false;
  }

  Layout& layout = locator->layout;
  layout = {};
  const uint32_t part_frames = layout.chunk_frames = Load<uint32_t>(tail + 12);
  layout.codec = tail[16];
  layout.dtype = DType{tail[17]};
  layout.tick_power = static_cast<int8_t>(tail[18]);
  layout.arithmetic = Arithmetic{tail[19]};
  if (part_frames == 0 || !ParseShape({tail - shape_size, shape_size}, tail[20], locator) ||
      !IsValid(layout)) {
    return false;
  }
  const uint64_t parts = layout.HasValues() ? (layout.frames - 1) / part_frames + 1 : 1;
  return parts == chunks && (parts == 1 || layout.ChunkCount() > 1);
}

}  // namespace featstore
