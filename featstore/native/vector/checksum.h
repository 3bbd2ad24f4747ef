// CRC32C. A step waits three cycles for the one before, so three runs of bytes go side by side.

template <size_t kRun>
FEATSTORE_INLINE uint32_t CrcOfTriples(uint32_t crc, const uint8_t*& bytes, size_t& size) {
  for (; size >= 3 * kRun; bytes += 3 * kRun, size -= 3 * kRun) {
    uint64_t first = crc, second = 0, third = 0;
#pragma GCC unroll 4
    for (size_t at = 0; at < kRun; at += 8) {
      first = Crc8(first, Load<uint64_t>(bytes + at));
      second = Crc8(second, Load<uint64_t>(bytes + kRun + at));
      third = Crc8(third, Load<uint64_t>(bytes + 2 * kRun + at));
    }
    crc = kCrcShift<kRun>(static_cast<uint32_t>(kCrcShift<kRun>(first) ^ second)) ^ third;
  }
  return crc;
}

inline uint32_t Crc32c(uint32_t crc, const uint8_t* bytes, size_t size) {
  crc = CrcOfTriples<1024>(~crc, bytes, size);
  crc = CrcOfTriples<96>(crc, bytes, size);
  for (; size >= 8; bytes += 8, size -= 8) crc = Crc8(crc, Load<uint64_t>(bytes));
  for (; size > 0; ++bytes, --size) crc = Crc1(crc, *bytes);
  return ~crc;
}
