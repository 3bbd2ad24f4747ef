#include "vector/prelude.h"

#if defined(__aarch64__)
#include <arm_acle.h>
#include <arm_neon.h>
#if defined(__linux__)
#include <sys/auxv.h>
#endif

#if defined(__clang__)
#define FEATSTORE_CRC_FEATURE "crc"
#else
#define FEATSTORE_CRC_FEATURE "+crc"
#endif

FEATSTORE_BEGIN_TARGET(FEATSTORE_CRC_FEATURE)
namespace featstore::neon {
#include "neon/vector.h"
// The kernels need the vector type.
#include "rice/ones.h"
#include "vector/kernel_set.h"
}  // namespace featstore::neon
FEATSTORE_END_TARGET

const featstore::KernelSet* featstore::NeonKernels() {
#if defined(__linux__)
  const bool is_usable = (getauxval(AT_HWCAP) & HWCAP_CRC32) != 0;
#else
  const bool is_usable = true;  // All of Apple's processors have the CRC instructions.
#endif
  return is_usable ? &neon::kKernelSet : nullptr;
}
#else
const featstore::KernelSet* featstore::NeonKernels() { return nullptr; }
#endif
