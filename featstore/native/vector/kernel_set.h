// The kernels, for the instruction set whose namespace includes this after its own vector.h.

#include "lilcom/lane_streams.h"
#include "lilcom/lanes.h"
#include "lossless/planes.h"
#include "vector/checksum.h"
#include "vector/fill.h"

constexpr KernelSet kKernelSet = {
    kName, kLilcomLoops, Crc32c, kHasLookup ? DecodeLanes : nullptr, JoinPlanes, Fill,
};
