#include "rice/lists.h"

namespace featstore {
namespace {

// What a code says of its value.
enum Kind : uint8_t { kAboveBase, kAroundBase, kFromPrevious, kKinds };

struct Coding {
  int64_t base = 0;
  uint32_t mode = 0;  // 0 if every value is the base, and otherwise 1 + kind + kKinds * k
  uint64_t bits = 0;
};

FEATSTORE_INLINE uint64_t CodeOf(const List& values, size_t i, int kind, int64_t base) {
  if (kind == kAboveBase) return values[i] - base;
  return Zigzag(values[i] - (kind == kAroundBase || i == 0 ? base : values[i - 1]));
}

Coding Choose(const List& values) {
  const auto [least, most] = std::minmax_element(values.begin(), values.end());
  if (*least == *most) return {*least, 0, NumberBits(Zigzag(*least)) + 1};
  uint64_t above = 0;
  for (const int32_t value : values) above += value - int64_t{*least};
  const int64_t mean = *least + static_cast<int64_t>((above + values.size() / 2) / values.size());
  const int64_t bases[kKinds] = {*least, mean, values[0]};
  uint64_t sums[kKinds] = {above, 0, 0};
  for (size_t i = 0; i < values.size(); ++i) {
    sums[kAroundBase] += CodeOf(values, i, kAroundBase, mean);
    sums[kFromPrevious] += CodeOf(values, i, kFromPrevious, values[0]);
  }
  Coding best = {0, 0, UINT64_MAX};
  for (uint32_t kind = 0; kind < kKinds; ++kind) {
    const int k = RiceParameter(sums[kind], values.size());
    const uint32_t mode = 1 + kind + kKinds * k;
    const uint64_t bits =
        NumberBits(Zigzag(bases[kind])) + NumberBits(mode) + RiceBits(sums[kind], values.size(), k);
    if (bits < best.bits) best = {bases[kind], mode, bits};
  }
  return best;
}

// The low bits of all the codes come first, and then their high parts.
template <int kKind>
void ReadCodes(BitReader& reader, int k, int64_t base, int32_t least, int32_t most, List& values) {
  uint64_t low = reader.position();
  reader.Skip(values.size() * k);
  const uint64_t start = reader.position(), end = start + reader.Left();
  uint64_t window = start, next = start, bits = LowBits(reader.PeekAt(start), 56), wrong = 0;
  if (reader.has_failed()) return;
  for (int32_t& value : values) {
    for (; bits == 0; bits = LowBits(reader.PeekAt(window), 56)) {
      window += 56;
      if (window >= end) return reader.Require(false);
    }
    const uint64_t one = window + __builtin_ctzll(bits);
    const uint64_t code = (one - next) << k | LowBits(reader.PeekAt(low), k);
    const int64_t found =
        base + (kKind == kAboveBase ? static_cast<int64_t>(code) : Unzigzag(code));
    wrong |= code >> 32 | static_cast<uint64_t>(found < least || found > most);
    value = static_cast<int32_t>(found);
    if (kKind == kFromPrevious) base = value;
    bits &= bits - 1, next = one + 1, low += k;
  }
  reader.Require(wrong == 0);
  reader.Skip(next - start);
}

}  // namespace

List ReadList(BitReader& reader, size_t count, int32_t least, int32_t most) {
  if (count == 0) return {};
  const int64_t base = reader.Signed();
  const uint32_t mode = reader.Number(uint64_t{kKinds} * 31);
  reader.Require(mode == 0 ? least <= base && base <= most : count <= reader.Left());
  if (reader.has_failed()) return {};
  List values(count, static_cast<int32_t>(base));
  if (mode > 0) {
    constexpr decltype(&ReadCodes<0>) kReaders[] = {ReadCodes<0>, ReadCodes<1>, ReadCodes<2>};
    kReaders[(mode - 1) % kKinds](reader, static_cast<int>((mode - 1) / kKinds), base, least, most,
                                  values);
  }
  if (reader.has_failed()) values.clear();
  return values;
}

uint64_t ListBits(const List& values) { return values.empty() ? 0 : Choose(values).bits; }

void WriteList(const List& values, BitWriter& writer) {
  if (values.empty()) return;
  const Coding coding = Choose(values);
  writer.Signed(coding.base);
  writer.Number(coding.mode);
  if (coding.mode == 0) return;
  const int kind = static_cast<int>((coding.mode - 1) % kKinds),
            k = static_cast<int>((coding.mode - 1) / kKinds);
  for (size_t i = 0; i < values.size(); ++i) {
    writer.Put(LowBits(CodeOf(values, i, kind, coding.base), k), k);
  }
  for (size_t i = 0; i < values.size(); ++i) {
    writer.Unary(CodeOf(values, i, kind, coding.base) >> k);
  }
}

}  // namespace featstore
