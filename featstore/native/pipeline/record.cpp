#include "pipeline/record.h"

#include "lilcom/chunk.h"

namespace featstore {
namespace {

// NumPy's rule for one end of a slice.
uint64_t Clip(int64_t index, uint64_t frames) {
  const auto count = static_cast<int64_t>(frames);
  return index < 0 ? std::max<int64_t>(index + count, 0) : std::min(index, count);
}

}  // namespace

std::pair<size_t, size_t> ChunksOf(const Item& item, const Layout& layout) {
  if (item.start == item.stop || !layout.HasValues()) return {0, 0};
  return {item.start / layout.chunk_frames, (item.stop - 1) / layout.chunk_frames + 1};
}

void Record::Begin(uint64_t file_size, bool is_in_bare_archive) {
  is_bare = is_in_bare_archive, is_described = false, is_whole_ = bounds.size() == 2;
  heads[0] = heads[1] = {};
  for (Item* item : items) {
    Item fresh;
    fresh.record = this, fresh.asked_start = item->asked_start, fresh.asked_stop = item->asked_stop;
    *item = std::move(fresh);
    is_whole_ = is_whole_ || !item->IsSliced();
  }
  if (bounds.empty() || bounds.back() > file_size || (is_bare && expected)) return Fail();
  const size_t last = bounds.size() - 2;
  const uint64_t payload = bounds.back() - bounds[0];
  const uint64_t reach = is_bare ? 0 : std::min<uint64_t>(LocatorReach(last + 1), bounds[0]);
  if (is_bare && !is_whole_) {
    heads[0] = {bounds[0], std::min<uint64_t>(kMaxChunkHeader, bounds[1] - bounds[0])};
    heads[1] = {bounds[last], std::min<uint64_t>(kMaxChunkHeader, bounds.back() - bounds[last])};
  } else {
    heads[0] = {bounds[0] - reach, reach + (is_whole_ ? payload : 0)};
  }
  // No locator fits before byte 0. With nothing to read, the record would never advance.
  if (heads[0].size == 0) Fail();
}

void Record::Advance(const KernelSet& kernels) {
  if (!is_described) {
    if (items[0]->has_failed || !heads[0].is_final) return;
    if (!Describe(kernels)) return Fail();
    is_described = true;
    for (Item* item : items) PlanSlice(*item);
    return;
  }
  for (Item* item : items) {
    if (item->range.is_final && item->chunks.empty()) TakeChunks(*item, item->range);
  }
}

void Record::Fail(int error_number) {
  for (Range& head : heads) head.is_final = true;
  for (Item* item : items) item->has_failed = true, item->error_number = error_number;
}

bool Record::Describe(const KernelSet& kernels) {
  if (heads[0].received < heads[0].size || heads[1].received < heads[1].size) return false;
  if (is_bare) return DescribeBare();
  return ParseLocator({heads[0].data, bounds[0] - heads[0].offset}, bounds, kernels, &locator) &&
         (!expected || *expected == locator.fingerprint);
}

// The first chunk's header gives the frames in a chunk, and the last one's the length.
bool Record::DescribeBare() {
  const auto open = [&](size_t number, const Range& range, Chunk* chunk) {
    const uint64_t size = std::min<uint64_t>(kMaxChunkHeader, bounds[number + 1] - bounds[number]);
    return chunk->Open(range.data + (bounds[number] - range.offset), size);
  };
  const size_t last_number = bounds.size() - 2;
  Chunk first, last;
  if (!open(0, heads[0], &first) || !open(last_number, heads[is_whole_ ? 0 : 1], &last)) {
    return false;
  }
  uint64_t shape[kMaxRank];
  std::copy(first.shape, first.shape + first.rank, shape);
  shape[0] = shape[0] * last_number + last.shape[0];
  locator = {};
  Layout& layout = locator.layout;
  layout.codec = kLilcom.number, layout.chunk_frames = first.shape[0];
  layout.tick_power = static_cast<int8_t>(first.tick_power);
  return layout.SetShape(shape, first.rank, 0) && last.shape[0] <= first.shape[0] &&
         layout.HasFrameShape(last.shape + 1, last.rank - 1);
}

void Record::PlanSlice(Item& item) const {
  const Layout& layout = locator.layout;
  item.has_failed = layout.rank == 0 && item.IsSliced();
  item.start = Clip(item.asked_start, layout.frames);
  item.stop = std::max(item.start, Clip(item.asked_stop, layout.frames));
  const auto [first, end] = ChunksOf(item, layout);
  if (is_whole_) return TakeChunks(item, heads[0]);
  item.range = {bounds[first], bounds[end] - bounds[first]};
}

void Record::TakeChunks(Item& item, const Range& range) const {
  if (range.received < range.size) {
    item.has_failed = true;
    return;
  }
  const auto [first, end] = ChunksOf(item, locator.layout);
  item.chunks.resize(end - first);
  for (size_t i = first; i < end; ++i) {
    StoredChunk& chunk = item.chunks[i - first];
    chunk.bytes = {range.data + (bounds[i] - range.offset), bounds[i + 1] - bounds[i]};
    if (!is_bare) chunk.checksum = Load<uint32_t>(locator.table + 8 * i + 4);
  }
}

}  // namespace featstore
