#include "pipeline/sample.h"

namespace featstore {
namespace {

constexpr size_t kChecksumSize = 4, kMaxFields = 1024, kMaxCellBytes = size_t{1} << 16;
constexpr uint8_t kString = 0;

// Moves `offset` past the slot that one section of a key describes.
std::optional<Slot> ParseSection(std::string_view section, uint64_t* offset, Bounds* bounds) {
  KeyNumbers numbers(section);
  const std::optional<uint64_t> first = numbers.Next();
  if (!first) return std::nullopt;
  const Slot slot = {*offset, numbers.HasMore() ? *first : 1, !numbers.HasMore()};
  if (slot.is_cell) {
    if (*first <= kChecksumSize || *first > kMaxCellBytes) return std::nullopt;
    *offset += *first;
    if (bounds != nullptr) *bounds = {slot.offset, *offset};
    return slot;
  }
  if (bounds != nullptr) bounds->reserve(std::count(section.begin(), section.end(), ','));
  size_t count = 0;
  uint64_t locator_size = 0;
  for (; numbers.HasMore(); ++count) {
    const uint64_t size = numbers.Next().value_or(0);
    if (size == 0 || size > INT32_MAX) return std::nullopt;
    if (count == 0) locator_size = size;
    *offset += size;
    if (bounds != nullptr) bounds->push_back(*offset);
  }
  const bool is_valid =
      count > 1 && *first <= kMaxValues && locator_size <= LocatorReach(count - 1);
  return is_valid ? std::optional(slot) : std::nullopt;
}

// Calls `parse(number, section, &offset)` for each slot. Returns false if the key is malformed.
template <typename Parse>
bool ForEachSlot(std::string_view key, const Parse& parse) {
  size_t end = key.find(';');
  KeyNumbers head(key.substr(0, end));
  const std::optional<uint64_t> block = head.Next(), descriptor_size = head.Next();
  if (!block || !descriptor_size || head.HasMore()) return false;
  uint64_t offset = *block + *descriptor_size;
  for (size_t i = 0; end != std::string_view::npos; ++i) {
    const size_t start = end + 1;
    end = key.find(';', start);
    if (i == kMaxFields || !parse(i, key.substr(start, end - start), &offset)) return false;
  }
  return true;
}

void DecodeCells(ChunkTask* const* tasks, size_t count, const KernelSet& /*kernels*/) {
  for (size_t i = 0; i < count; ++i) {
    ChunkTask& task = *tasks[i];
    const size_t size = task.Values() * SizeOf(task.layout->dtype);
    const size_t stored = std::min(size, task.chunk.size - 1);
    const uint8_t* value = task.chunk.data + 1 + task.first;
    std::copy_n(value, stored, task.out);
    // Only an int64 is stored short.
    std::fill_n(task.out + stored, size - stored, value[stored - 1] < 128 ? 0 : 255);
    task.is_decoded = true;
  }
}

constexpr Method kCopy = {DecodeCells, Method::kIsBatched};

}  // namespace

const Codec kCell = {0, 0, [](const Layout&) { return true; }, [](uint8_t) { return &kCopy; }};

std::optional<Slot> FindSlot(std::string_view key, size_t number, Bounds* bounds) {
  std::optional<Slot> found;
  const bool is_valid = ForEachSlot(key, [&](size_t i, std::string_view section, uint64_t* offset) {
    const std::optional<Slot> slot = ParseSection(section, offset, i == number ? bounds : nullptr);
    if (i == number) found = slot;
    return slot.has_value();
  });
  return is_valid ? found : std::nullopt;
}

std::vector<KeySection> SplitSampleKey(std::string_view key) {
  std::vector<KeySection> sections;
  const bool is_valid = ForEachSlot(key, [&](size_t, std::string_view section, uint64_t* offset) {
    const std::optional<Slot> slot = ParseSection(section, offset, nullptr);
    if (slot) sections.push_back({*slot, section});
    return slot.has_value();
  });
  if (!is_valid) sections.clear();
  return sections;
}

std::optional<Bytes> ParseCell(Bytes cell, uint64_t offset, uint32_t seal, const KernelSet& kernels,
                               Layout* layout) {
  const Bytes content = {cell.data, cell.size - kChecksumSize};
  const uint32_t seed = kernels.crc32c(0, reinterpret_cast<const uint8_t*>(&offset), sizeof offset);
  const uint32_t checksum = kernels.crc32c(seed, content.data, content.size);
  if ((checksum ^ seal) != Load<uint32_t>(content.data + content.size)) return std::nullopt;
  const uint64_t size = content.size - 1;
  const bool is_string = content.data[0] == kString;
  *layout = {};
  layout->SetShape(&size, is_string ? 1 : 0, 0);
  layout->dtype = is_string ? DType::kUint8 : DType{content.data[0]};
  layout->chunk_frames = kMaxCellBytes;
  const size_t most = SizeOf(layout->dtype), least = layout->dtype == DType::kInt64 ? 1 : most;
  const bool fits = is_string || (size > 0 && size >= least && size <= most);
  return fits ? std::optional(content) : std::nullopt;
}

}  // namespace featstore
