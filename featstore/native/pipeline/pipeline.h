// One batch from its keys to its chunks: plan, fetch and check. assemble.h decodes them.
// featstore/reading/fetching.py says what each step does. A failure costs only its own item.
#pragma once

#include <memory>

#include "pipeline/arena.h"
#include "pipeline/record.h"

namespace featstore {

struct Request {
  size_t file = 0;
  std::string_view key;
  int64_t start = 0, stop = kToTheEnd;
  std::optional<Fingerprint> expected;
};

// For one thread at a time.
class Pipeline {
 public:
  // With `slot`, the keys are those of samples, and the items are that field of each.
  Pipeline(const std::vector<Request>& requests, std::optional<size_t> slot, size_t threads);

  void Begin(size_t file, uint64_t size, bool is_bare);

  // Unless `must_wait`, bytes that are not cached are asked for but not awaited, so that all the
  // misses of a batch overlap. Gives whether any are outstanding.
  bool Read(size_t file, int fd, bool must_wait);

  // For pipelines of several fields of the same samples, before `Read`. Fields that touch are one
  // system call, for as long as they are cached.
  static void ReadTogether(const std::vector<Pipeline*>& fields, size_t file, int fd);

  std::vector<Range*> Wanted(size_t file);
  void Feed(size_t file, const std::vector<Bytes>& answers);

  // For chunks that another reader has found. The item's slice touches exactly these.
  void Adopt(size_t item, const Layout& layout, uint64_t start, uint64_t stop,
             const std::vector<Bytes>& chunks);

  // The chunks of a bare archive whose values depend on the arithmetic.
  std::vector<Bytes> UnstableChunks(size_t file) const;
  void SetArithmetic(size_t file, Arithmetic arithmetic);

  // Decoding tests each checksum itself, just before it needs the bytes.
  void Check();

  std::vector<Item>& items() { return items_; }
  size_t threads() const { return threads_; }
  const KernelSet& kernels() const { return kernels_; }

 private:
  bool ReadRecord(Record& record, int fd, bool must_wait);

  const KernelSet& kernels_;
  const size_t threads_;
  std::vector<Item> items_;
  std::vector<Record> records_;  // Items point into it, so it never outgrows its first room.
  std::vector<std::unique_ptr<Record>> adopted_;
  std::vector<std::vector<Record*>> files_;
  Arena arena_;
};

// Tests a chunk, if that has not been done.
inline bool IsIntact(StoredChunk& chunk, const KernelSet& kernels) {
  if (chunk.checksum && kernels.crc32c(0, chunk.bytes.data, chunk.bytes.size) == *chunk.checksum) {
    chunk.checksum.reset();
  }
  return !chunk.checksum;
}

}  // namespace featstore
