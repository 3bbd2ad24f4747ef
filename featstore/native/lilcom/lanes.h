// The vector decoder. Each value's position depends on the one before, so a chunk is serial, but a
// batch has dozens of chunks: each lane decodes one. Lanes move in step through a frame,
// and a lane starts its next turn when one ends.

constexpr int kTile = 40;  // values between two checks of the lanes
using Tile = PerLane<int32_t>[kTile];

// Within a tile, a lane on damaged bytes is not stopped.
static_assert((kTile / 4 + 3) * LaneStreams::kMaxMove + 8 <= kSlack);

// Block b goes to out[4 * b] + at.
template <int kBlock = 0>
FEATSTORE_INLINE void StoreBlocks(F32 values, float* const* out, int at) {
  StoreBlock<kBlock>(out[4 * kBlock] + at, values);
  if constexpr (kBlock + 1 < kBlocks) StoreBlocks<kBlock + 1>(values, out, at);
}

// Writes four values of each lane of a group to out[lane] + at.
FEATSTORE_INLINE void Transpose(const F32* values, float* const* out, int at) {
  const F32 a = ZipLow<4>(values[0], values[1]), b = ZipLow<4>(values[2], values[3]);
  const F32 c = ZipHigh<4>(values[0], values[1]), d = ZipHigh<4>(values[2], values[3]);
  StoreBlocks(ZipLow<8>(a, b), out, at);
  StoreBlocks(ZipHigh<8>(a, b), out + 1, at);
  StoreBlocks(ZipLow<8>(c, d), out + 2, at);
  StoreBlocks(ZipHigh<8>(c, d), out + 3, at);
}

template <bool kFused>
class Lanes {
 public:
  Lanes(Job* const* jobs, size_t count, const uint8_t* base)
      : turns_(PlanTurns(jobs, count, kLanes)),
        base_(base),
        frame_size_(jobs[0]->chunk.frame_size),
        above_(1 + frame_size_),
        parked_(1 + frame_size_),
        column_(&above_[1]) {}

  void Run() {
    for (int lane = 0; lane < kLanes; ++lane) Idle(lane);
    for (const Turn& turn : turns_) {
      if (!turn_[turn.lane]) Begin(turn);
    }
    while (const uint32_t frames = FramesToNextEvent()) {
      DecodeValues(uint64_t{frames} * frame_size_);
      // Backwards, since a lane may take over a job from the one after it at this very frame.
      for (int lane = kLanes - 1; lane >= 0; --lane) Advance(lane, frames);
    }
  }

 private:
  void Begin(const Turn& turn) {
    const int lane = turn.lane;
    const Chunk& chunk = turn.job->chunk;
    turn_[lane] = &turn;
    frame_[lane] = turn.from;
    if (turn.from == 0) turn.job->outcome = Outcome::kDecoded;
    if (turn.job->outcome == Outcome::kMalformed) return;
    busy_ |= 1u << lane;
    step_[lane] = chunk.Step();
    above_weight_[lane] = chunk.Weight(0);
    left_weight_[lane] = chunk.rank == 2 ? chunk.Weight(1) : 0;
    if (turn.from == 0) {
      for (PerLane<float>& column : above_) column[lane] = 0;
    } else {
      for (size_t i = 1; i <= frame_size_; ++i) above_[i][lane] = parked_[i][lane + 1];
    }
    SetStream(lane, chunk.codes);
    states_.end[lane] = static_cast<int32_t>(Origin(lane) + chunk.codes.end);
    if (turn.from >= turn.job->first) StartKeeping(lane);
  }

  void End(int lane) {
    Job& job = JobOf(lane);
    if (frame_[lane] == job.last) return job.Finish(GetStream(lane), above_.back()[lane]);
    job.chunk.codes = GetStream(lane);
    for (size_t i = 1; i <= frame_size_; ++i) parked_[i][lane] = above_[i][lane];
  }

  Job& JobOf(int lane) const { return *turn_[lane]->job; }
  bool IsBusy(int lane) const { return busy_ >> lane & 1; }

