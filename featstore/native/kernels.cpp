#include "kernels.h"

#include <atomic>
#include <utility>

#include "x86_features.h"

namespace featstore {
namespace {

std::atomic<const KernelSet*> chosen{nullptr};

// AVX-512 is chosen where it was measured to be faster: on Zen 4 and Zen 5.
bool PrefersAvx512() {
#if defined(__x86_64__)
  return ThisProcessor().is_amd;
#else
  return false;
#endif
}

}  // namespace

std::vector<const KernelSet*> AvailableKernels() {
  const KernelSet* first = Avx2Kernels();
  const KernelSet* second = Avx512Kernels();
  if (PrefersAvx512()) std::swap(first, second);
  std::vector<const KernelSet*> found;
  for (const KernelSet* set : {first, second, NeonKernels(), ScalarKernels()}) {
    if (set != nullptr) found.push_back(set);
  }
  return found;
}

const KernelSet& Kernels() {
  if (chosen == nullptr) chosen = AvailableKernels().front();
  return *chosen;
}

bool UseKernels(std::string_view name) {
  for (const KernelSet* set : AvailableKernels()) {
    if (name != set->name) continue;
    chosen = set;
    return true;
  }
  return false;
}

}  // namespace featstore
