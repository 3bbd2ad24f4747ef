// Sorts jobs into those that can share lanes and those that run alone.
#include "lilcom/decode.h"

#include <algorithm>
#include <tuple>

namespace featstore {
namespace {

// A step of all lanes costs about as much as this many scalar steps.
constexpr uint64_t kBreakEvenLanes = 4;

// Lanes keep the previous frame of every lane, which must stay small.
constexpr uint32_t kMaxLaneFrame = 1 << 16;

// Lanes address bits with 32-bit integers. So the chunks of a group start within this many bytes,
// and none is longer.
constexpr uintptr_t kLaneSpan = uintptr_t{1} << 26;

bool FitsLane(const Chunk& chunk) {
  // Above rank 2, a frame has several rows: lanes treat it as one, so only axis 0 may predict.
  for (int axis = 1; chunk.rank > 2 && axis < chunk.rank; ++axis) {
    if (chunk.coefficients[axis] != 0) return false;
  }
  return chunk.frame_size <= kMaxLaneFrame && chunk.codes.end / 8 <= kLaneSpan;
}

uintptr_t AddressOf(const Job* job) { return reinterpret_cast<uintptr_t>(job->chunk.codes.data); }

auto KindOf(const Job* job) { return std::make_tuple(job->chunk.frame_size, job->fused); }

// The jobs are of one kind, and the first has the lowest address.
void DecodeGroup(Job** jobs, size_t count, const KernelSet& kernels) {
  const uint8_t* base = jobs[0]->chunk.codes.data;
  std::stable_sort(jobs, jobs + count, [](Job* a, Job* b) { return a->last > b->last; });
  uint64_t work = 0;
  for (size_t i = 0; i < count; ++i) work += jobs[i]->Work();
  // A job that dwarfs the rest would leave the other lanes idle.
  for (; count > 0 && work < kBreakEvenLanes * jobs[0]->Work(); ++jobs, --count) {
    work -= jobs[0]->Work();
    DecodeScalar(*jobs[0], kernels.lilcom_loops);
  }
  if (count > 0) kernels.decode_lanes(jobs, count, base);
}

}  // namespace

void Decode(std::vector<Job>& jobs, const KernelSet& kernels) {
  std::vector<Job*> queue;
  for (Job& job : jobs) {
    if (kernels.decode_lanes != nullptr && FitsLane(job.chunk)) {
      queue.push_back(&job);
    } else {
      DecodeScalar(job, kernels.lilcom_loops);
    }
  }
  std::sort(queue.begin(), queue.end(), [](Job* a, Job* b) {
    return std::make_pair(KindOf(a), AddressOf(a)) < std::make_pair(KindOf(b), AddressOf(b));
  });
  for (size_t begin = 0, end = 0; begin < queue.size(); begin = end) {
    while (end < queue.size() && KindOf(queue[end]) == KindOf(queue[begin]) &&
           AddressOf(queue[end]) - AddressOf(queue[begin]) < kLaneSpan) {
      ++end;
    }
    DecodeGroup(&queue[begin], end - begin, kernels);
  }
}

}  // namespace featstore
