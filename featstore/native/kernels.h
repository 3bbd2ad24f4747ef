// The functions that each instruction set has its own build of. They are written once, in the
// headers that vector/kernel_set.h includes, over the vector type that its folder supplies.
#pragma once

#include <string_view>
#include <vector>

#include "cpu.h"

namespace featstore {

struct Job;

struct KernelSet {
  const char* name;
  Isa lilcom_loops;

  // Continues from the checksum of earlier bytes.
  uint32_t (*crc32c)(uint32_t crc, const uint8_t* bytes, size_t size);

  // Decodes lilcom chunks side by side (lilcom/lanes.h). Null where that would gain nothing.
  void (*decode_lanes)(Job* const* jobs, size_t count, const uint8_t* base);

  // Byte j of value i comes from planes[j * stride + i].
  void (*join_planes)(const uint8_t* planes, size_t stride, size_t value_size, size_t count,
                      uint8_t* out);

  // Repeats 16 bytes. `is_streamed` keeps them out of the cache.
  void (*fill)(const uint8_t* pattern, size_t size, bool is_streamed, uint8_t* out);
};

// Each gives null where this build or this processor lacks the instruction set.
const KernelSet* ScalarKernels();
const KernelSet* Avx2Kernels();
const KernelSet* Avx512Kernels();
const KernelSet* NeonKernels();

// Those that can run here, the preferred one first.
std::vector<const KernelSet*> AvailableKernels();

const KernelSet& Kernels();

// False if the name is not among those that are available.
bool UseKernels(std::string_view name);

}  // namespace featstore
