// Sorts jobs into those that can share lanes and those that run alone.
#include "lilcom/decode.h"

#include <algorithm>
#include <tuple>

namespace featstore {

#if FEATSTORE_HAS_AVX2
namespace {

// A step of all lanes costs about as much as this many scalar steps.
constexpr uint64_t kBreakEvenLanes = 4;

// Lanes keep the previous frame of every lane, which must stay small.
constexpr uint32_t kMaxLaneFrame = 1 << 16;

bool FitsLane(const Chunk& chunk) {
  // Above rank 2, a frame has several rows: lanes treat it as one, so only axis 0 may predict.
  for (int axis = 1; chunk.rank > 2 && axis < chunk.rank; ++axis) {
    if (chunk.coefficients[axis] != 0) return false;
  }
  return chunk.frame_size <= kMaxLaneFrame && chunk.codes.end / 8 <= kLaneSpan / 2;
}

void DecodeGroup(Job** jobs, size_t count, const uint8_t* base) {
  std::stable_sort(jobs, jobs + count, [](Job* a, Job* b) { return a->last > b->last; });
  uint64_t work = 0;
  for (size_t i = 0; i < count; ++i) work += jobs[i]->Work();
  // A job that dwarfs the rest would leave the other lanes idle.
  for (; count > 0 && work < kBreakEvenLanes * jobs[0]->Work(); ++jobs, --count) {
    work -= jobs[0]->Work();
    DecodeScalar(*jobs[0], Isa::kAvx2);
  }
  if (count > 0) DecodeLanes(jobs, count, base);
}

void DecodeInGroups(std::vector<Job>& jobs) {
  std::vector<Job*> queue;
  const uint8_t* base = nullptr;
  for (Job& job : jobs) {
    if (!FitsLane(job.chunk)) {
      DecodeScalar(job, Isa::kAvx2);
      continue;
    }
    if (queue.empty() || job.chunk.codes.data < base) base = job.chunk.codes.data;
    queue.push_back(&job);
  }
  const auto region = [base](Job* job) { return (job->chunk.codes.data - base) / (kLaneSpan / 2); };
  const auto group = [&](Job* job) {
    return std::make_tuple(region(job), job->chunk.frame_size, job->fused);
  };
  std::stable_sort(queue.begin(), queue.end(), [&](Job* a, Job* b) { return group(a) < group(b); });
  for (size_t begin = 0, end = 0; begin < queue.size(); begin = end) {
    while (end < queue.size() && group(queue[end]) == group(queue[begin])) ++end;
    DecodeGroup(&queue[begin], end - begin, base + region(queue[begin]) * (kLaneSpan / 2));
  }
}

}  // namespace
#endif

void Decode(std::vector<Job>& jobs, Isa isa) {
#if FEATSTORE_HAS_AVX2
  if (isa == Isa::kAvx2) return DecodeInGroups(jobs);
#endif
  for (Job& job : jobs) DecodeScalar(job, isa);
}

}  // namespace featstore
