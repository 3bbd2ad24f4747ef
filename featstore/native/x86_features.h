// What an x86 processor and its system support. This asks the processor itself, because
// __builtin_cpu_supports needs the compiler's runtime library, and Zig's reports no features.
#pragma once

#if defined(__x86_64__)
#include <cpuid.h>

#include <cstdint>

namespace featstore {

struct X86Features {
  bool has_avx2 = false;    // and all else that avx2/kernels.cpp is compiled for
  bool has_avx512 = false;  // the same for avx512/kernels.cpp
  bool is_amd = false;
};

inline X86Features DetectX86Features() {
  struct Registers {
    unsigned a = 0, b = 0, c = 0, d = 0;
  };
  const auto cpuid = [](unsigned leaf) {
    Registers r;  // They stay zero for a leaf that the processor lacks.
    __get_cpuid_count(leaf, 0, &r.a, &r.b, &r.c, &r.d);
    return r;
  };
  const auto has = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  const Registers vendor = cpuid(0), basic = cpuid(1), extended = cpuid(7);
  if (!has(basic.c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C | bit_POPCNT | bit_SSE4_2)) {
    return {};
  }

  // The system must also save the wide registers when it switches threads.
  constexpr unsigned kAvxState = 0x06, kAvx512State = 0xE0;
  uint32_t saved = 0;
  asm volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");

  X86Features found;
  found.has_avx2 = has(saved, kAvxState) && has(extended.b, bit_AVX2 | bit_BMI | bit_BMI2);
  found.has_avx512 = found.has_avx2 && has(saved, kAvx512State) &&
                     has(extended.b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL) &&
                     has(extended.c, bit_AVX512VBMI | bit_AVX512VBMI2);
  found.is_amd = vendor.b == signature_AMD_ebx;
  return found;
}

inline const X86Features& ThisProcessor() {
  static const X86Features features = DetectX86Features();
  return features;
}

}  // namespace featstore
#endif
