// From heads to values.

inline void ScaleHeads(const uint16_t* heads, size_t count, int32_t offset, float step,
                       float* out) {
  size_t i = 0;
#pragma GCC unroll 4
  for (; i + kVectorBytes / 4 <= count; i += kVectorBytes / 4) {
    const I32 ticks = I32(WidenWords(LoadVector<HalfU16>(heads + i))) + offset;
    StoreVector(out + i, __builtin_convertvector(ticks, F32) * step);
  }
#pragma GCC unroll 1
  for (; i < count; ++i) out[i] = static_cast<float>(heads[i] + offset) * step;
}

// No product is a NaN, so rounding needs no case for one.
inline void ScaleHeadsToBfloat16(const uint16_t* heads, size_t count, int32_t offset, float step,
                                 uint16_t* out) {
  const auto round = [=](U32& some) FEATSTORE_LAMBDA {
    const U32 bits = U32(__builtin_convertvector(I32(some) + offset, F32) * step);
    some = bits + 0x7FFF + (bits >> 16 & 1);
  };
  const auto put = [=](size_t i, size_t size) FEATSTORE_LAMBDA {
    U32 even = LoadVector<U32>(heads + i) & 0xFFFF, odd = LoadVector<U32>(heads + i) >> 16;
    round(even), round(odd);
    const U32 both = even >> 16 | (odd & 0xFFFF0000);
    std::memcpy(out + i, &both, 2 * size);
  };
  size_t i = 0;
#pragma GCC unroll 2
  for (; i + kWords <= count; i += kWords) put(i, kWords);
  if (i < count) put(i, count - i);
}

template <typename Word>
FEATSTORE_INLINE void JoinWords(const uint16_t* __restrict heads, size_t from, size_t count,
                                const Split& split, Word* __restrict out) {
  constexpr int kTop = sizeof(Word) == 1 ? 7 : 15;
  const int shift = sizeof(Word) > 2 ? 8 * split.tail_bytes : 0;
  const auto base = static_cast<Word>(split.base);
  if (split.is_rotated) {
    for (size_t i = 0; i < count; ++i) {
      const auto head = static_cast<uint16_t>(sizeof(Word) == 1 ? heads[i] & 255 : heads[i]);
      out[i] = base + (static_cast<Word>(static_cast<uint16_t>(head >> 1 | head << kTop)) << shift);
    }
  } else {
    for (size_t i = 0; i < count; ++i) out[i] = base + (static_cast<Word>(heads[i]) << shift);
  }
  for (int j = 0; j < split.tail_bytes && sizeof(Word) > 2; ++j) {
    if (split.planes[j] == nullptr) continue;
    const uint8_t* __restrict plane = split.planes[j] + from;
    for (size_t i = 0; i < count; ++i) out[i] += static_cast<Word>(plane[i]) << 8 * j;
  }
}

// A whole float32, in one pass.
inline void JoinFloats(const uint16_t* __restrict heads, const uint8_t* __restrict low,
                       const uint8_t* __restrict high, size_t count, uint16_t* __restrict out) {
  for (size_t i = 0; i < count; ++i) {
    out[2 * i] = static_cast<uint16_t>(low[i] | high[i] << 8);
    out[2 * i + 1] = static_cast<uint16_t>(heads[i] >> 1 | heads[i] << 15);
  }
}

inline void JoinHeads(const uint16_t* heads, size_t from, size_t count, const Split& split,
                      uint8_t* out) {
  switch (split.value_size) {
    case 1:
      return JoinWords(heads, from, count, split, out);
    case 2:
      return JoinWords(heads, from, count, split, reinterpret_cast<uint16_t*>(out));
    case 4:
      if (split.is_rotated && split.base == 0 && split.planes[0] != nullptr &&
          split.planes[1] != nullptr) {
        return JoinFloats(heads, split.planes[0] + from, split.planes[1] + from, count,
                          reinterpret_cast<uint16_t*>(out));
      }
      return JoinWords(heads, from, count, split, reinterpret_cast<uint32_t*>(out));
    default:
      return JoinWords(heads, from, count, split, reinterpret_cast<uint64_t*>(out));
  }
}
