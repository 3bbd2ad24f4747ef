// The vector decoder. Each value's position depends on the one before, so a chunk is serial, but a
// batch has dozens of chunks: each 32-bit lane decodes one. Lanes move in step through a frame,
// and a lane takes the next job when its own ends.
#include "decode.h"

#if FEATSTORE_HAS_AVX2
#include <immintrin.h>

#include <algorithm>

namespace featstore {
namespace {

#define VECTOR_STEP FEATSTORE_AVX2 FEATSTORE_INLINE

constexpr int kGroups = 2;  // vectors in flight, to hide each other's latency
constexpr int kLanes = 8 * kGroups;
constexpr int kTile = 40;       // values between two checks of the lanes
constexpr int kFastWidth = 12;  // four such values, and a byte's 7 spare bits, fit in a 64-bit load

// Within a tile, a lane on damaged bytes moves by at most its width plus 2 bits for each value.
static_assert(kTile * (32 + kTile + 2) / 8 + 8 <= kSlack);

template <typename T>
struct alignas(32) PerLane {
  T lane[kLanes];
  T& operator[](int i) { return lane[i]; }
  VECTOR_STEP __m256i Ints(int group) const {
    return _mm256_load_si256(reinterpret_cast<const __m256i*>(lane + 8 * group));
  }
  VECTOR_STEP __m256 Floats(int group) const { return _mm256_castsi256_ps(Ints(group)); }
  VECTOR_STEP void Set(int group, __m256i value) {
    _mm256_store_si256(reinterpret_cast<__m256i*>(lane + 8 * group), value);
  }
  VECTOR_STEP void Set(int group, __m256 value) { Set(group, _mm256_castps_si256(value)); }
};

VECTOR_STEP __m256i All(int value) { return _mm256_set1_epi32(value); }

// Picks one of four constants by the low two bits of each lane.
VECTOR_STEP __m256i Pick(__m256i bits, int a, int b, int c, int d) {
  const __m256 table = _mm256_castsi256_ps(_mm256_setr_epi32(a, b, c, d, a, b, c, d));
  return _mm256_castps_si256(_mm256_permutevar_ps(table, bits));
}

// The streams of eight lanes.
struct Streams {
  __m256i position;  // in bits from the base
  __m256i width;
  __m256i change;  // the last change of width: -1, 0 or 1
  __m256i seen;    // bit w is set once a value had width w
  __m256i low;     // the next bits
  __m256i origin;  // the position of the bits in `ahead`
  __m256i ahead[2];

  // Loads 64 bits of each lane. Plain loads beat the gather instruction on most cores.
  VECTOR_STEP void LoadAhead(const uint8_t* base) {
    alignas(32) volatile int32_t at[8];
    *reinterpret_cast<volatile __m256i*>(at) = _mm256_srai_epi32(position, 3);
    const auto load = [&](int lane) FEATSTORE_AVX2 FEATSTORE_LAMBDA {
      return _mm256_set1_epi64x(Load<int64_t>(base + at[lane]));
    };
    for (int half = 0; half < 2; ++half) {
      const __m256i first = _mm256_blend_epi32(load(2 * half), load(2 * half + 1), 0x0C);
      const __m256i second = _mm256_blend_epi32(load(2 * half + 4), load(2 * half + 5), 0xC0);
      ahead[half] = _mm256_blend_epi32(first, second, 0xF0);
    }
    origin = _mm256_andnot_si256(All(7), position);
  }

  // Fills `low` with two values' worth of bits. They were loaded two values ago, so that the long
  // way from a position through memory to its bits runs beside the decoding and not within it.
  VECTOR_STEP void Refill() {
    const __m256i shift = _mm256_sub_epi32(position, origin), zero = _mm256_setzero_si256();
    const __m256i a = _mm256_srlv_epi64(ahead[0], _mm256_unpacklo_epi32(shift, zero));
    const __m256i b = _mm256_srlv_epi64(ahead[1], _mm256_unpackhi_epi32(shift, zero));
    low = _mm256_castps_si256(
        _mm256_shuffle_ps(_mm256_castsi256_ps(a), _mm256_castsi256_ps(b), 0x88));
  }

