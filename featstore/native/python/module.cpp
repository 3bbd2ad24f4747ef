// Python's view of the kernel: checks arguments and releases the GIL. See ../_kernel.pyi.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <unistd.h>

#include <optional>

#include "pipeline/batch.h"
#include "lilcom/decode.h"
#include "lilcom/encode.h"

namespace py = pybind11;

namespace featstore {
namespace {

Isa isa = BestIsa();
Crc32c crc32c = nullptr;

void Require(bool condition, const char* message) {
  if (!condition) throw py::value_error(message);
}

// Releases the GIL for a scope. Once Python is exiting, it ends a daemon thread that asks for the
// GIL by unwinding its stack, which aborts the process under pybind11's guard. Ours stops there.
class Unlocked {
 public:
  Unlocked() : state_(PyEval_SaveThread()) {}
  Unlocked(const Unlocked&) = delete;
  ~Unlocked() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      for (;;) pause();
    }
  }

 private:
  PyThreadState* state_;
};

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

py::object EncodeChunk(const py::buffer& array, int tick_power) {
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
    encoded = Encode(values.data(), shape, rank, tick_power, isa);
  }
  if (encoded.size == 0) return py::none();
  return py::bytes(reinterpret_cast<const char*>(encoded.data), encoded.size);
}

py::object ReadHeader(std::string_view bytes) {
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

using Task = std::tuple<py::bytes, uint32_t, uint32_t, bool, py::buffer>;

std::vector<int> DecodeChunks(const std::vector<Task>& tasks) {
  size_t total = 0;
  for (const Task& task : tasks) total += std::string_view(std::get<0>(task)).size();
  Arena arena(total);
  std::vector<Floats> outs;
  std::vector<Job> jobs;
  std::vector<size_t> owners;
  for (size_t i = 0; i < tasks.size(); ++i) {
    const auto& [chunk, first, last, fused, out] = tasks[i];
    const std::string_view bytes(chunk);
    uint8_t* copy = arena.At(arena.Extend(bytes.size()));
    std::memcpy(copy, bytes.data(), bytes.size());
    Job job{{}, first, last, fused, outs.emplace_back(out, true).data(), Outcome::kMalformed};
    if (job.chunk.Open(copy, bytes.size()) && first < last && last <= job.chunk.shape[0] &&
        outs.back().size() == size_t{last - first} * job.chunk.frame_size) {
      jobs.push_back(job);
      owners.push_back(i);
    }
  }
  {
    const Unlocked unlocked;
    Decode(jobs, isa);
  }
  std::vector<int> outcomes(tasks.size(), static_cast<int>(Outcome::kMalformed));
  for (size_t i = 0; i < jobs.size(); ++i) outcomes[owners[i]] = static_cast<int>(jobs[i].outcome);
  return outcomes;
}

using Ends = std::optional<std::vector<std::optional<int64_t>>>;
using Seals = std::optional<std::vector<std::pair<uint64_t, uint32_t>>>;

Batch MakeBatch(const std::vector<std::string_view>& keys, const Ends& starts, const Ends& stops,
                const Seals& seals, size_t threads) {
  Require(crc32c != nullptr, "call use_checksum first");
  std::vector<Request> requests(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) {
    Request& request = requests[i];
    request.key = keys[i];
    if (starts) request.start = starts->at(i).value_or(0);
    if (stops) request.stop = stops->at(i).value_or(INT64_MAX);
    if (seals) request.by_id = true, std::tie(request.id_hash, request.checksum) = seals->at(i);
  }
  return Batch(requests, threads, crc32c, isa);
}

int FetchBatch(Batch& batch, int fd, uint64_t size, int kind,
               const std::vector<size_t>& positions) {
  const Unlocked unlocked;
  return static_cast<int>(batch.Fetch(fd, size, static_cast<FileKind>(kind), positions));
}

py::object MeasureBatch(const Batch& batch) {
  if (!batch.IsComplete()) return py::none();
  py::tuple frame_shape(batch.layout().rank - 1);
  for (size_t i = 0; i < frame_shape.size(); ++i) frame_shape[i] = batch.layout().frame_shape[i];
  return py::make_tuple(batch.Lengths(), frame_shape, batch.LargestTimeAxis());
}

bool DecodeBatch(Batch& batch, const py::buffer& array, float pad_value) {
  const Floats out(array, true);
  Require(batch.IsComplete() && out.info.ndim >= 2, "the batch is incomplete");
  const size_t frames = out.info.shape[1];
  const std::vector<int64_t> lengths = batch.Lengths();
  Require(out.size() == lengths.size() * frames * batch.FrameSize(), "out has the wrong shape");
  for (const size_t length : lengths) Require(length <= frames, "out is too short");
  const Unlocked unlocked;
  return batch.Decode(out.data(), frames, pad_value);
}

}  // namespace

PYBIND11_MODULE(_kernel, m) {
  m.def("instruction_set", [] { return isa == Isa::kAvx2 ? "avx2" : "scalar"; });
  m.def("use_scalar", [](bool scalar) { isa = scalar ? Isa::kScalar : BestIsa(); });
  m.def("use_checksum", [](uintptr_t address) { crc32c = reinterpret_cast<Crc32c>(address); });
  m.def("encode", EncodeChunk);
  m.def("header", ReadHeader);
  m.def("decode", DecodeChunks);
  py::class_<Buffer>(m, "Buffer", py::buffer_protocol(), py::module_local())
      .def(py::init<size_t>())
      .def_buffer([](Buffer& b) { return py::buffer_info(b.data(), b.size()); });
  py::class_<Batch>(m, "Batch", py::module_local())
      .def(py::init(&MakeBatch))
      .def("fetch", FetchBatch)
      .def("measure", MeasureBatch)
      .def("decode", DecodeBatch);
}

}  // namespace featstore
