#include "kernels.h"

#include <atomic>

namespace featstore {
namespace {

std::atomic<const KernelSet*> chosen{nullptr};

}  // namespace

std::vector<const KernelSet*> AvailableKernels() {
  std::vector<const KernelSet*> found;
  // AVX-512 comes after AVX2, and so is used only when forced: it has never run on real hardware.
  for (const KernelSet* set : {Avx2Kernels(), Avx512Kernels(), NeonKernels(), ScalarKernels()}) {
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
