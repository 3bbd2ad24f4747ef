// One thread's arrays of a batch: keys, reads, checksums, decoding and padding.
#pragma once

#include "pipeline/arena.h"
#include "pipeline/record.h"

namespace featstore {

// What a file holds, and for a bare archive, which arithmetic its chunks need.
enum class FileKind { kArchive, kBareSeparate, kBareFused, kBareUndecided };

enum class Progress { kDone, kWaiting, kDeclined };  // from best to worst

struct Request {
  std::string_view key;
  int64_t start = 0;
  int64_t stop = INT64_MAX;
  bool by_id = false;  // then the record must have this hash and checksum
  uint64_t id_hash = 0;
  uint32_t checksum = 0;
};

class Part {
 public:
  Part(const Request* requests, size_t count, Crc32c crc, Isa isa);

  // Fetches some requests from one file. Bytes that are not in the page cache are asked for but
  // not awaited, so that all the misses of a batch overlap: call again after kWaiting.
  Progress Fetch(int fd, uint64_t file_size, FileKind kind, const std::vector<size_t>& positions);

  // Whether every request is fetched, and all frames have one shape. The rest needs that.
  bool IsComplete() const;
  const Layout& layout() const { return items_[0].layout; }
  int LargestTimeAxis() const;
  size_t size() const { return items_.size(); }
  int64_t Length(size_t position) const { return items_[position].stop - items_[position].start; }
  size_t FrameSize() const;

  // Fills size() rows of `row_frames` frames, which is at least every length.
  bool Decode(float* out, size_t row_frames, float pad_value);

 private:
  struct Item {
    size_t first_bound, chunks;  // in bounds_
    int64_t start, stop;
    bool by_id;
    uint64_t id_hash;
    uint32_t checksum;

    bool described = false, fetched = false;
    bool asked = false;  // The system was told to load the next read.
    bool fused = false;
    FileKind kind = FileKind::kArchive;
    Layout layout = {};
    int time_axis = 0, tick_power = 0;
    size_t table = 0;                       // the chunk table's place in the arena
    size_t first_chunk = 0, end_chunk = 0;  // those that the slice touches
    size_t data = 0;                        // the place of first_chunk in the arena
  };

  Progress FetchItem(int fd, Item& item);
  Progress Describe(int fd, Item& item);
  bool DescribeRecord(Item& item, size_t place, size_t available);
  bool DescribeBare(Item& item, size_t first_place, size_t last_place);
  Progress Read(int fd, Item& item, uint64_t offset, size_t size, size_t* place);
  bool CheckChunks(const Item& item) const;
  bool AddJobs(const Item& item, float* row, std::vector<Job>* jobs) const;
  const uint64_t* Bounds(const Item& item) const { return &bounds_[item.first_bound]; }
  size_t ParseKeys(const Request* requests, size_t count);

  Crc32c crc_;
  Isa isa_;
  bool keys_are_valid_ = true;
  std::vector<uint64_t> bounds_;
  std::vector<Item> items_;
  Arena arena_;
};

}  // namespace featstore
