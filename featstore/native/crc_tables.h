// Tables for CRC32C.
#pragma once

#include <array>

#include "cpu.h"

namespace featstore {

// What some zero bytes do to the CRC register. That is linear, so each of its bytes has a table.
class CrcShift {
 public:
  explicit constexpr CrcShift(size_t zero_bytes) {
    uint32_t factor = kOne;
    for (uint32_t square = kOne >> 8; zero_bytes > 0; zero_bytes /= 2) {
      if (zero_bytes % 2 == 1) factor = Multiply(factor, square);
      square = Multiply(square, square);
    }
    for (uint32_t n = 0; n < 1024; ++n) tables_[n] = Multiply(n % 256 << n / 256 * 8, factor);
  }

  FEATSTORE_INLINE uint32_t operator()(uint32_t crc) const {
    return tables_[crc & 255] ^ tables_[256 + (crc >> 8 & 255)] ^ tables_[512 + (crc >> 16 & 255)] ^
           tables_[768 + (crc >> 24)];
  }

 private:
  static constexpr uint32_t kOne = 0x80000000;  // Polynomials are reflected.

  static constexpr uint32_t Multiply(uint32_t a, uint32_t b) {
    uint32_t product = 0;
    for (; a != 0; a <<= 1, b = b >> 1 ^ (b & 1) * 0x82F63B78) product ^= (a >> 31) * b;
    return product;
  }

  std::array<uint32_t, 1024> tables_{};
};

template <size_t kZeroBytes>
inline constexpr CrcShift kCrcShift(kZeroBytes);

}  // namespace featstore
