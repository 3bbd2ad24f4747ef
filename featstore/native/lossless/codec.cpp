// The row of byte planes under zstd in the table of codecs.
#include "codecs.h"

namespace featstore {
namespace {

void DecodeTasks(ChunkTask* const* tasks, size_t count, const KernelSet& kernels) {
  for (size_t i = 0; i < count; ++i) {
    ChunkTask& task = *tasks[i];
    const uint64_t frame_values = task.layout->frame_values;
    kernels.join_planes(task.chunk.data + task.first * frame_values, task.frames * frame_values,
                        SizeOf(task.layout->dtype), task.Values(), task.out);
    task.is_decoded = true;
  }
}

constexpr Method kPlanes = {DecodeTasks, Method::kIsZstd};

}  // namespace

const Codec kZstdPlanes = {2, 0, [](const Layout&) { return true; },
                           [](uint8_t) { return &kPlanes; }};

}  // namespace featstore
