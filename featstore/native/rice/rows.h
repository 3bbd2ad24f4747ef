// Decodes a block whose codes come row after row. A vector's lanes are neighbouring columns.

constexpr size_t kBandHeads = 4096;  // that are handed over at once, while they are in the cache

template <bool kIsWide>
class RowDecoder {
 public:
  explicit RowDecoder(const Block& block)
      : block_(block),
        vectors_((block.width + kWords - 1) / kWords),
        is_even_(std::equal(block.ks.begin() + 1, block.ks.end(), block.ks.begin())),
        means_(block.FullMeans()),
        above_(vectors_ * kWords),
        plan_(is_even_ ? 0 : vectors_ * sizeof(Unpacker<kIsWide>)) {
    size_t bit = is_even_ ? block.width * block.ks[0] : 0;
    for (size_t v = 0; v < vectors_ && !is_even_; ++v) {
      const int32_t* ks = block.ks.data() + v * kWords;
      const size_t left = block.width - v * kWords;
      bit = plan_.As<Unpacker<kIsWide>>()[v].Plan(
          [=](size_t lane) { return lane < left ? ks[lane] : 0; }, bit);
    }
    row_bytes_ = (bit + 7) / 8;
  }

  template <Fold kFold>
  bool Run(const HeadSink& sink) {
    const size_t width = block_.width, end_row = (sink.end + width - 1) / width;
    const size_t first_row = block_.weights[kAbove] == 0 ? sink.begin / width : 0;
    const size_t end = std::min(end_row * width, block_.count);
    const HighParts high(block_, first_row * width, end);
    if (!high.is_whole()) return false;
    const size_t band_rows = std::max<size_t>(kBandHeads / width, 1);
    const Scratch band(2 * (band_rows * width + kSpareHeads));
    for (size_t row = first_row; row < end_row;) {
      const size_t origin = row * width;
      for (size_t i = 0; i < band_rows && row < end_row; ++i, ++row) {
        const size_t at = row * width;
        const uint8_t* out = sink.out + (std::max(at, sink.begin) - sink.begin) * sink.value_size;
        DecodeRow<kFold>(block_.low.data + row * row_bytes_,
                         high.places() + (at - first_row * width), std::min(width, end - at),
                         band.As<uint16_t>() + i * width, out, sink.value_size);
      }
      const size_t from = std::max(origin, sink.begin), to = std::min(row * width, sink.end);
      if (from < to) sink.take(band.As<uint16_t>() + (from - origin), from, to - from);
    }
    return true;
  }

 private:
  template <Fold kFold>
  FEATSTORE_INLINE void DecodeRow(const uint8_t* low, const uint8_t* places, size_t count,
                                  uint16_t* heads, const uint8_t* out, size_t value_size) {
    const int k = block_.ks[0];
    const Unpacker<kIsWide>* unpacker =
        is_even_ ? &kEvenUnpackers<kIsWide>.by_k[k] : plan_.As<Unpacker<kIsWide>>();
    const size_t low_step = is_even_ ? k * kWords / 8 : 0, plan_step = is_even_ ? 0 : 1;
    const I16 weight = I16{} + block_.Weight(kAbove);
    const bool is_predicted = block_.weights[kAbove] != 0;
    const U8 ranks = InEachBlock(block_.ranks.data());
    const U16 unit = (U16{} + 1) << block_.kept_bits;
    const U16 inverse = (U16{} + 1) << (16 - block_.kept_bits) % 16;
    const uint16_t* means = means_.data();
    uint16_t* above = above_.data();
    for (size_t c = 0; c < count; c += kWords, low += low_step, unpacker += plan_step) {
      U16 x = unpacker->Codes(unpacker->Source(low), places + c);
      if constexpr (kFold == Fold::kZigzag) x = U16(UnzigzagEach(x));
      if constexpr (kFold == Fold::kRanked) {
        const U16 rank = MulHigh(x, inverse);
        const U16 code = I16(rank) > 15 ? rank : U16(Lookup(ranks, U8(rank | 0x8000)));
        x += (U16(UnzigzagEach(code)) - rank) * unit;
      }
      if (is_predicted) {
        x += U16(MulRound(LoadVector<I16>(above + c), weight));
        StoreVector(above + c, x);
      }
      StoreVector(heads + c, x + LoadVector<U16>(means + c));
      __builtin_prefetch(out + c * value_size, 1);
    }
  }

  const Block& block_;
  const size_t vectors_;
  const bool is_even_;
  const std::vector<uint16_t> means_;
  std::vector<uint16_t> above_;
  const Scratch plan_;
  size_t row_bytes_;
};

template <bool kIsWide>
bool DecodeRows(const Block& block, const HeadSink& sink) {
  RowDecoder<kIsWide> decoder(block);
  if (block.fold == Fold::kZigzag) return decoder.template Run<Fold::kZigzag>(sink);
  if (block.fold == Fold::kPlain) return decoder.template Run<Fold::kPlain>(sink);
  return decoder.template Run<Fold::kRanked>(sink);
}
