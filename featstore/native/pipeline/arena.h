// Memory for the bytes that a batch fetches. All of it has the slack that decoders need.
#pragma once

#include <algorithm>
#include <mutex>
#include <vector>

#include "buffer.h"
#include "cpu.h"

namespace featstore {

// Threads may share one.
class Arena {
 public:
  // A guess at how much more will be taken, so that it comes in one block.
  void Expect(size_t size) { expected_ += size; }

  uint8_t* Take(size_t size) {
    const std::lock_guard<std::mutex> guard(mutex_);
    if (size > left_ || blocks_.empty()) {
      const size_t room = std::max(size, std::min(std::max(expected_, taken_), kMaxGuess));
      next_ = blocks_.emplace_back(room + 2 * kSlack).data() + kSlack;
      left_ = room;  // Not before: if memory has run out, other threads still use the old block.
    }
    expected_ -= std::min(expected_, size);
    taken_ += size, left_ -= size, next_ += size;
    return next_ - size;
  }

  uint8_t* Copy(const void* bytes, size_t size) {
    return static_cast<uint8_t*>(std::memcpy(Take(size), bytes, size));
  }

 private:
  // Guesses come from keys, which nothing has checked yet. This fills a pooled block.
  static constexpr size_t kMaxGuess = (size_t{1} << 25) - 2 * kSlack;

  std::mutex mutex_;
  std::vector<Buffer> blocks_;
  uint8_t* next_ = nullptr;
  size_t left_ = 0, taken_ = 0, expected_ = 0;
};

}  // namespace featstore