  // Takes one value from `low`, as Stream::TakeValue does.
  VECTOR_STEP void Take(__m256i* value) {
    const __m256i next_change = Pick(low, 0, -1, 0, 1);
    const __m256i prefix = Pick(low, 1, 2, 1, 2);
    const __m256i top_is_known = _mm256_cmpgt_epi32(_mm256_or_si256(change, All(1)), next_change);
    const __m256i limit = _mm256_sllv_epi32(All(1), width);
    const __m256i top = _mm256_and_si256(_mm256_srli_epi32(limit, 1), top_is_known);
    *value = _mm256_and_si256(_mm256_or_si256(_mm256_srlv_epi32(low, prefix), top),
                              _mm256_add_epi32(limit, All(-1)));
    const __m256i used = _mm256_add_epi32(_mm256_add_epi32(width, prefix), top_is_known);
    seen = _mm256_or_si256(seen, limit);
    width = _mm256_add_epi32(width, next_change);
    change = next_change;
    low = _mm256_srlv_epi32(low, used);
    position = _mm256_add_epi32(position, used);
  }
};

// Writes values [0, 8) of eight lanes to out[lane] + at.
VECTOR_STEP void Transpose(const PerLane<float>* values, int group, float* const* out, int at) {
  for (int half = 0; half < 8; half += 4) {
    __m256 r[4];
    for (int i = 0; i < 4; ++i) {
      r[i] = _mm256_loadu2_m128(values[i + 4].lane + 8 * group + half,
                                values[i].lane + 8 * group + half);
    }
    const __m256 a = _mm256_unpacklo_ps(r[0], r[1]), b = _mm256_unpacklo_ps(r[2], r[3]);
    const __m256 c = _mm256_unpackhi_ps(r[0], r[1]), d = _mm256_unpackhi_ps(r[2], r[3]);
    float* const* lanes = out + 8 * group + half;
    _mm256_storeu_ps(lanes[0] + at, _mm256_shuffle_ps(a, b, 0x44));
    _mm256_storeu_ps(lanes[1] + at, _mm256_shuffle_ps(a, b, 0xEE));
    _mm256_storeu_ps(lanes[2] + at, _mm256_shuffle_ps(c, d, 0x44));
    _mm256_storeu_ps(lanes[3] + at, _mm256_shuffle_ps(c, d, 0xEE));
  }
}

template <bool kFused>
class Lanes {
 public:
  Lanes(Job* const* jobs, size_t count, const uint8_t* base)
      : next_(jobs),
        end_of_jobs_(jobs + count),
        base_(base),
        frame_size_(jobs[0]->chunk.frame_size),
        above_(frame_size_) {}

  FEATSTORE_AVX2 void Run() {
    for (int lane = 0; lane < kLanes; ++lane) TakeJob(lane);
    while (const uint32_t frames = FramesToNextEvent()) {
      for (uint64_t left = uint64_t{frames} * frame_size_; left > 0;) {
        const int count = static_cast<int>(std::min<uint64_t>(left, kTile));
        ReadCodes(count);
        Rebuild(count);
        Store(count);
        left -= count;
      }
      for (int lane = 0; lane < kLanes; ++lane) Advance(lane, frames);
    }
  }

 private:
  void TakeJob(int lane) {
    Idle(lane);
    if (next_ == end_of_jobs_) return;
    Job& job = *(job_[lane] = *next_++);
    const Chunk& chunk = job.chunk;
    busy_[lane] = -1;
    frame_[lane] = 0;
    step_[lane] = chunk.Step();
    above_weight_[lane] = chunk.Weight(0);
    left_weight_[lane] = chunk.rank == 2 ? chunk.Weight(1) : 0;
    for (PerLane<float>& column : above_) column[lane] = 0;
    SetStream(lane, chunk.codes);
    end_[lane] = static_cast<int32_t>(Origin(lane) + chunk.codes.end);
    if (job.first == 0) StartKeeping(lane);
  }

