// What the compiler and the processor offer. Only code that is marked for an instruction set uses
// more than the baseline, so one build runs on every processor.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The kernel needs a little-endian processor."
#endif

#define FEATSTORE_INLINE inline __attribute__((always_inline))
#define FEATSTORE_LAMBDA __attribute__((always_inline))
#define FEATSTORE_PRAGMA(text) _Pragma(#text)

// Everything that is defined between these two is compiled for the given features.
#if defined(__clang__)
// From Clang 14 on, x86's CRC32 is a feature of its own. Zig turns it off unless it is named.
#if defined(__x86_64__) && __clang_major__ >= 14
#define FEATSTORE_TARGET(features) __attribute__((target(features ",crc32")))
#else
#define FEATSTORE_TARGET(features) __attribute__((target(features)))
#endif
#define FEATSTORE_BEGIN_TARGET(features) \
  FEATSTORE_PRAGMA(clang attribute push(FEATSTORE_TARGET(features), apply_to = function))
#define FEATSTORE_END_TARGET FEATSTORE_PRAGMA(clang attribute pop)
#else
#define FEATSTORE_BEGIN_TARGET(features) \
  FEATSTORE_PRAGMA(GCC push_options) FEATSTORE_PRAGMA(GCC target(features))
#define FEATSTORE_END_TARGET FEATSTORE_PRAGMA(GCC pop_options)
#endif

#if defined(__x86_64__)
#define FEATSTORE_HAS_AVX2 1
#define FEATSTORE_AVX2 __attribute__((target("avx2,fma,bmi,bmi2")))
#else
#define FEATSTORE_HAS_AVX2 0
#endif

namespace featstore {

// The builds of lilcom's plain loops, which the compiler vectorises by itself.
enum class Isa : uint8_t { kScalar, kAvx2 };

// Readable bytes that must lie before and after every chunk. Decoders load ahead and check their
// position afterwards, so on a damaged chunk they stray by up to this much.
constexpr size_t kSlack = 1024;

template <typename T>
FEATSTORE_INLINE T Load(const uint8_t* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

template <typename T>
FEATSTORE_INLINE void Store(uint8_t* bytes, T value) {
  std::memcpy(bytes, &value, sizeof value);
}

}  // namespace featstore