  // An idle lane decodes the base's first bytes over and over, to zeros that nobody keeps.
  void Idle(int lane) {
    busy_ &= ~(1u << lane);
    states_.position[lane] = states_.end[lane] = states_.width[lane] = states_.narrowed[lane] = 0;
    step_[lane] = above_weight_[lane] = left_weight_[lane] = 0;
    out_[lane] = discarded_;
    keeps_[lane] = 0;
  }

  void StartKeeping(int lane) {
    out_[lane] = JobOf(lane).out + size_t{frame_[lane] - JobOf(lane).first} * frame_size_;
    keeps_[lane] = -1;
  }

  uint64_t Origin(int lane) const { return (JobOf(lane).chunk.codes.data - base_) * 8; }

  Stream GetStream(int lane) {
    Stream codes = JobOf(lane).chunk.codes;
    codes.position = states_.position[lane] - Origin(lane);
    codes.width = states_.width[lane];
    codes.narrowed = states_.narrowed[lane];
    codes.zeros = zeros_[lane];
    return codes;
  }

  void SetStream(int lane, const Stream& codes) {
    states_.position[lane] = static_cast<int32_t>(Origin(lane) + codes.position);
    states_.width[lane] = static_cast<int32_t>(codes.width);
    states_.narrowed[lane] = static_cast<int32_t>(codes.narrowed);
    zeros_[lane] = codes.zeros;
  }

