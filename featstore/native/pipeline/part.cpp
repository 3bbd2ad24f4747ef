#include "pipeline/part.h"

#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include "lilcom/decode.h"

namespace featstore {
namespace {

constexpr size_t kMaxFirstArena = size_t{1} << 25;  // Keys are unchecked when this is allocated.

bool ReadAll(int fd, uint8_t* to, size_t size, uint64_t offset) {
  while (size > 0) {
    const ssize_t got = pread(fd, to, size, offset);
    if (got <= 0) return false;
    to += got, size -= got, offset += got;
  }
  return true;
}

// Reads only what is cached. Otherwise it starts the transfer and returns at once.
bool ReadCached(int fd, uint8_t* to, size_t size, uint64_t offset) {
#ifdef RWF_NOWAIT
  const iovec target = {to, size};
  if (preadv2(fd, &target, 1, offset, RWF_NOWAIT) == static_cast<ssize_t>(size)) return true;
  posix_fadvise(fd, offset, size, POSIX_FADV_WILLNEED);
  return false;
#else
  return ReadAll(fd, to, size, offset);
#endif
}

// NumPy's rule for one end of a slice.
int64_t Clip(int64_t index, int64_t frames) {
  return index < 0 ? std::max<int64_t>(index + frames, 0) : std::min(index, frames);
}

}  // namespace

Part::Part(const Request* requests, size_t count, Crc32c crc, Isa isa)
    : crc_(crc), isa_(isa), arena_(ParseKeys(requests, count)) {}

// Gives a guess at the bytes to fetch.
size_t Part::ParseKeys(const Request* requests, size_t count) {
  size_t bytes = 0;
  items_.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    const Request& r = requests[i];
    const size_t first = bounds_.size();
    if (!ParseKey(r.key, &bounds_)) {
      keys_are_valid_ = false;
      return 0;
    }
    const size_t chunks = bounds_.size() - first - 1;
    items_.push_back({first, chunks, r.start, r.stop, r.by_id, r.id_hash, r.checksum});
    bytes += bounds_.back() - bounds_[first] + LocatorReach(chunks) + 2 * kMaxChunkHeader;
    bytes = std::min(bytes, kMaxFirstArena);
  }
  return bytes;
}

Progress Part::Fetch(int fd, uint64_t file_size, FileKind kind,
                     const std::vector<size_t>& positions) {
  if (!keys_are_valid_) return Progress::kDeclined;
  Progress overall = Progress::kDone;
  for (const size_t position : positions) {
    Item& item = items_.at(position);
    if (item.fetched) continue;
    if (Bounds(item)[item.chunks] > file_size) return Progress::kDeclined;
    if (kind != FileKind::kArchive && item.by_id) return Progress::kDeclined;
    // Another thread may settle a bare archive's arithmetic while this item waits for the disk.
    if (!item.described) item.kind = kind;
    const Progress progress = FetchItem(fd, item);
    if (progress == Progress::kDeclined) return progress;
    if (progress == Progress::kWaiting) overall = progress;
  }
  return overall;
}

Progress Part::FetchItem(int fd, Item& item) {
  if (!item.described) {
    const Progress progress = Describe(fd, item);
    if (progress != Progress::kDone) return progress;
  }
  if (item.data == 0) {
    const uint64_t begin = Bounds(item)[item.first_chunk], end = Bounds(item)[item.end_chunk];
    const Progress progress = Read(fd, item, begin, end - begin, &item.data);
    if (progress != Progress::kDone) return progress;
  }
  item.fetched = item.kind != FileKind::kArchive || CheckChunks(item);
  return item.fetched ? Progress::kDone : Progress::kDeclined;
}

// Finds the layout and the chunks to decode. A whole array's chunks come with the same read.
Progress Part::Describe(int fd, Item& item) {
  const uint64_t* bounds = Bounds(item);
  const bool whole = item.chunks == 1 || (item.start == 0 && item.stop == INT64_MAX);
  const size_t payload = whole ? bounds[item.chunks] - bounds[0] : 0;
  size_t place, first_place;
  if (item.kind == FileKind::kArchive) {
    const size_t reach = std::min<uint64_t>(LocatorReach(item.chunks), bounds[0]);
    const Progress progress = Read(fd, item, bounds[0] - reach, reach + payload, &place);
    if (progress != Progress::kDone) return progress;
    first_place = place + reach;
    if (!DescribeRecord(item, first_place, reach)) return Progress::kDeclined;
  } else {
    // The first chunk's header gives the frames in a chunk, and the last one's the length.
    const size_t size =
        whole ? payload : std::min<uint64_t>(kMaxChunkHeader, bounds[1] - bounds[0]);
    const Progress progress = Read(fd, item, bounds[0], size, &first_place);
    if (progress != Progress::kDone) return progress;
    const uint64_t last = bounds[item.chunks - 1];
    place = first_place + (last - bounds[0]);
    if (!whole) {
      const size_t last_size = std::min<uint64_t>(kMaxChunkHeader, bounds[item.chunks] - last);
      place = arena_.Extend(last_size);
      if (!ReadAll(fd, arena_.At(place), last_size, last)) return Progress::kDeclined;
    }
    if (!DescribeBare(item, first_place, place)) return Progress::kDeclined;
  }

  const int64_t frames = item.layout.frames, chunk_frames = item.layout.chunk_frames;
  item.start = Clip(item.start, frames);
  item.stop = std::max(item.start, Clip(item.stop, frames));
  item.first_chunk = item.start / chunk_frames;
  item.end_chunk = item.stop > item.start ? (item.stop - 1) / chunk_frames + 1 : item.first_chunk;
  if (whole) item.data = first_place + (bounds[item.first_chunk] - bounds[0]);
  item.described = true;
  return Progress::kDone;
}

