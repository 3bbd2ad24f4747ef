// Runs the kernel without Python, on the chunks that kernel_cases.py writes to standard input.
// Every instruction set that can run here must give their values, and agree with the scalar set.
// The arguments name sets that must be among those.
#include <algorithm>
#include <cstdio>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "layout.h"
#include "lilcom/decode.h"
#include "lilcom/encode.h"
#include "pipeline/arena.h"

namespace featstore {

bool CheckRice();  // in check_rice.cpp
bool CheckRows();  // in check_rows.cpp

namespace {

using Random = std::mt19937_64;

struct Example {
  Arithmetic arithmetic;
  std::vector<uint8_t> chunk;
  std::vector<float> values;
};

struct Tally {
  size_t tried = 0, wrong = 0;

  void Add(bool is_right) { ++tried, wrong += is_right ? 0 : 1; }
};

// Empty if the input is cut short.
std::vector<Example> ReadExamples() {
  std::vector<Example> examples;
  uint32_t sizes[3];  // the arithmetic, then the bytes of the chunk and of its values
  while (std::fread(sizes, sizeof sizes, 1, stdin) == 1) {
    Example example = {static_cast<Arithmetic>(sizes[0]), std::vector<uint8_t>(sizes[1]),
                       std::vector<float>(sizes[2] / sizeof(float))};
    if (std::fread(example.chunk.data(), sizes[1], 1, stdin) != 1 ||
        std::fread(example.values.data(), sizes[2], 1, stdin) != 1) {
      return {};
    }
    examples.push_back(std::move(example));
  }
  return examples;
}

bool HaveSameBytes(const void* a, const void* b, size_t size) {
  return std::memcmp(a, b, size) == 0;
}

std::vector<uint8_t> RandomBytes(Random& random, size_t size) {
  std::vector<uint8_t> bytes(size);
  for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(random());
  return bytes;
}

// Slices of chunks that share a frame size, some of them with a flipped bit.
class Batch {
 public:
  Batch(Random& random, const std::vector<const Example*>& examples) {
    for (size_t count = 1 + random() % 80; count > 0; --count) {
      const Example& example = *examples[random() % examples.size()];
      const size_t size = example.chunk.size();
      uint8_t* bytes = arena_.Copy(example.chunk.data(), size);
      Job job{{}, 0, 0, example.arithmetic == Arithmetic::kFused, nullptr, Outcome::kMalformed};
      if (!job.chunk.Open(bytes, size)) continue;
      const bool is_damaged = random() % 8 == 0;
      if (is_damaged) bytes[size - 1 - random() % (size / 2)] ^= 1U << random() % 8;
      const uint32_t frames = job.chunk.shape[0];
      job.first = random() % 2 == 0 ? 0 : random() % frames;
      job.last = random() % 2 == 0 ? frames : job.first + 1 + random() % (frames - job.first);
      jobs_.push_back(job);
      known_.push_back(is_damaged ? nullptr
                                  : &example.values[size_t{job.first} * job.chunk.frame_size]);
    }
  }

  void Check(const KernelSet& kernels, Tally& tally) const {
    std::vector<std::vector<float>> got, plain;
    const std::vector<Job> jobs = Run(kernels, got), plain_jobs = Run(*ScalarKernels(), plain);
    for (size_t i = 0; i < jobs.size(); ++i) {
      const bool has_values = jobs[i].outcome != Outcome::kMalformed;
      const size_t size = got[i].size() * sizeof(float);
      const bool agrees = jobs[i].outcome == plain_jobs[i].outcome &&
                          (jobs[i].outcome != Outcome::kDecoded ||
                           HaveSameBytes(got[i].data(), plain[i].data(), size));
      tally.Add(agrees && (known_[i] == nullptr ||
                           (has_values && HaveSameBytes(got[i].data(), known_[i], size))));
    }
  }

 private:
  std::vector<Job> Run(const KernelSet& kernels, std::vector<std::vector<float>>& outs) const {
    std::vector<Job> jobs = jobs_;
    for (Job& job : jobs) {
      job.out = outs.emplace_back(size_t{job.last - job.first} * job.chunk.frame_size).data();
    }
    Decode(jobs, kernels);
    return jobs;
  }

