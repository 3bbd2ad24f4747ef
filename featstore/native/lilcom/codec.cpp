// lilcom's row in the table of codecs.
#include "codecs.h"
#include "lilcom/decode.h"

namespace featstore {
namespace {

bool Holds(const Layout& layout) {
  return layout.dtype == DType::kFloat32 && layout.rank >= 1 && layout.rank <= kMaxRank &&
         layout.HasValues() && std::abs(layout.tick_power) <= 20;
}

bool Open(const ChunkTask& task, Chunk* chunk) {
  return chunk->Open(task.chunk.data, task.chunk.size) && chunk->shape[0] == task.frames &&
         task.layout->HasFrameShape(chunk->shape + 1, chunk->rank - 1) &&
         chunk->tick_power == task.layout->tick_power;
}

void DecodeTasks(ChunkTask* const* tasks, size_t count, const KernelSet& kernels) {
  std::vector<Job> jobs;
  std::vector<ChunkTask*> owners;
  jobs.reserve(count), owners.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    ChunkTask& task = *tasks[i];
    const bool is_fused = task.layout->arithmetic == Arithmetic::kFused;
    auto* out = reinterpret_cast<float*>(task.out);
    Job job{{}, task.first, task.last, is_fused, out, Outcome::kMalformed};
    if (Open(task, &job.chunk)) jobs.push_back(job), owners.push_back(&task);
  }
  Decode(jobs, kernels);
  for (size_t i = 0; i < jobs.size(); ++i) {
    owners[i]->is_decoded = jobs[i].outcome == Outcome::kDecoded;
  }
}

constexpr Method kLanes = {DecodeTasks, Method::kIsBatched};

}  // namespace

const Codec kLilcom = {1, 0, Holds, [](uint8_t) { return &kLanes; }};

}  // namespace featstore
