// Moves frames into and out of random slots of a buffer that is far larger than the caches.
#pragma once

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "python/interpreter.h"

namespace featstore {

constexpr size_t kCacheLine = 64;
constexpr size_t kBytesAhead = 4096;  // that are asked of memory before they are copied

// Whole lines go past the cache, which spares reading what they replace.
inline void StreamFrame(const uint8_t* from, size_t size, uint8_t* to) {
  size_t at = 0;
#ifdef __SSE2__
  if (size >= 2 * kCacheLine) {
    at = -reinterpret_cast<uintptr_t>(to) % kCacheLine;
    std::memcpy(to, from, at);
    for (const size_t end = size - (size - at) % kCacheLine; at < end; at += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + at), Load<__m128i>(from + at));
    }
  }
#endif
  std::memcpy(to + at, from + at, size - at);
}

inline size_t FrameSize(const View& buffer, const Numbers& slots, const View& frames) {
  if (frames.size() == 0) return 0;
  Require(slots.size() > 0 && frames.size() % slots.size() == 0, "each frame needs a slot");
  const size_t size = frames.size() / slots.size(), capacity = buffer.size() / size;
  for (size_t i = 0; i < slots.size(); ++i) Require(slots[i] < capacity, "there is no such slot");
  return size;
}

inline void PutFrames(const py::object& array, const py::object& places, const py::object& values) {
  const View buffer(array, true), frames(values);
  const Numbers slots(places);
  const size_t size = FrameSize(buffer, slots, frames);
  const Unlocked unlocked;
  for (size_t i = 0; i < slots.size() && size > 0; ++i) {
    StreamFrame(frames.data() + i * size, size, buffer.data() + slots[i] * size);
  }
#ifdef __SSE2__
  _mm_sfence();
#endif
}

inline void TakeFrames(const py::object& array, const py::object& places, const py::object& out) {
  const View buffer(array), frames(out, true);
  const Numbers slots(places);
  const size_t size = FrameSize(buffer, slots, frames);
  const size_t ahead = kBytesAhead / std::max(size, 2 * kCacheLine) + 1;
  const Unlocked unlocked;
  for (size_t i = 0; i < slots.size() && size > 0; ++i) {
    const uint8_t* later = buffer.data() + slots[std::min(i + ahead, slots.size() - 1)] * size;
    for (size_t at = 0; at < std::min(size, kBytesAhead); at += kCacheLine) {
      __builtin_prefetch(later + at);
    }
    std::memcpy(frames.data() + i * size, buffer.data() + slots[i] * size, size);
  }
}

inline void BindFrames(py::module_& module) {
  module.def("put_frames", PutFrames);
  module.def("take_frames", TakeFrames);
}

}  // namespace featstore
