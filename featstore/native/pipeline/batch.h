// Reads a batch of lilcom arrays from local files, in one part for each thread.
//
// This is the fast path only. It declines anything else, damage included, and featstore/reading
// then reads the batch again and names the cause.
#pragma once

#include "pipeline/crew.h"
#include "pipeline/part.h"

namespace featstore {

// The methods are those of Part, for the whole batch.
class Batch {
 public:
  Batch(const std::vector<Request>& requests, size_t threads, Crc32c crc, Isa isa);

  Progress Fetch(int fd, uint64_t file_size, FileKind kind, const std::vector<size_t>& positions);

  bool IsComplete() const;
  const Layout& layout() const { return parts_[0].layout(); }
  int LargestTimeAxis() const;
  std::vector<int64_t> Lengths() const;
  size_t FrameSize() const { return parts_[0].FrameSize(); }

  bool Decode(float* out, size_t row_frames, float pad_value);

 private:
  std::vector<size_t> starts_;  // each part's first position, then the batch's size
  std::vector<Part> parts_;
  Crew crew_;
};

}  // namespace featstore
