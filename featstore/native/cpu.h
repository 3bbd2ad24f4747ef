// Instruction sets. Only functions marked FEATSTORE_AVX2 use more than the baseline, so one build
// runs on every processor.
#pragma once

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The kernel needs a little-endian processor."
#endif

#define FEATSTORE_INLINE inline __attribute__((always_inline))
#define FEATSTORE_LAMBDA __attribute__((always_inline))

#if defined(__x86_64__)
#define FEATSTORE_HAS_AVX2 1
#define FEATSTORE_AVX2 __attribute__((target("avx2,fma,bmi,bmi2")))
#else
#define FEATSTORE_HAS_AVX2 0
#endif

namespace featstore {

enum class Isa { kScalar, kAvx2 };

inline Isa BestIsa() {
#if FEATSTORE_HAS_AVX2
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2")) {
    return Isa::kAvx2;
  }
#endif
  return Isa::kScalar;
}

}  // namespace featstore
