// Lists the places of the set bits in 32 bytes, and gives the list's end. It writes up to 64 bytes
// more.

FEATSTORE_INLINE uint8_t* ListOnes(const uint8_t* bytes, uint8_t* out) {
  uint64_t offsets = 0;
#pragma GCC unroll 32
  for (int i = 0; i < 32; ++i, offsets += 0x0808080808080808) {
    const uint8_t byte = bytes[i];
    Store(out, kOnes.places[byte] + offsets);
    out += kOnes.counts[byte];
    asm("" : "+r"(offsets));  // An addition is shorter than loading each constant.
  }
  return out;
}
