// Puts byte planes back together.

// With the size fixed, the compiler turns this into rounds of zips.
template <int kValueSize>
FEATSTORE_INLINE void JoinPlanesOf(const uint8_t* __restrict planes, size_t stride, size_t count,
                                   uint8_t* __restrict out) {
  for (size_t i = 0; i < count; ++i) {
    for (int j = 0; j < kValueSize; ++j) out[i * kValueSize + j] = planes[j * stride + i];
  }
}

inline void JoinPlanes(const uint8_t* planes, size_t stride, size_t value_size, size_t count,
                       uint8_t* out) {
  switch (value_size) {
    case 1:
      return JoinPlanesOf<1>(planes, stride, count, out);
    case 2:
      return JoinPlanesOf<2>(planes, stride, count, out);
    case 4:
      return JoinPlanesOf<4>(planes, stride, count, out);
    case 8:
      return JoinPlanesOf<8>(planes, stride, count, out);
    default:
      return JoinPlanesOf<16>(planes, stride, count, out);
  }
}
