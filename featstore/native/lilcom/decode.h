// Decodes lilcom chunks.
#pragma once

#include <vector>

#include "kernels.h"
#include "lilcom/chunk.h"

namespace featstore {

// Runs every job and sets its outcome. Each chunk has kSlack around it.
void Decode(std::vector<Job>& jobs, const KernelSet& kernels);

// One chunk of any shape, value by value.
void DecodeScalar(Job& job, Isa isa);

}  // namespace featstore
