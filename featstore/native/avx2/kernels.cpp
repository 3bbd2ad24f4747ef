#include "vector/prelude.h"
#include "x86_features.h"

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
  return ThisProcessor().has_avx2 ? &avx2::kKernelSet : nullptr;
}
#else
const featstore::KernelSet* featstore::Avx2Kernels() { return nullptr; }
#endif
