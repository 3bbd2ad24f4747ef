// The table of codecs: featstore/codecs/table.py has the same rows.
#pragma once

#include "kernels.h"
#include "layout.h"

namespace featstore {

struct Bytes {
  const uint8_t* data = nullptr;
  size_t size = 0;
};

// Frames [first, last) of a chunk go to `out`, which is aligned for the layout's dtype.
struct ChunkTask {
  Bytes chunk;  // with kSlack around it
  const Layout* layout;
  uint32_t frames;  // in the chunk
  uint32_t first, last;
  uint8_t* out;
  bool is_decoded = false;  // It stays false for a malformed chunk.

  uint64_t Values() const { return (last - first) * layout->frame_values; }
};

struct Codec {
  uint8_t number;
  bool (*holds)(const Layout& layout);

  // Whether the kernel leaves a first step to the `zstandard` package. `decode` then gets what a
  // frame holds, which has the size of the chunk's values.
  bool is_zstd;

  // Whether many chunks decode faster together than one by one.
  bool is_batched;

  void (*decode)(ChunkTask* const* tasks, size_t count, const KernelSet& kernels);
};

extern const Codec kLilcom, kZstdPlanes;

// Null for an unknown number.
inline const Codec* FindCodec(uint8_t number) {
  for (const Codec* codec : {&kLilcom, &kZstdPlanes}) {
    if (codec->number == number) return codec;
  }
  return nullptr;
}

// Whether a layout keeps the rules and limits of the format.
inline bool IsValid(const Layout& layout) {
  const Codec* codec = FindCodec(layout.codec);
  const size_t value_size = SizeOf(layout.dtype);
  return codec != nullptr && value_size > 0 && layout.chunk_frames > 0 &&
         layout.arithmetic <= Arithmetic::kFused && layout.ChunkCount() <= kMaxChunks &&
         layout.FramesIn(0) * layout.frame_values * value_size <= kMaxDecodedChunk &&
         codec->holds(layout);
}

}  // namespace featstore
