// From heads to values.

inline void ScaleHeads(const uint16_t* heads, size_t count, int32_t offset, float step,
                       float* out) {
  size_t i = 0;
  for (; i + kVectorBytes / 4 <= count; i += kVectorBytes / 4) {
    const I32 ticks = I32(WidenWords(LoadVector<HalfU16>(heads + i))) + offset;
    StoreVector(out + i, __builtin_convertvector(ticks, F32) * step);
  }
#pragma GCC unroll 1
  for (; i < count; ++i) out[i] = static_cast<float>(heads[i] + offset) * step;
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

inline void JoinHeads(const uint16_t* heads, size_t from, size_t count, const Split& split,
                      uint8_t* out) {
  switch (split.value_size) {
    case 1:
      return JoinWords(heads, from, count, split, out);
    case 2:
      return JoinWords(heads, from, count, split, reinterpret_cast<uint16_t*>(out));
    case 4:
      return JoinWords(heads, from, count, split, reinterpret_cast<uint32_t*>(out));
    default:
      return JoinWords(heads, from, count, split, reinterpret_cast<uint64_t*>(out));
  }
}
