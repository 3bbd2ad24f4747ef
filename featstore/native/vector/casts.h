// Casts that give what NumPy's astype gives. layout.h says which there are.

FEATSTORE_INLINE F32 LoadFloats(DType dtype, const uint8_t* from) {
  if (dtype == DType::kFloat32) return LoadVector<F32>(from);
  const HalfU16 words = LoadVector<HalfU16>(from);
  return dtype == DType::kFloat16 ? FromFloat16(words) : F32(WidenWords(words) << 16);
}

// Rounds half to even. Every NaN becomes the quiet one of its sign.
FEATSTORE_INLINE U32 ToBfloat16(F32 values) {
  const U32 bits = U32(values), rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  return I32(bits & 0x7FFFFFFF) > 0x7F800000 ? (bits >> 16 & 0x8000) | 0x7FC0 : rounded;
}

template <DType kFrom, DType kTo>
FEATSTORE_INLINE void CastTwoVectors(const uint8_t* from, uint8_t* out) {
  const F32 a = LoadFloats(kFrom, from);
  const F32 b = LoadFloats(kFrom, from + kVectorBytes / (kFrom == DType::kFloat32 ? 1 : 2));
  if constexpr (kTo == DType::kBfloat16) {
    StoreVector(out, LowWords(ToBfloat16(a), ToBfloat16(b)));
  } else if constexpr (kTo == DType::kFloat16) {
    StoreVector(out, ToFloat16(a)), StoreVector(out + kVectorBytes / 2, ToFloat16(b));
  } else {
    StoreVector(out, a), StoreVector(out + kVectorBytes, b);
  }
}

template <DType kFrom, DType kTo>
void CastFloats(const uint8_t* from, size_t count, uint8_t* out) {
  constexpr size_t kIn = kFrom == DType::kFloat32 ? 4 : 2, kOut = kTo == DType::kFloat32 ? 4 : 2;
  size_t i = 0;
  for (; i + kVectorBytes / 2 <= count; i += kVectorBytes / 2) {
    CastTwoVectors<kFrom, kTo>(from + i * kIn, out + i * kOut);
  }
  if (i == count) return;
  uint8_t rest[2 * kVectorBytes] = {};
  std::memcpy(rest, from + i * kIn, (count - i) * kIn);
  CastTwoVectors<kFrom, kTo>(rest, rest);
  std::memcpy(out + i * kOut, rest, (count - i) * kOut);
}

template <DType kFrom>
void CastFloatsTo(DType to, const uint8_t* from, size_t count, uint8_t* out) {
  if (to == DType::kFloat32) return CastFloats<kFrom, DType::kFloat32>(from, count, out);
  if (to == DType::kFloat16) return CastFloats<kFrom, DType::kFloat16>(from, count, out);
  CastFloats<kFrom, DType::kBfloat16>(from, count, out);
}

template <typename From>
void CastIntegersTo(DType to, const uint8_t* from, size_t count, uint8_t* out) {
  const auto* values = reinterpret_cast<const From*>(from);
  if (to == DType::kInt64) {
    for (size_t i = 0; i < count; ++i) reinterpret_cast<int64_t*>(out)[i] = int64_t{values[i]};
  } else {
    for (size_t i = 0; i < count; ++i) {
      reinterpret_cast<float*>(out)[i] = static_cast<float>(values[i]);
    }
  }
}

inline void Cast(DType dtype, DType to, const uint8_t* from, size_t count, uint8_t* out) {
  switch (dtype) {
    case DType::kFloat32:
      return CastFloatsTo<DType::kFloat32>(to, from, count, out);
    case DType::kFloat16:
      return CastFloatsTo<DType::kFloat16>(to, from, count, out);
    case DType::kBfloat16:
      return CastFloatsTo<DType::kBfloat16>(to, from, count, out);
    case DType::kUint8:
      return CastIntegersTo<uint8_t>(to, from, count, out);
    case DType::kInt16:
      return CastIntegersTo<int16_t>(to, from, count, out);
    case DType::kUint16:
      return CastIntegersTo<uint16_t>(to, from, count, out);
    default:
      return CastIntegersTo<int32_t>(to, from, count, out);
  }
}