  // Frames until some lane reaches its slice or ends its turn. Zero when all work is done.
  // A lane whose chunk proved malformed sits out the turn, so that all keep to the plan.
  uint32_t FramesToNextEvent() {
    uint32_t frames = UINT32_MAX;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (const Turn* turn = turn_[lane]) {
        const uint32_t first = turn->job->first, now = frame_[lane];
        frames = std::min(frames, (now < first ? std::min(first, turn->to) : turn->to) - now);
      }
    }
    return frames == UINT32_MAX ? 0 : frames;
  }

  void Advance(int lane, uint32_t frames) {
    const Turn* turn = turn_[lane];
    if (!turn) return;
    frame_[lane] += frames;
    if (IsBusy(lane) && frame_[lane] == turn->job->first) StartKeeping(lane);
    if (frame_[lane] < turn->to) return;
    if (IsBusy(lane)) End(lane);
    Idle(lane);
    turn_[lane] = nullptr;
    if (turn != &turns_.back() && turn[1].lane == lane) Begin(turn[1]);
  }

  // Reading codes mostly waits for its own last step, so the previous tile is rebuilt meanwhile.
  FEATSTORE_INLINE void DecodeValues(uint64_t left) {
    PerLane<int32_t>*ready = tiles_[0], *next = tiles_[1];
    int count = static_cast<int>(std::min<uint64_t>(left, kTile));
    ReadCodes(ready, count);
    for (left -= count; left >= kTile; left -= kTile, std::swap(ready, next)) {
      LaneStreams streams(base_, &states_);
      PerLane<float>* column = column_;
      for (int i = 0; i < kTile; i += 4) {
        streams.Read<4>(next + i);
        Rebuild<4>(ready, i, &column);
      }
      RedoSlowLanes(streams, next, kTile);
      EndTile(kTile, column);
    }
    RebuildAll(ready, count);
    ReadCodes(next, static_cast<int>(left));
    RebuildAll(next, static_cast<int>(left));
  }

  __attribute__((noinline)) void ReadCodes(Tile tile, int count) {
    LaneStreams streams(base_, &states_);
    int i = 0;
    for (; i + 4 <= count; i += 4) streams.Read<4>(tile + i);
    for (; i < count; ++i) streams.Read<1>(tile + i);
    RedoSlowLanes(streams, tile, count);
  }

  FEATSTORE_INLINE void RedoSlowLanes(const LaneStreams& streams, Tile tile, int count) {
    for (uint32_t slow = streams.Finish() & busy_; slow; slow &= slow - 1) {
      ReadCodesScalar(__builtin_ctz(slow), tile, count);
    }
  }

  __attribute__((noinline)) void ReadCodesScalar(int lane, Tile tile, int count) {
    Stream codes = GetStream(lane);
    if (ReadEvery(codes, count, &tile[0][lane], kLanes)) {
      SetStream(lane, codes);
    } else {
      JobOf(lane).outcome = Outcome::kMalformed;
      Idle(lane);
    }
  }

  void RebuildAll(Tile tile, int count) {
    PerLane<float>* column = column_;
    int i = 0;
    for (; i + 4 <= count; i += 4) Rebuild<4>(tile, i, &column);
    for (; i < count; ++i) Rebuild<1>(tile, i, &column);
    EndTile(count, column);
  }

  // Turns kCount codes of each lane into values, in lilcom's order of operations, and stores them.
  template <int kCount>
  FEATSTORE_INLINE void Rebuild(Tile tile, int at, PerLane<float>** next_column) {
    F32 values[kGroups][kCount], left[kGroups];
    PerLane<float>* column = *next_column;
    for (int g = 0; g < kGroups; ++g) left[g] = column[-1].Floats(g);
#pragma GCC unroll 4
    for (int i = 0; i < kCount; ++i) {
#pragma GCC unroll 2
      for (int g = 0; g < kGroups; ++g) {
        const F32 code = __builtin_convertvector(tile[at + i].Ints(g), F32);
        const F32 above = column->Floats(g), weight = above_weight_.Floats(g);
        F32 sum = left[g] * left_weight_.Floats(g);
        sum = kFused ? MulAdd(above, weight, sum) : sum + above * weight;
        values[g][i] = left[g] = sum + code * step_.Floats(g);
        column->Set(g, left[g]);
      }
      if (__builtin_expect(++column == above_.data() + above_.size(), 0)) {
        column = &above_[1];
        for (int g = 0; g < kGroups; ++g) left[g] = F32{};
      }
    }
    *next_column = column;
#pragma GCC unroll 2
    for (int g = 0; g < kGroups; ++g) {
      if constexpr (kCount == 4) {
        Transpose(values[g], &out_[kGroupLanes * g], at);
      } else {
        for (int lane = 0; lane < kGroupLanes; ++lane) {
          out_[kGroupLanes * g + lane][at] = values[g][0][lane];
        }
      }
    }
  }

  FEATSTORE_INLINE void EndTile(int count, PerLane<float>* column) {
    column_ = column;
    // So many inputs and outputs are more than the processor's own prefetcher follows.
    for (int lane = 0; lane < kLanes; ++lane) {
      out_[lane] += count & keeps_[lane];
      __builtin_prefetch(base_ + (states_.position[lane] >> 3) + 128);
      for (int at = kTile; at < 2 * kTile; at += 16) __builtin_prefetch(out_[lane] + at);
    }
  }

  const std::vector<Turn> turns_;
  const uint8_t* const base_;
  const uint32_t frame_size_;
  std::vector<PerLane<float>> above_;   // zeros, then the latest value in each column
  std::vector<PerLane<float>> parked_;  // the same, of the job that each lane hands over
  PerLane<float>* column_;              // the next value's

  const Turn* turn_[kLanes] = {};
  float* out_[kLanes];
  PerLane<uint32_t> frame_, zeros_;
  uint32_t busy_ = 0;       // a bit for each lane
  PerLane<int32_t> keeps_;  // all ones or zero
  LaneStates states_;
  PerLane<float> step_, above_weight_, left_weight_;
  Tile tiles_[2];
  float discarded_[2 * kTile];
};

// The jobs share a frame size and an arithmetic, predict from the previous frame and the previous
// value only, and lie after `base`. This uses up their streams.
inline void DecodeLanes(Job* const* jobs, size_t count, const uint8_t* base) {
  jobs[0]->fused ? Lanes<true>(jobs, count, base).Run() : Lanes<false>(jobs, count, base).Run();
}
