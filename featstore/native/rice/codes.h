// Reads a block's codes, a vector at a time: high parts from one stream, low bits from the other.

constexpr size_t kWords = kVectorBytes / 2;

// The places of the high stream's ones, modulo 256. A high part is the gap before one of them.
class HighParts {
 public:
  HighParts(const Block& block, size_t first, size_t end) : memory_(end - first + 4 * kSpan) {
    uint8_t* const start = memory_.As<uint8_t>() + 64;
    places_ = start;
    if (block.high.size == 0) {
      for (size_t i = 0; i <= end - first; ++i) start[i - 1] = static_cast<uint8_t>(i);
      return;
    }
    const uint8_t* bytes = block.high.data;
    const uint8_t* const last = bytes + block.high.size / kSpanBytes * kSpanBytes;
    uint8_t rest[kSpanBytes] = {};
    std::memcpy(rest, last, block.high.size % kSpanBytes);

    // Ones that are not wanted are only counted. The one before the first is wanted.
    size_t before = 0;
    for (; bytes < last && before + kSpan < first; bytes += kSpanBytes) before += CountOnes(bytes);
    places_ = start + (first - before);
    start[-1] = 255;
    uint8_t* out = start;
    for (; bytes <= last && out < start + (end - before); bytes += kSpanBytes) {
      out = ListOnes(bytes < last ? bytes : rest, out);
    }
    size_t total = before + (out - start);
    for (; bytes <= last; bytes += kSpanBytes) total += CountOnes(bytes < last ? bytes : rest);
    is_whole_ = total == block.Codes();
  }

  // Whether the stream has a one for each code, and no more.
  bool is_whole() const { return is_whole_; }
  const uint8_t* places() const { return places_; }

 private:
  static constexpr size_t kSpanBytes = 32, kSpan = 8 * kSpanBytes;

  static size_t CountOnes(const uint8_t* bytes) {
    size_t count = 0;
    for (size_t at = 0; at < kSpanBytes; at += 8) {
      count += __builtin_popcountll(Load<uint64_t>(bytes + at));
    }
    return count;
  }

  Scratch memory_;
  const uint8_t* places_;
  bool is_whole_ = true;
};

// Up to this many low bits lie within two bytes, wherever they start.
constexpr int kMaxNarrowK = 9;

// How one vector's low bits lie in the stream. Each block of 8 is loaded from its own first byte.
template <bool kIsWide>
struct alignas(kVectorBytes) Unpacker {
  uint16_t bytes[kWords] = {};  // the two that hold the bits or, if wide, that follow their first
  uint16_t scale[kWords] = {};
  uint16_t power[kWords] = {};  // 2^k
  uint16_t first_byte[kIsWide ? kWords : 2] = {};
  uint32_t offsets[kBlocks] = {};

  // Gives the bit after the last.
  template <typename K>
  constexpr size_t Plan(const K& k_of, size_t bit) {
    for (size_t lane = 0; lane < kWords; ++lane) {
      if (lane % 8 == 0) offsets[lane / 8] = static_cast<uint32_t>(bit / 8);
      const unsigned k = k_of(lane), shift = bit % 8, at = bit / 8 - offsets[lane / 8];
      bytes[lane] = static_cast<uint16_t>((at + kIsWide) * 257 + 256);
      scale[lane] = static_cast<uint16_t>(1U << (kIsWide ? 8 - shift : 16 - shift - k));
      power[lane] = static_cast<uint16_t>(1U << k);
      if constexpr (kIsWide) first_byte[lane] = static_cast<uint16_t>(at * 256 + 128);
      bit += k;
    }
    return bit;
  }

  FEATSTORE_INLINE U8 Source(const uint8_t* low) const {
    return LoadBlocks(low + offsets[0], low + offsets[kBlocks - 1]);
  }

  // There is no shift of 16-bit lanes by different amounts in AVX2, so these multiply.
  FEATSTORE_INLINE U16 Codes(U8 source, const uint8_t* places) const {
    const U16 scales = LoadVector<U16>(scale), powers = LoadVector<U16>(power);
    U16 bits = U16(Lookup(source, LoadVector<U8>(bytes))) * scales;
    if constexpr (kIsWide) {
      bits =
          (bits | MulHigh(U16(Lookup(source, LoadVector<U8>(first_byte))), scales)) & (powers - 1);
    } else {
      bits = MulHigh(bits, powers);
    }
    const HalfU8 gaps = LoadVector<HalfU8>(places) + ~LoadVector<HalfU8>(places - 1);
    return WidenBytes(gaps) * powers + bits;
  }
};

// For a vector whose lanes all have one k.
template <bool kIsWide>
struct EvenUnpackers {
  Unpacker<kIsWide> by_k[16] = {};

  constexpr EvenUnpackers() {
    for (int k = 0; k <= (kIsWide ? 15 : kMaxNarrowK); ++k) {
      by_k[k].Plan([k](size_t) { return k; }, 0);
    }
  }
};

template <bool kIsWide>
constexpr EvenUnpackers<kIsWide> kEvenUnpackers;

FEATSTORE_INLINE I16 UnzigzagEach(U16 codes) { return I16(codes >> 1) ^ I16(codes << 15) >> 15; }

static_assert(kRuns % kWords == 0);
constexpr size_t kParts = kRuns / kWords;  // vectors for one column

// Row b * 8 + i of the result is block b of rows[i].
FEATSTORE_INLINE void Transpose8(U16* rows) {
  U16 pairs[8], quads[8];
  for (size_t i = 0; i < 4; ++i) {
    pairs[i] = ZipLow<2>(rows[2 * i], rows[2 * i + 1]);
    pairs[i + 4] = ZipHigh<2>(rows[2 * i], rows[2 * i + 1]);
  }
  for (size_t i = 0; i < 4; ++i) {
    quads[i / 2 * 4 + i % 2] = ZipLow<4>(pairs[2 * i], pairs[2 * i + 1]);
    quads[i / 2 * 4 + i % 2 + 2] = ZipHigh<4>(pairs[2 * i], pairs[2 * i + 1]);
  }
  for (size_t i = 0; i < 4; ++i) {
    rows[2 * i] = ZipLow<8>(quads[2 * i], quads[2 * i + 1]);
    rows[2 * i + 1] = ZipHigh<8>(quads[2 * i], quads[2 * i + 1]);
  }
}
