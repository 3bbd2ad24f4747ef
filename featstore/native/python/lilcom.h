// Single lilcom chunks, for writers and for telling which processor wrote a legacy file.
#pragma once

#include "lilcom/decode.h"
#include "lilcom/encode.h"
#include "pipeline/arena.h"
#include "python/interpreter.h"

namespace featstore {

// A C-contiguous float32 array.
struct Floats {
  py::buffer_info info;

  Floats(const py::buffer& array, bool writable) : info(array.request(writable)) {
    Require(info.item_type_is_equivalent_to<float>() && PyBuffer_IsContiguous(info.view(), 'C') &&
                reinterpret_cast<uintptr_t>(info.ptr) % alignof(float) == 0,
            "expected an aligned, C-contiguous float32 array");
  }
  float* data() const { return static_cast<float*>(info.ptr); }
  size_t size() const { return info.size; }
};

inline py::object EncodeChunk(const py::buffer& array, int tick_power) {
  const Floats values(array, false);
  const int rank = static_cast<int>(values.info.ndim);
  Require(rank >= 1 && rank <= kMaxRank && values.size() >= 1 && values.size() <= kMaxChunkValues &&
              std::abs(tick_power) <= 20,
          "lilcom cannot hold this shape or tick_power");
  uint32_t shape[kMaxRank];
  std::copy(values.info.shape.begin(), values.info.shape.end(), shape);
  Encoded encoded;
  {
    const Unlocked unlocked;
    encoded = Encode(values.data(), shape, rank, tick_power, Kernels().lilcom_loops);
  }
  if (encoded.size == 0) return py::none();
  return py::bytes(reinterpret_cast<const char*>(encoded.data), encoded.size);
}

inline py::object ReadHeader(std::string_view bytes) {
  uint8_t start[kMaxChunkHeader + 16] = {};  // A header is read forward, value by value.
  const size_t size = bytes.copy(reinterpret_cast<char*>(start), kMaxChunkHeader);
  Chunk chunk;
  if (!chunk.Open(start, size)) return py::none();
  py::tuple shape(chunk.rank), coefficients(chunk.rank);
  for (int axis = 0; axis < chunk.rank; ++axis) {
    shape[axis] = chunk.shape[axis], coefficients[axis] = chunk.coefficients[axis];
  }
  return py::make_tuple(shape, chunk.tick_power, coefficients);
}

using LilcomTask = std::tuple<py::bytes, uint32_t, uint32_t, bool, py::buffer>;

inline std::vector<int> DecodeChunks(const std::vector<LilcomTask>& tasks) {
  Arena arena;
  for (const LilcomTask& task : tasks) arena.Expect(std::string_view(std::get<0>(task)).size());
  std::vector<Floats> outs;
  std::vector<Job> jobs;
  std::vector<size_t> owners;
  for (size_t i = 0; i < tasks.size(); ++i) {
    const auto& [chunk, first, last, fused, out] = tasks[i];
    const std::string_view bytes(chunk);
    const uint8_t* copy = arena.Copy(bytes.data(), bytes.size());
    Job job{{}, first, last, fused, outs.emplace_back(out, true).data(), Outcome::kMalformed};
    if (job.chunk.Open(copy, bytes.size()) && first < last && last <= job.chunk.shape[0] &&
        outs.back().size() == size_t{last - first} * job.chunk.frame_size) {
      jobs.push_back(job);
      owners.push_back(i);
    }
  }
  {
    const Unlocked unlocked;
    Decode(jobs, Kernels());
  }
  std::vector<int> outcomes(tasks.size(), static_cast<int>(Outcome::kMalformed));
  for (size_t i = 0; i < jobs.size(); ++i) outcomes[owners[i]] = static_cast<int>(jobs[i].outcome);
  return outcomes;
}

inline void BindLilcom(py::module_& module) {
  module.def("encode", EncodeChunk);
  module.def("header", ReadHeader);
  module.def("decode", DecodeChunks);
}

}  // namespace featstore
