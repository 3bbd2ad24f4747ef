// Large blocks of memory that are reused. A fresh block costs a page fault for every page, which
// takes longer than decoding into it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

namespace featstore {

class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(size_t size);  // The contents are arbitrary. Throws std::bad_alloc.
  Buffer(Buffer&& other) noexcept { *this = std::move(other); }
  Buffer& operator=(Buffer&& other) noexcept {
    std::swap(data_, other.data_), std::swap(size_, other.size_);
    std::swap(capacity_, other.capacity_);
    return *this;
  }
  ~Buffer();

  uint8_t* data() const { return data_; }
  size_t size() const { return size_; }

 private:
  uint8_t* data_ = nullptr;
  size_t size_ = 0;
  size_t capacity_ = 0;  // of a mapped block
};

}  // namespace featstore
