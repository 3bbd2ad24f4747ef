// Sixteen lilcom streams side by side, one to each 16-bit lane of an AVX2 vector.
//
// AVX2 cannot shift 16-bit lanes by different amounts, so a shift is a multiplication by a power of
// two, and what depends on a value's prefix is looked up with a byte shuffle.
#pragma once

#include <immintrin.h>

#include "lilcom/stream.h"

#define VECTOR_STEP FEATSTORE_AVX2 FEATSTORE_INLINE

namespace featstore {

constexpr int kGroups = 2;  // vectors of 32-bit numbers that hold one number for each lane
constexpr int kLanes = 8 * kGroups;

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

// Gives each lane a 16-bit number by its case: bits 0 and 1 of a case are the stream's next bits,
// and bit 2 says that the last value narrowed the width.
struct alignas(32) CaseTable {
  uint8_t bytes[32] = {};

  struct Case {
    int changes, widens, narrows, top_is_stored;
  };

  template <typename Rule>
  explicit constexpr CaseTable(Rule rule) {
    for (int n = 0; n < 8; ++n) {
      const int changes = n & 1, widens = changes & n >> 1;
      const int number = rule(Case{changes, widens, changes - widens, widens | n >> 2});
      bytes[n] = bytes[16 + n] = static_cast<uint8_t>(number);
      bytes[8 + n] = bytes[24 + n] = static_cast<uint8_t>(number >> 8);
    }
  }

  // A lane's low byte is its case, and its high byte is the case plus 8.
  VECTOR_STEP __m256i operator[](__m256i cases) const {
    return _mm256_shuffle_epi8(_mm256_load_si256(reinterpret_cast<const __m256i*>(bytes)), cases);
  }
};

constexpr int BytePair(int low, int high) { return (low & 255) | (high & 255) << 8; }

// What PowerOfTwo takes for 2^n. Adding a number to both bytes adds it to n.
constexpr int Exponent(int n) { return BytePair(n, n - 8); }

VECTOR_STEP __m256i PowerOfTwo(__m256i exponents) {
  constexpr int64_t kPowers = static_cast<int64_t>(0x8040201008040201);
  return _mm256_shuffle_epi8(_mm256_setr_epi64x(kPowers, 0, kPowers, 0), exponents);
}

// Where the streams stand, as in Stream.
struct LaneStates {
  PerLane<int32_t> position, end;  // in bits from the base
  PerLane<int32_t> width, narrowed;
  PerLane<uint32_t> next_byte;  // LaneStreams' own
};

// Reads as if every width were from 1 to kFastWidth. `Finish` tells for which lanes that held.
class LaneStreams {
 public:
  static constexpr int kFastWidth = 12;  // Four such values and 7 spare bits fit in a 64-bit load.
  static constexpr int kMaxMove = 32;    // bytes that one Read moves a lane by, whatever it holds

  VECTOR_STEP LaneStreams(const uint8_t* base, LaneStates* states) : base_(base), states_(states) {
    for (int g = 0; g < kGroups; ++g) MoveTo(g, states->position.Ints(g));
    seen_ = below_top_ = _mm256_add_epi8(InBothBytes(states->width), _mm256_set1_epi8(-1));
    history_ = _mm256_or_si256(_mm256_slli_epi16(InBothBytes(states->narrowed), 2),
                               _mm256_set1_epi16(BytePair(0, 8)));
  }

  // Gives the next kCount signed codes of every lane.
  template <int kCount>
  VECTOR_STEP void Read(PerLane<int32_t>* codes) {
    static_assert(kCount <= 4);
    __m256i words[4], used = _mm256_set1_epi16(16 * kCount);
    LoadWords(words);
#pragma GCC unroll 4
    for (int i = 0; i < kCount; ++i) {
      const __m256i unused = Take(words[0], codes + i), scale = PowerOfTwo(unused);
#pragma GCC unroll 4
      for (int w = 0; w < kCount - 1 - i; ++w) {
        words[w] = _mm256_or_si256(_mm256_mulhi_epu16(words[w], scale),
                                   _mm256_mullo_epi16(words[w + 1], scale));
      }
      used = _mm256_sub_epi8(used, unused);
    }
    for (int g = 0; g < kGroups; ++g) MoveTo(g, _mm256_add_epi32(position_[g], Low(used, g)));
  }

  // Updates the lanes that stayed fast and in bounds, and gives a bit for each of the others.
  VECTOR_STEP uint32_t Finish() const {
    uint32_t others = 0;
#pragma GCC unroll 2
    for (int g = 0; g < kGroups; ++g) {
      const __m256i failed =
          _mm256_or_si256(_mm256_cmpgt_epi32(Low(seen_, g), _mm256_set1_epi32(kFastWidth - 1)),
                          _mm256_cmpgt_epi32(position_[g], states_->end.Ints(g)));
      const auto update = [&](PerLane<int32_t>& old, __m256i now) FEATSTORE_AVX2 FEATSTORE_LAMBDA {
        old.Set(g, _mm256_blendv_epi8(now, old.Ints(g), failed));
      };
      update(states_->position, position_[g]);
      update(states_->width, Low(_mm256_add_epi8(below_top_, _mm256_set1_epi8(1)), g));
      update(states_->narrowed, _mm256_srli_epi32(Low(history_, g), 2));
      others |= _mm256_movemask_ps(_mm256_castsi256_ps(failed)) << (8 * g);
    }
    return others;
  }

 private:
  using Case = CaseTable::Case;

