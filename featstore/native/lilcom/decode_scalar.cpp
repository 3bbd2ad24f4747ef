// The plain decoder: one chunk of any rank, value by value.
#include <memory>

#include "lilcom/decode.h"

namespace featstore {
namespace {

// The previous row along an earlier axis, and its weight.
struct Term {
  const float* row;
  float weight;
};

template <bool kFused>
FEATSTORE_INLINE float AddTerm(float sum, float value, float weight) {
  return kFused ? __builtin_fmaf(value, weight, sum) : sum + value * weight;
}

// Rebuilds one row of the last axis. The special cases skip only terms that are exactly zero.
template <bool kFused>
FEATSTORE_INLINE bool DecodeRow(Stream& codes, float step, float weight, const Term* terms,
                                int term_count, float* row, size_t size) {
  float left = 0;
  if (term_count == 0 && weight == 1) {
    return codes.Read(size, [&](size_t i, uint32_t code)
                                FEATSTORE_LAMBDA { row[i] = left = left + ToSigned(code) * step; });
  }
  if (term_count == 1) {
    const Term term = terms[0];
    if (weight == 0) {
      return codes.Read(size, [&](size_t i, uint32_t code) FEATSTORE_LAMBDA {
        row[i] = term.row[i] * term.weight + ToSigned(code) * step;
      });
    }
    return codes.Read(size, [&](size_t i, uint32_t code) FEATSTORE_LAMBDA {
      row[i] = left =
          AddTerm<kFused>(left * weight, term.row[i], term.weight) + ToSigned(code) * step;
    });
  }
  return codes.Read(size, [&](size_t i, uint32_t code) FEATSTORE_LAMBDA {
    float sum = left * weight;
    for (int t = 0; t < term_count; ++t)
      sum = AddTerm<kFused>(sum, terms[t].row[i], terms[t].weight);
    row[i] = left = sum + ToSigned(code) * step;
  });
}

template <bool kFused>
FEATSTORE_INLINE bool DecodeFrame(const Chunk& chunk, Stream& codes, float step,
                                  const float* previous, float* frame) {
  const int last_axis = chunk.rank - 1;
  const size_t row_size = chunk.shape[last_axis];
  uint32_t index[kMaxRank] = {};
  for (size_t at = 0; at < chunk.frame_size; at += row_size) {
    Term terms[kMaxRank];
    int term_count = 0;
    if (previous && chunk.coefficients[0]) terms[term_count++] = {previous + at, chunk.Weight(0)};
    size_t stride = chunk.frame_size;
    for (int axis = 1; axis < last_axis; ++axis) {
      stride /= chunk.shape[axis];
      if (index[axis] && chunk.coefficients[axis]) {
        terms[term_count++] = {frame + at - stride, chunk.Weight(axis)};
      }
    }
    if (!DecodeRow<kFused>(codes, step, chunk.Weight(last_axis), terms, term_count, frame + at,
                           row_size)) {
      return false;
    }
    for (int axis = last_axis - 1; axis > 0 && ++index[axis] == chunk.shape[axis]; --axis) {
      index[axis] = 0;
    }
  }
  return true;
}

template <bool kFused>
FEATSTORE_INLINE void DecodeFrames(Job& job) {
  const Chunk& chunk = job.chunk;
  const size_t size = chunk.frame_size;
  const float step = chunk.Step();
  Stream codes = chunk.codes;
  // Frames ahead of the slice are needed only to predict the next one.
  const std::unique_ptr<float[]> skipped(job.first ? new float[2 * size] : nullptr);
  const float* previous = nullptr;
  for (size_t t = 0; t < job.last; ++t) {
    float* frame = t < job.first ? &skipped[t % 2 * size] : job.out + (t - job.first) * size;
    if (!DecodeFrame<kFused>(chunk, codes, step, previous, frame)) return;
    previous = frame;
  }
  job.Finish(codes, previous[size - 1]);
}

FEATSTORE_INLINE void DecodeVector(Job& job) {
  const float step = job.chunk.Step(), weight = job.chunk.Weight(0);
  Stream codes = job.chunk.codes;
  float left = 0;
  float* out = job.out;
  const auto skip = [&](size_t, uint32_t code)
                        FEATSTORE_LAMBDA { left = left * weight + ToSigned(code) * step; };
  const auto keep = [&](size_t i, uint32_t code) FEATSTORE_LAMBDA { skip(i, code), out[i] = left; };
  if (codes.Read(job.first, skip) && codes.Read(job.last - job.first, keep))
    job.Finish(codes, left);
}

FEATSTORE_INLINE void DecodeAnyRank(Job& job) {
  job.outcome = Outcome::kMalformed;
  if (job.chunk.rank == 1) return DecodeVector(job);
  job.fused ? DecodeFrames<true>(job) : DecodeFrames<false>(job);
}

#if FEATSTORE_HAS_AVX2
// The same code, with one-step shifts and a hardware FMA.
FEATSTORE_AVX2 void DecodeAnyRankAvx2(Job& job) { DecodeAnyRank(job); }
#endif

}  // namespace

void DecodeScalar(Job& job, [[maybe_unused]] Isa isa) {
#if FEATSTORE_HAS_AVX2
  if (isa == Isa::kAvx2) return DecodeAnyRankAvx2(job);
#endif
  DecodeAnyRank(job);
}

}  // namespace featstore
