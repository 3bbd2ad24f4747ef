#include "vector/prelude.h"

namespace featstore::scalar {
#include "scalar/vector.h"
// The kernels need the vector type.
#include "rice/ones.h"
#include "vector/kernel_set.h"
}  // namespace featstore::scalar

const featstore::KernelSet* featstore::ScalarKernels() { return &scalar::kKernelSet; }
