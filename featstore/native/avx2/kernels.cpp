#include "vector/prelude.h"

#if defined(__x86_64__)
#include <immintrin.h>

FEATSTORE_BEGIN_TARGET("avx2,fma,bmi,bmi2,f16c,popcnt")
namespace featstore::avx2 {
#include "avx2/vector.h"
// The kernels need the vector type.
#include "rice/ones.h"
#include "vector/kernel_set.h"
}  // namespace featstore::avx2
FEATSTORE_END_TARGET

const featstore::KernelSet* featstore::Avx2Kernels() {
  // Every processor that has these has F16C too, which older compilers cannot ask about.
  const bool is_usable = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                         __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2");
  return is_usable ? &avx2::kKernelSet : nullptr;
}
#else
const featstore::KernelSet* featstore::Avx2Kernels() { return nullptr; }
#endif