  Arena arena_;
  std::vector<Job> jobs_;
  std::vector<const float*> known_;  // null for a damaged chunk
};

// Counts the jobs that reach the lanes, which a change to the dispatch could leave untested.
const KernelSet* counted = nullptr;
size_t jobs_in_lanes = 0;

void CountLanes(Job* const* jobs, size_t count, const uint8_t* base) {
  jobs_in_lanes += count;
  counted->decode_lanes(jobs, count, base);
}

Tally CheckBatches(const KernelSet& kernels, const std::vector<Example>& examples) {
  std::map<uint32_t, std::vector<const Example*>> by_frame_size;
  Arena arena;
  for (const Example& example : examples) {
    Chunk chunk;
    const size_t size = example.chunk.size();
    if (!chunk.Open(arena.Copy(example.chunk.data(), size), size)) return {1, 1};
    by_frame_size[chunk.frame_size].push_back(&example);
  }
  KernelSet counting = kernels;
  counted = &kernels, jobs_in_lanes = 0;
  if (kernels.decode_lanes != nullptr) counting.decode_lanes = CountLanes;
  Random random(examples.size());
  Tally tally;
  for (const auto& [frame_size, alike] : by_frame_size) {
    for (size_t i = 0; i < alike.size(); i += 16) Batch(random, alike).Check(counting, tally);
  }
  std::printf("%s: %zu slices went through lanes\n", kernels.name, jobs_in_lanes);
  if (kernels.decode_lanes != nullptr && jobs_in_lanes < tally.tried / 4) ++tally.wrong;
  return tally;
}

// Each chunk alone. Encoding the values of one of ours gives it back.
Tally CheckChunks(const KernelSet& kernels, const std::vector<Example>& examples) {
  Tally tally;
  for (const Example& example : examples) {
    Arena arena;
    const size_t size = example.chunk.size();
    std::vector<float> got(example.values.size());
    std::vector<Job> jobs(1);
    Job& job = jobs[0];
    if (!job.chunk.Open(arena.Copy(example.chunk.data(), size), size)) return {1, 1};
    job.last = job.chunk.shape[0], job.out = got.data();
    job.fused = example.arithmetic == Arithmetic::kFused;
    Decode(jobs, kernels);
    tally.Add(job.outcome != Outcome::kMalformed &&
              HaveSameBytes(got.data(), example.values.data(), got.size() * sizeof(float)));
    if (example.arithmetic != Arithmetic::kExact) continue;
    const Encoded again = Encode(example.values.data(), job.chunk.shape, job.chunk.rank,
                                 job.chunk.tick_power, kernels.lilcom_loops);
    tally.Add(again.size == size && HaveSameBytes(again.data, example.chunk.data(), size));
  }
  return tally;
}

// Every size up to two of the longest runs, against the definition, bit by bit.
Tally CheckChecksums(const KernelSet& kernels, Random& random) {
  Tally tally;
  tally.Add(kernels.crc32c(0, reinterpret_cast<const uint8_t*>("123456789"), 9) == 0xE3069283);
  const std::vector<uint8_t> bytes = RandomBytes(random, 7000);
  for (const size_t start : {0, 1, 5}) {
    const auto seed = static_cast<uint32_t>(random());
    uint32_t crc = ~seed;
    for (size_t at = start; at < bytes.size(); ++at) {
      tally.Add(kernels.crc32c(seed, &bytes[start], at - start) == ~crc);
      crc ^= bytes[at];
      for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1) * 0x82F63B78;
    }
  }
  return tally;
}

// Here and in CheckFill, the bytes around the output must stay as they were.
Tally CheckPlanes(const KernelSet& kernels, Random& random) {
  Tally tally;
  for (const size_t value_size : {1, 2, 4, 8, 16}) {
    for (size_t count = 0; count < 300; ++count) {
      const size_t stride = count + random() % 9, start = random() % 8 * value_size;
      const std::vector<uint8_t> planes = RandomBytes(random, stride * value_size);
      std::vector<uint8_t> got = RandomBytes(random, start + count * value_size + 64), wanted = got;
      for (size_t at = 0; at < count * value_size; ++at) {
        wanted[start + at] = planes[at % value_size * stride + at / value_size];
      }
      kernels.join_planes(planes.data(), stride, value_size, count, &got[start]);
      tally.Add(got == wanted);
    }
  }
  return tally;
}

Tally CheckFill(const KernelSet& kernels, Random& random) {
  Tally tally;
  const std::vector<uint8_t> pattern = RandomBytes(random, 16), before = RandomBytes(random, 400);
  for (const bool is_streamed : {false, true}) {
    for (size_t start = 0; start < 64; ++start) {
      for (size_t size = 0; size < 260; ++size) {
        std::vector<uint8_t> got = before, wanted = before;
        for (size_t at = 0; at < size; ++at) wanted[start + at] = pattern[at % 16];
        kernels.fill(pattern.data(), size, is_streamed, &got[start]);
        tally.Add(got == wanted);
      }
    }
  }
  return tally;
}

bool CheckSet(const KernelSet& kernels, const std::vector<Example>& examples) {
  Random random(examples.size());
  const std::pair<const char*, Tally> results[] = {
      {"chunks", CheckChunks(kernels, examples)},
      {"slices in batches", CheckBatches(kernels, examples)},
      {"checksums", CheckChecksums(kernels, random)},
      {"joins of planes", CheckPlanes(kernels, random)},
      {"fills", CheckFill(kernels, random)},
  };
  bool is_right = true;
  for (const auto& [subject, tally] : results) {
    std::printf("%s: %zu %s, %zu wrong\n", kernels.name, tally.tried, subject, tally.wrong);
    is_right = is_right && tally.tried > 0 && tally.wrong == 0;
  }
  return is_right;
}

}  // namespace
}  // namespace featstore

int main(int count, char** arguments) {
  bool is_right = featstore::CheckRice();
  is_right = featstore::CheckRows() && is_right;
  for (int i = 1; i < count; ++i) {
    if (featstore::UseKernels(arguments[i])) continue;
    std::printf("%s cannot run here\n", arguments[i]);
    is_right = false;
  }
  const std::vector<featstore::Example> examples = featstore::ReadExamples();
  for (const featstore::KernelSet* kernels : featstore::AvailableKernels()) {
    is_right = featstore::CheckSet(*kernels, examples) && is_right;
  }
  return is_right ? 0 : 1;
}
