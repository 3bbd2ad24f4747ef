// Looks over a zstd frame (RFC 8878) before the `zstandard` package allocates for it.
#pragma once

#include "codecs.h"

namespace featstore {

// Whether the bytes are exactly one frame, which declares this size. Needs kSlack after them.
inline bool IsZstdFrameOf(Bytes frame, uint64_t content_size) {
  if (frame.size < 9 || Load<uint32_t>(frame.data) != 0xFD2FB528) return false;
  const unsigned flags = frame.data[4];
  const unsigned is_single_segment = flags >> 5 & 1;
  const unsigned size_bytes = flags >> 6 == 0 ? is_single_segment : 1U << (flags >> 6);
  size_t at = 6 - is_single_segment + (1U << (flags & 3)) / 2;  // past the window and dictionary
  uint64_t declared = 0;
  std::memcpy(&declared, frame.data + at, size_bytes);
  if (size_bytes == 0 || declared + (size_bytes == 2 ? 256 : 0) != content_size) return false;
  for (at += size_bytes; at + 3 <= frame.size;) {
    const uint32_t header = Load<uint32_t>(frame.data + at) & 0xFFFFFF;
    const bool is_run = (header >> 1 & 3) == 1, is_last = (header & 1) != 0;
    at += 3 + (is_run ? 1 : header >> 3);
    if (is_last) return at + (flags & 4) == frame.size;  // That flag adds a checksum of 4 bytes.
  }
  return false;
}

}  // namespace featstore
