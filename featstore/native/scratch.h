// Working memory that a thread keeps from chunk to chunk, so that it stays in the core's cache.
#pragma once

#include "buffer.h"

namespace featstore {

// Uninitialised, and aligned for any vector. A thread's must end in the reverse of their order.
class Scratch {
 public:
  explicit Scratch(size_t size) : stack_(ThreadStack()), before_(stack_.used) {
    size = (size + 127) / 64 * 64;
    if (size > kStackBytes - before_) {
      own_ = Buffer(size);
      return;
    }
    if (stack_.memory.size() == 0) stack_.memory = Buffer(kStackBytes);
    stack_.used += size;
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { stack_.used = before_; }

  template <typename T>
  T* As() const {
    return reinterpret_cast<T*>(own_.size() > 0 ? own_.data() : stack_.memory.data() + before_);
  }

 private:
#ifdef __SANITIZE_ADDRESS__
  static constexpr size_t kStackBytes = 0;  // The sanitizer sees only the ends of an allocation.
#else
  static constexpr size_t kStackBytes = size_t{1} << 21;  // Untouched pages cost nothing.
#endif

  struct Stack {
    Buffer memory;
    size_t used = 0;
  };

  static Stack& ThreadStack() {
    thread_local Stack stack;
    return stack;
  }

  Stack& stack_;
  const size_t before_;
  Buffer own_;
};

}  // namespace featstore
