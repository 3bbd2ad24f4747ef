// Where each byte has its set bits.
#pragma once

#include "cpu.h"

namespace featstore {

struct OnesTable {
  uint64_t places[256] = {};  // a byte for each set bit
  uint64_t counts[256] = {};

  constexpr OnesTable() {
    for (int byte = 0; byte < 256; ++byte) {
      for (uint64_t bit = 0; bit < 8; ++bit) {
        if ((byte >> bit & 1) != 0) places[byte] |= bit << 8 * counts[byte]++;
      }
    }
  }
};

inline constexpr OnesTable kOnes;

}  // namespace featstore