  // This fixes the order of the 16-bit lanes: 0-3, 8-11, 4-7, 12-15.
  static VECTOR_STEP __m256i InBothBytes(const PerLane<int32_t>& numbers) {
    const __m256i packed = _mm256_packs_epi32(numbers.Ints(0), numbers.Ints(1));
    return _mm256_or_si256(packed, _mm256_slli_epi16(packed, 8));
  }

  // The low bytes of one group's lanes, as 32-bit numbers.
  static VECTOR_STEP __m256i Low(__m256i lanes, int group) {
    const int at = 8 * group - 256;  // A shuffle gives zero for the three bytes above each.
    return _mm256_shuffle_epi8(
        lanes, _mm256_setr_epi32(at, at + 2, at + 4, at + 6, at, at + 2, at + 4, at + 6));
  }

  // Going through memory is the cheapest way from a vector to sixteen addresses.
  volatile uint32_t* NextBytes(int group) const { return states_->next_byte.lane + 8 * group; }

  VECTOR_STEP void MoveTo(int group, __m256i position) {
    position_[group] = position;
    *reinterpret_cast<volatile __m256i*>(NextBytes(group)) = _mm256_srli_epi32(position, 3);
  }

  // Gives each lane's next 57 bits or more, as four words. Plain loads beat the gather instruction.
  VECTOR_STEP void LoadWords(__m256i* words) const {
    __m256i low[kGroups], high[kGroups];
#pragma GCC unroll 2
    for (int g = 0; g < kGroups; ++g) {
      const auto load = [&](int lane) FEATSTORE_AVX2 FEATSTORE_LAMBDA {
        return _mm256_set1_epi64x(Load<int64_t>(base_ + NextBytes(g)[lane]));
      };
      const auto load_four = [&](int lane, __m256i bits) FEATSTORE_AVX2 FEATSTORE_LAMBDA {
        const __m256i first = _mm256_blend_epi32(load(lane), load(lane + 2), 0x0C);
        const __m256i second = _mm256_blend_epi32(load(lane + 4), load(lane + 6), 0xC0);
        return _mm256_srlv_epi64(_mm256_blend_epi32(first, second, 0xF0),
                                 _mm256_and_si256(bits, _mm256_set1_epi64x(7)));
      };
      const __m256i even = load_four(0, position_[g]);
      const __m256i odd = load_four(1, _mm256_srli_epi64(position_[g], 32));
      const __m256i a = _mm256_unpacklo_epi16(even, odd), b = _mm256_unpackhi_epi16(even, odd);
      low[g] = _mm256_unpacklo_epi32(a, b), high[g] = _mm256_unpackhi_epi32(a, b);
    }
    words[0] = _mm256_unpacklo_epi64(low[0], low[1]);
    words[1] = _mm256_unpackhi_epi64(low[0], low[1]);
    words[2] = _mm256_unpacklo_epi64(high[0], high[1]);
    words[3] = _mm256_unpackhi_epi64(high[0], high[1]);
  }

  // Takes a value from `word`, as Stream::TakeValue does. Gives the Exponent of its unused bits.
  VECTOR_STEP __m256i Take(__m256i word, PerLane<int32_t>* codes) {
    static constexpr CaseTable kUnused(
        [](Case c) { return Exponent(15 - c.changes - c.top_is_stored); });
    static constexpr CaseTable kStored([](Case c) { return Exponent(c.top_is_stored); });
    static constexpr CaseTable kAddsTop([](Case c) { return c.top_is_stored - 1; });
    static constexpr CaseTable kChange(
        [](Case c) { return BytePair(c.widens - c.narrows, c.widens - c.narrows); });
    static constexpr CaseTable kHistory(
        [](Case c) { return BytePair(4 * c.narrows, 4 * c.narrows + 8); });
    constexpr int64_t kFirst = 0x0606040402020000, kSecond = 0x0E0E0C0C0A0A0808;
    const __m256i low_byte_twice =
        _mm256_shuffle_epi8(word, _mm256_setr_epi64x(kFirst, kSecond, kFirst, kSecond));
    const __m256i cases =
        _mm256_or_si256(_mm256_and_si256(low_byte_twice, _mm256_set1_epi8(3)), history_);
    const __m256i unused = _mm256_sub_epi8(kUnused[cases], below_top_);
    const __m256i limit = PowerOfTwo(_mm256_add_epi8(kStored[cases], below_top_));
    const __m256i stored = _mm256_mulhi_epu16(_mm256_mullo_epi16(word, PowerOfTwo(unused)), limit);
    const __m256i value = _mm256_or_si256(stored, _mm256_and_si256(limit, kAddsTop[cases]));
    seen_ = _mm256_max_epu8(seen_, below_top_);
    below_top_ = _mm256_add_epi8(below_top_, kChange[cases]);
    history_ = kHistory[cases];

    const __m256i sign = _mm256_srai_epi16(_mm256_slli_epi16(value, 15), 15);
    const __m256i code = _mm256_xor_si256(_mm256_srli_epi16(value, 1), sign);
    codes->Set(0, _mm256_unpacklo_epi16(code, sign));
    codes->Set(1, _mm256_unpackhi_epi16(code, sign));
    return unused;
  }

  const uint8_t* const base_;
  LaneStates* const states_;
  __m256i position_[kGroups];
  __m256i below_top_;  // the width less one, in both bytes; a zero run makes it 255
  __m256i seen_;       // the largest of those
  __m256i history_;    // the next case, but for the stream's bits
};

}  // namespace featstore
