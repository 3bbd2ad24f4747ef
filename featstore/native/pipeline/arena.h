// One growing allocation for the chunks of a batch, with the slack that decoders need.
#pragma once

#include <algorithm>

#include "buffer.h"
#include "lilcom/stream.h"

namespace featstore {

class Arena {
 public:
  explicit Arena(size_t expected) : buffer_(expected + 2 * kSlack) {
    std::memset(buffer_.data(), 0, 2 * kSlack);
  }

  // Makes room for `size` more bytes, and gives their place. Earlier pointers become invalid.
  size_t Extend(size_t size) {
    if (used_ + size + kSlack > buffer_.size()) {
      Buffer larger(std::max(used_ + size + kSlack, 2 * buffer_.size()));
      std::memcpy(larger.data(), buffer_.data(), used_);
      buffer_ = std::move(larger);
    }
    used_ += size;
    std::memset(buffer_.data() + used_, 0, kSlack);
    return used_ - size;
  }

  // Gives back everything from `place` on.
  void Shrink(size_t place) { used_ = place; }

  uint8_t* At(size_t place) const { return buffer_.data() + place; }

 private:
  Buffer buffer_;
  size_t used_ = kSlack;
};

}  // namespace featstore