  // An idle lane decodes the base's first bytes over and over, to zeros that nobody keeps.
  void Idle(int lane) {
    job_[lane] = nullptr;
    busy_[lane] = position_[lane] = width_[lane] = change_[lane] = end_[lane] = 0;
    step_[lane] = above_weight_[lane] = left_weight_[lane] = 0;
    out_[lane] = discarded_;
    keeps_[lane] = 0;
  }

  void StartKeeping(int lane) {
    out_[lane] = job_[lane]->out;
    keeps_[lane] = -1;
  }

  uint64_t Origin(int lane) const { return (job_[lane]->chunk.codes.data - base_) * 8; }

  Stream GetStream(int lane) {
    Stream codes = job_[lane]->chunk.codes;
    codes.position = position_[lane] - Origin(lane);
    codes.width = width_[lane];
    codes.narrowed = change_[lane] < 0;
    codes.zeros = zeros_[lane];
    return codes;
  }

  void SetStream(int lane, const Stream& codes) {
    position_[lane] = static_cast<int32_t>(Origin(lane) + codes.position);
    width_[lane] = codes.width;
    change_[lane] = -static_cast<int32_t>(codes.narrowed);
    zeros_[lane] = codes.zeros;
  }

  // Frames until some lane reaches its slice or ends. Zero when all work is done.
  uint32_t FramesToNextEvent() {
    uint32_t frames = UINT32_MAX;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (!job_[lane]) TakeJob(lane);  // Its chunk was malformed.
      if (const Job* job = job_[lane]) {
        frames = std::min(frames, (keeps_[lane] ? job->last : job->first) - frame_[lane]);
      }
    }
    return frames == UINT32_MAX ? 0 : frames;
  }

  void Advance(int lane, uint32_t frames) {
    Job* job = job_[lane];
    if (!job) return;
    frame_[lane] += frames;
    if (frame_[lane] == job->first) StartKeeping(lane);
    if (frame_[lane] < job->last) return;
    job->Finish(GetStream(lane), above_.back()[lane]);
    Idle(lane);
  }

  // Reads `count` codes of every lane as if all widths were fast, then redoes lanes where not.
  VECTOR_STEP void ReadCodes(int count) {
    Streams s[kGroups];
    for (int g = 0; g < kGroups; ++g) {
      s[g].position = position_.Ints(g), s[g].width = width_.Ints(g), s[g].change = change_.Ints(g);
      s[g].seen = _mm256_cmpgt_epi32(s[g].width, All(kFastWidth));
    }
    const auto codes = [&](int i, int g) FEATSTORE_LAMBDA {
      return reinterpret_cast<__m256i*>(codes_[i].lane + 8 * g);
    };
    for (int g = 0; g < kGroups; ++g) s[g].LoadAhead(base_);
    int i = 0;
    for (; i + 2 <= count; i += 2) {
#pragma GCC unroll 4
      for (int g = 0; g < kGroups; ++g) s[g].Refill(), s[g].LoadAhead(base_);
#pragma GCC unroll 4
      for (int g = 0; g < kGroups; ++g) s[g].Take(codes(i, g));
#pragma GCC unroll 4
      for (int g = 0; g < kGroups; ++g) s[g].Take(codes(i + 1, g));
    }
    if (i < count) {
      for (int g = 0; g < kGroups; ++g) s[g].Refill(), s[g].Take(codes(i, g));
    }
    uint32_t redo = 0;
#pragma GCC unroll 4
    for (int g = 0; g < kGroups; ++g) redo |= Accept(g, s[g]) << (8 * g);
    for (; redo; redo &= redo - 1) ReadCodesScalar(__builtin_ctz(redo), count);
  }