bool Part::DescribeRecord(Item& item, size_t place, size_t available) {
  Locator locator;
  if (!ParseLocator(arena_.At(place), available, Bounds(item), item.chunks, crc_, &locator)) {
    return false;
  }
  item.layout = locator.layout;
  item.time_axis = locator.time_axis;
  item.tick_power = locator.tick_power;
  item.fused = locator.fused;
  item.table = place - locator.size;
  return !item.by_id || (locator.id_hash == item.id_hash && locator.checksum == item.checksum);
}

bool Part::DescribeBare(Item& item, size_t first_place, size_t last_place) {
  const auto open = [&](Chunk* chunk, size_t place, size_t index) {
    const uint64_t size = Bounds(item)[index + 1] - Bounds(item)[index];
    return chunk->Open(arena_.At(place), std::min<uint64_t>(kMaxChunkHeader, size));
  };
  Chunk first, last;
  if (!open(&first, first_place, 0) || !open(&last, last_place, item.chunks - 1)) return false;
  item.layout.rank = first.rank;
  item.layout.chunk_frames = first.shape[0];
  item.layout.frames = uint64_t{first.shape[0]} * (item.chunks - 1) + last.shape[0];
  std::copy(first.shape + 1, first.shape + first.rank, item.layout.frame_shape);
  item.tick_power = first.tick_power;
  item.fused = item.kind == FileKind::kBareFused;
  return item.layout.HasFramesOf(last) && last.shape[0] <= first.shape[0];
}

Progress Part::Read(int fd, Item& item, uint64_t offset, size_t size, size_t* place) {
  const size_t target = arena_.Extend(size);
  if (item.asked || items_.size() == 1) {
    if (!ReadAll(fd, arena_.At(target), size, offset)) return Progress::kDeclined;
  } else if (size > 0 && !ReadCached(fd, arena_.At(target), size, offset)) {
    arena_.Shrink(target);
    item.asked = true;
    return Progress::kWaiting;
  }
  item.asked = false;
  *place = target;
  return Progress::kDone;
}

bool Part::CheckChunks(const Item& item) const {
  const uint8_t* chunk = arena_.At(item.data);
  for (size_t i = item.first_chunk; i < item.end_chunk; ++i) {
    const uint8_t* entry = arena_.At(item.table + 8 * i);
    const uint32_t size = Load<uint32_t>(entry);
    if (crc_(0, chunk, size) != Load<uint32_t>(entry + 4)) return false;
    chunk += size;
  }
  return true;
}

bool Part::IsComplete() const {
  return keys_are_valid_ && !items_.empty() &&
         std::all_of(items_.begin(), items_.end(), [&](const Item& item) {
           return item.fetched && item.layout.HasFramesOf(layout());
         });
}

int Part::LargestTimeAxis() const {
  int largest = 0;
  for (const Item& item : items_) largest = std::max(largest, item.time_axis);
  return largest;
}

size_t Part::FrameSize() const {
  size_t size = 1;
  for (int axis = 1; axis < layout().rank; ++axis) size *= layout().frame_shape[axis - 1];
  return size;
}

bool Part::AddJobs(const Item& item, float* row, std::vector<Job>* jobs) const {
  const uint64_t* bounds = Bounds(item);
  const int64_t chunk_frames = item.layout.chunk_frames;
  for (size_t i = item.first_chunk; i < item.end_chunk; ++i) {
    Job& job = jobs->emplace_back();
    const uint8_t* bytes = arena_.At(item.data + (bounds[i] - bounds[item.first_chunk]));
    const int64_t origin = i * chunk_frames;
    const int64_t frames = std::min<int64_t>(chunk_frames, item.layout.frames - origin);
    if (!job.chunk.Open(bytes, bounds[i + 1] - bounds[i]) || job.chunk.shape[0] != frames ||
        !item.layout.HasFramesOf(job.chunk) || job.chunk.tick_power != item.tick_power) {
      return false;
    }
    if (item.kind == FileKind::kBareUndecided && job.chunk.IsUnstable()) return false;
    job.first = static_cast<uint32_t>(std::max<int64_t>(item.start - origin, 0));
    job.last = static_cast<uint32_t>(std::min(item.stop - origin, frames));
    job.fused = item.fused;
    job.out = row + (origin + job.first - item.start) * job.chunk.frame_size;
  }
  return true;
}

bool Part::Decode(float* out, size_t row_frames, float pad_value) {
  const size_t frame_size = FrameSize(), row_size = row_frames * frame_size;
  std::vector<Job> jobs;
  jobs.reserve(bounds_.size() - items_.size());
  for (size_t i = 0; i < items_.size(); ++i) {
    if (!AddJobs(items_[i], out + i * row_size, &jobs)) return false;
  }
  featstore::Decode(jobs, isa_);
  for (size_t i = 0; i < items_.size(); ++i) {
    std::fill(out + i * row_size + Length(i) * frame_size, out + (i + 1) * row_size, pad_value);
  }
  return std::all_of(jobs.begin(), jobs.end(),
                     [](const Job& job) { return job.outcome == Outcome::kDecoded; });
}

}  // namespace featstore
