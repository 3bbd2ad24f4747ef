// Runs the kernel without Python, on the cases that kernel_cases.py writes to standard input.
#include <cstdio>

#include "arena.h"
#include "decode.h"
#include "encode.h"

using namespace featstore;

int main() {
  int decoded = 0, encoded = 0, wrong = 0;
  uint32_t sizes[3];  // the arithmetic, then the bytes of the chunk and of its values
  while (std::fread(sizes, sizeof sizes, 1, stdin) == 1) {
    Arena arena(sizes[1]);
    uint8_t* chunk = arena.At(arena.Extend(sizes[1]));
    std::vector<float> expected(sizes[2] / sizeof(float)), got(expected.size());
    std::vector<Job> jobs(1);
    Job& job = jobs[0];
    if (std::fread(chunk, sizes[1], 1, stdin) + std::fread(expected.data(), sizes[2], 1, stdin) !=
            2 ||
        !job.chunk.Open(chunk, sizes[1])) {
      return 2;
    }
    job.last = job.chunk.shape[0], job.fused = sizes[0] == 2, job.out = got.data();
    Decode(jobs, BestIsa());
    wrong +=
        job.outcome == Outcome::kMalformed || std::memcmp(got.data(), expected.data(), sizes[2]);
    ++decoded;
    if (sizes[0] == 0) {  // One of ours, so encoding its values gives it back.
      const Encoded again =
          Encode(expected.data(), job.chunk.shape, job.chunk.rank, job.chunk.tick_power, BestIsa());
      wrong += again.size != sizes[1] || std::memcmp(again.data, chunk, again.size);
      ++encoded;
    }
  }
  std::printf("%d chunks decoded and %d encoded: %d differ\n", decoded, encoded, wrong);
  return wrong || !decoded || !encoded;
}