  // Keeps the new state of the lanes that stayed fast and in bounds. Gives the other busy lanes.
  VECTOR_STEP uint32_t Accept(int g, const Streams& s) {
    const __m256i slow = _mm256_andnot_si256(All((2 << kFastWidth) - 2), s.seen);
    const __m256i overran = _mm256_cmpgt_epi32(s.position, end_.Ints(g));
    const __m256i fine = _mm256_cmpeq_epi32(_mm256_or_si256(slow, overran), _mm256_setzero_si256());
    position_.Set(g, _mm256_blendv_epi8(position_.Ints(g), s.position, fine));
    width_.Set(g, _mm256_blendv_epi8(width_.Ints(g), s.width, fine));
    change_.Set(g, _mm256_blendv_epi8(change_.Ints(g), s.change, fine));
    return _mm256_movemask_ps(_mm256_castsi256_ps(_mm256_andnot_si256(fine, busy_.Ints(g))));
  }

  FEATSTORE_AVX2 __attribute__((noinline)) void ReadCodesScalar(int lane, int count) {
    Stream codes = GetStream(lane);
    if (codes.Read(count,
                   [&](size_t i, uint32_t code) FEATSTORE_LAMBDA { codes_[i][lane] = code; })) {
      SetStream(lane, codes);
    } else {
      job_[lane]->outcome = Outcome::kMalformed;
      Idle(lane);
    }
  }

  // Turns codes into values, in lilcom's order of operations.
  VECTOR_STEP void Rebuild(int count) {
    __m256 left[kGroups];
    PerLane<float>* const first = above_.data();
    PerLane<float>* const end = first + frame_size_;
    PerLane<float>* column = first + column_;
    for (int g = 0; g < kGroups; ++g)
      left[g] = column_ ? column[-1].Floats(g) : _mm256_setzero_ps();
    for (int i = 0; i < count; ++i) {
#pragma GCC unroll 4
      for (int g = 0; g < kGroups; ++g) {
        const __m256i code = codes_[i].Ints(g);
        const __m256i whole =
            _mm256_xor_si256(_mm256_srli_epi32(code, 1), Pick(code, 0, -1, 0, -1));
        const __m256 above = column->Floats(g), weight = above_weight_.Floats(g);
        __m256 sum = _mm256_mul_ps(left[g], left_weight_.Floats(g));
        sum = kFused ? _mm256_fmadd_ps(above, weight, sum)
                     : _mm256_add_ps(sum, _mm256_mul_ps(above, weight));
        left[g] = _mm256_add_ps(sum, _mm256_mul_ps(_mm256_cvtepi32_ps(whole), step_.Floats(g)));
        column->Set(g, left[g]);
        values_[i].Set(g, left[g]);
      }
      if (++column == end) {
        column = first;
        for (int g = 0; g < kGroups; ++g) left[g] = _mm256_setzero_ps();
      }
    }
    column_ = static_cast<uint32_t>(column - first);
  }

  VECTOR_STEP void Store(int count) {
    int i = 0;
    for (; i + 8 <= count; i += 8) {
      for (int g = 0; g < kGroups; ++g) Transpose(values_ + i, g, out_, i);
    }
    for (; i < count; ++i) {
      for (int lane = 0; lane < kLanes; ++lane) out_[lane][i] = values_[i][lane];
    }
    for (int lane = 0; lane < kLanes; ++lane) out_[lane] += count & keeps_[lane];
  }

  Job* const* next_;
  Job* const* const end_of_jobs_;
  const uint8_t* const base_;
  const uint32_t frame_size_;
  uint32_t column_ = 0;
  std::vector<PerLane<float>> above_;  // the latest value in each column

  Job* job_[kLanes];
  float* out_[kLanes];
  PerLane<uint32_t> frame_, zeros_;
  PerLane<int32_t> busy_, keeps_;  // all ones or zero
  PerLane<int32_t> position_, end_, width_, change_;
  PerLane<float> step_, above_weight_, left_weight_;
  PerLane<uint32_t> codes_[kTile];
  PerLane<float> values_[kTile];
  float discarded_[kTile];
};

}  // namespace

void DecodeLanes(Job* const* jobs, size_t count, const uint8_t* base) {
  jobs[0]->fused ? Lanes<true>(jobs, count, base).Run() : Lanes<false>(jobs, count, base).Run();
}

}  // namespace featstore
#endif
