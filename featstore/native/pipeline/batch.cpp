#include "pipeline/batch.h"

#include <atomic>
#include <numeric>

namespace featstore {
namespace {

constexpr size_t kMaxThreads = 64;

// Whole arrays take time in proportion to their bytes. Slices are taken to be alike.
std::vector<double> Weights(const std::vector<Request>& requests) {
  std::vector<double> weights;
  std::vector<uint64_t> bounds;
  for (const Request& r : requests) {
    bounds.clear();
    if (r.start != 0 || r.stop != INT64_MAX || !ParseKey(r.key, &bounds)) {
      return std::vector<double>(requests.size(), 1);
    }
    weights.push_back(static_cast<double>(bounds.back() - bounds[0]));
  }
  return weights;
}

// The starts of at most `count` parts of about equal weight, then the end.
std::vector<size_t> Split(const std::vector<Request>& requests, size_t count) {
  std::vector<size_t> starts = {0};
  if (count > 1) {
    const std::vector<double> weights = Weights(requests);
    const double share = std::accumulate(weights.begin(), weights.end(), 0.0) / count;
    double before = 0;
    for (size_t i = 0; i < weights.size() && starts.size() < count; before += weights[i++]) {
      if (i > 0 && before + weights[i] / 2 > share * starts.size()) starts.push_back(i);
    }
  }
  starts.push_back(requests.size());
  return starts;
}

}  // namespace

Batch::Batch(const std::vector<Request>& requests, size_t threads, Crc32c crc, Isa isa)
    : starts_(Split(requests, std::min(threads, kMaxThreads))) {
  parts_.reserve(starts_.size() - 1);
  for (size_t i = 0; i + 1 < starts_.size(); ++i) {
    parts_.emplace_back(requests.data() + starts_[i], starts_[i + 1] - starts_[i], crc, isa);
  }
}

Progress Batch::Fetch(int fd, uint64_t file_size, FileKind kind,
                      const std::vector<size_t>& positions) {
  std::vector<std::vector<size_t>> wanted(parts_.size());
  std::vector<size_t> busy;
  for (const size_t position : positions) {
    const size_t i =
        std::upper_bound(starts_.begin(), starts_.end(), position) - starts_.begin() - 1;
    if (wanted.at(i).empty()) busy.push_back(i);
    wanted[i].push_back(position - starts_[i]);
  }
  std::vector<Progress> progress(parts_.size(), Progress::kDone);
  crew_.Run(busy.size(), [&](size_t task) {
    const size_t i = busy[task];
    progress[i] = parts_[i].Fetch(fd, file_size, kind, wanted[i]);
  });
  return *std::max_element(progress.begin(), progress.end());
}

bool Batch::IsComplete() const {
  return std::all_of(parts_.begin(), parts_.end(), [&](const Part& part) {
    return part.IsComplete() && part.layout().HasFramesOf(layout());
  });
}

int Batch::LargestTimeAxis() const {
  int largest = 0;
  for (const Part& part : parts_) largest = std::max(largest, part.LargestTimeAxis());
  return largest;
}

std::vector<int64_t> Batch::Lengths() const {
  std::vector<int64_t> lengths;
  lengths.reserve(starts_.back());
  for (const Part& part : parts_) {
    for (size_t i = 0; i < part.size(); ++i) lengths.push_back(part.Length(i));
  }
  return lengths;
}

bool Batch::Decode(float* out, size_t row_frames, float pad_value) {
  std::atomic<bool> decoded{true};
  crew_.Run(parts_.size(), [&](size_t i) {
    float* rows = out + starts_[i] * row_frames * FrameSize();
    if (!parts_[i].Decode(rows, row_frames, pad_value)) decoded = false;
  });
  return decoded;
}

}  // namespace featstore
