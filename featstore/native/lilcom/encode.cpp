// Each step is a plain loop over the whole chunk, written so that the compiler vectorises it.
#include "lilcom/encode.h"

#include <algorithm>

namespace featstore {
namespace {

constexpr size_t kReach = 32;  // A width raises its neighbours up to this far away.

FEATSTORE_INLINE uint32_t BitsOf(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

FEATSTORE_INLINE uint32_t ToUnsigned(int32_t value) {
  return (static_cast<uint32_t>(value) << 1) ^ static_cast<uint32_t>(value >> 31);
}

// From the exponent of a float. Clearing the bit below the top one keeps it from rounding up.
FEATSTORE_INLINE uint8_t BitLength(uint32_t value) {
  const float rounded = static_cast<float>(static_cast<int32_t>(value & ~(value >> 1)));
  const uint8_t exponent = static_cast<uint8_t>(BitsOf(rounded) >> 23);
  return std::max<uint8_t>(exponent, 126) - 126;
}

// ticks = rint(values / step). Adding 2^23 rounds half to even and leaves the integer in the bits.
FEATSTORE_INLINE bool Round(const float* __restrict values, size_t count, int tick_power,
                            int32_t* __restrict ticks) {
  const float scale = std::ldexp(1.0f, -tick_power);
  uint32_t all = 0;
  for (size_t i = 0; i < count; ++i) {
    const uint32_t size = BitsOf(std::fabs(values[i] * scale) + 0x1p23f) - BitsOf(0x1p23f);
    const uint32_t sign = 0u - (BitsOf(values[i]) >> 31);
    ticks[i] = static_cast<int32_t>((size ^ sign) - sign);
    all |= size;
  }
  return all < (1u << 23);
}

// An axis as a predictor: within each block, a value follows the one `stride` before it.
struct Predictor {
  int axis;
  size_t block, stride;
};

// Short rows vectorise badly, so one loop runs across them all, and a second redoes their starts.
template <typename Use>
FEATSTORE_INLINE void ForEachResidual(const int32_t* __restrict ticks, size_t count, Predictor p,
                                      Use use) {
  for (size_t i = p.stride; i < count; ++i) use(i, ToUnsigned(ticks[i] - ticks[i - p.stride]));
  if (p.stride == 1) {
    for (size_t i = 0; i < count; i += p.block) use(i, ToUnsigned(ticks[i]));
    return;
  }
  for (size_t start = 0; start < count; start += p.block) {
    for (size_t i = start; i < start + p.stride; ++i) use(i, ToUnsigned(ticks[i]));
  }
}

FEATSTORE_INLINE void Spread(const uint8_t* __restrict from, size_t count, uint8_t distance,
                             uint8_t* __restrict to) {
  const uint8_t *before = from - distance, *after = from + distance;
  for (size_t i = 0; i < count; ++i) {
    const uint8_t neighbour = std::max(std::max(before[i], after[i]), distance) - distance;
    to[i] = std::max(from[i], neighbour);
  }
}

// The sum of the codes' widths, with each code raising only its three nearest neighbours a side.
FEATSTORE_INLINE uint64_t Cost(const int32_t* ticks, size_t count, Predictor predictor,
                               uint8_t* __restrict widths, uint8_t* __restrict spare) {
  ForEachResidual(ticks, count, predictor,
                  [&](size_t i, uint32_t code) FEATSTORE_LAMBDA { widths[i] = BitLength(code); });
  Spread(widths, count, 1, spare);
  Spread(spare, count, 2, widths);
  uint64_t cost = 0;
  for (size_t start = 0; start < count; start += 1024) {
    uint16_t part = 0;  // Narrow sums vectorise best, and 1024 widths cannot overflow one.
    for (size_t i = start; i < std::min(count, start + 1024); ++i) part += widths[i];
    cost += part;
  }
  return cost;
}

// The least cost wins. Ties go to no predictor, then to the earlier axis.
FEATSTORE_INLINE Predictor ChoosePredictor(const int32_t* ticks, size_t count,
                                           const uint32_t* shape, int rank, uint8_t* widths,
                                           uint8_t* spare) {
  Predictor best = {-1, count, count};
  uint64_t best_cost = Cost(ticks, count, best, widths, spare);
  size_t block = count;
  for (int axis = 0; axis < rank; block /= shape[axis++]) {
    if (shape[axis] == 1) continue;
    const Predictor candidate = {axis, block, block / shape[axis]};
    const uint64_t cost = Cost(ticks, count, candidate, widths, spare);
    if (cost < best_cost) best = candidate, best_cost = cost;
  }
  return best;
}

// The smallest widths that hold each code and move by at most 1, by doubling the distance.
// Both arrays have kReach zeros on each side. The result is in `widths`.
FEATSTORE_INLINE void FindWidths(const uint32_t* __restrict codes, size_t count,
                                 uint8_t* __restrict widths, uint8_t* __restrict spare) {
  for (size_t i = 0; i < count; ++i) spare[i] = BitLength(codes[i]);
  Spread(spare, count, 1, widths);
  Spread(widths, count, 2, spare);
  Spread(spare, count, 4, widths);
  Spread(widths, count, 8, spare);
  Spread(spare, count, 16, widths);
  widths[-1] = widths[0];
  widths[count] = widths[count - 1];
}

// Replaces each code with the bits that stand for it: its width change, then its value.
// What depends on widths alone has its own loop, which takes four times as many to a vector.
FEATSTORE_INLINE void MakeFields(uint32_t* __restrict codes, size_t count,
                                 const uint8_t* __restrict widths, uint8_t* __restrict sizes,
                                 uint8_t* __restrict prefixes) {
  const uint8_t *before = widths - 1, *after = widths + 1;
  for (size_t i = 0; i < count; ++i) {
    const uint8_t width = widths[i], next = after[i], previous = before[i];
    const uint8_t changes = next != width, top_is_stored = std::max(next, previous) > width;
    prefixes[i] = next > width ? 3 : changes;
    sizes[i] = width + top_is_stored + changes;
  }
  for (size_t i = 0; i < count; ++i) {
    const uint32_t prefix = prefixes[i];
    codes[i] = (codes[i] << (1 + (prefix & 1)) | prefix) & ~(~0u << sizes[i]);
  }
}

// A run's length takes the fields of its first two values, and the others stay empty.
FEATSTORE_INLINE void MarkZeroRuns(uint32_t* fields, size_t count, const uint8_t* widths,
                                   uint8_t* sizes) {
  size_t at = 0;
  while (const void* found = std::memchr(widths + at, 0, count - at)) {
    const size_t start = static_cast<const uint8_t*>(found) - widths;
    for (at = start; at < count && widths[at] == 0; ++at) fields[at] = sizes[at] = 0;
    const uint32_t run = static_cast<uint32_t>(at - start);
    const int log = 31 - __builtin_clz(run);
    fields[start] = 1u << log, sizes[start] = static_cast<uint8_t>(log + 1);
    if (log) fields[start + 1] = run - (1u << log), sizes[start + 1] = static_cast<uint8_t>(log);
  }
}

struct BitWriter {
  uint8_t* out;
  uint64_t pending = 0;
  uint32_t filled = 0;

  // At most 56 bits.
  FEATSTORE_INLINE void Put(uint64_t bits, uint32_t size) {
    pending |= bits << filled;
    filled += size;
    std::memcpy(out, &pending, sizeof pending);
    out += filled >> 3;
    pending >>= filled & 56;
    filled &= 7;
  }
};

FEATSTORE_INLINE size_t Pack(const uint32_t* fields, const uint8_t* sizes, size_t count,
                             uint8_t first_width, uint8_t* out) {
  BitWriter writer{out};
  writer.Put(0x4C, 16);
  writer.Put(first_width, 5);  // The rank and the limits keep this below 31.
  size_t i = 0;
  while (i + 4 <= count) {
    const uint32_t a = sizes[i], b = a + sizes[i + 1], c = b + sizes[i + 2], d = c + sizes[i + 3];
    if (d <= 56) {
      writer.Put(fields[i] | uint64_t{fields[i + 1]} << a | uint64_t{fields[i + 2]} << b |
                     uint64_t{fields[i + 3]} << c,
                 d);
      i += 4;
    } else {
      writer.Put(fields[i], a), ++i;
    }
  }
  for (; i < count; ++i) writer.Put(fields[i], sizes[i]);
  return writer.out - out + (writer.filled > 0);
}

FEATSTORE_INLINE Encoded EncodeSteps(const float* values, const uint32_t* shape, int rank,
                                     int tick_power) {
  size_t count = 1;
  for (int axis = 0; axis < rank; ++axis) count *= shape[axis];
  const size_t header = 2 + 2 * rank, total = header + count;

  // No field exceeds 32 bits, so the output can reuse the ticks' memory.
  const size_t words = total + 4, row = total + 2 * kReach;
  Encoded result{Buffer(8 * words + 3 * row)};
  uint8_t* memory = result.memory.data();
  int32_t* ticks = reinterpret_cast<int32_t*>(memory);
  uint32_t* __restrict codes = reinterpret_cast<uint32_t*>(memory) + words;
  uint8_t* widths = memory + 8 * words + kReach;
  uint8_t* sizes = widths + row;
  for (uint8_t* bytes : {widths, sizes}) {
    std::memset(bytes - kReach, 0, kReach);
    std::memset(bytes + count, 0, header + kReach);
  }

  if (!Round(values, count, tick_power, ticks)) return result;
  const Predictor predictor = ChoosePredictor(ticks, count, shape, rank, widths, sizes);
  codes[0] = ToUnsigned(rank);
  codes[1] = ToUnsigned(tick_power);
  for (int axis = 0; axis < rank; ++axis) {
    codes[2 + 2 * axis] = ToUnsigned(static_cast<int32_t>(shape[axis]));
    codes[3 + 2 * axis] = ToUnsigned(axis == predictor.axis ? 256 : 0);
  }
  ForEachResidual(ticks, count, predictor,
                  [&](size_t i, uint32_t code) FEATSTORE_LAMBDA { codes[header + i] = code; });
  FindWidths(codes, total, widths, sizes);
  MakeFields(codes, total, widths, sizes, sizes + row);
  MarkZeroRuns(codes, total, widths, sizes);
  result.data = memory;
  result.size = Pack(codes, sizes, total, widths[0], memory);
  return result;
}

#if FEATSTORE_HAS_AVX2
FEATSTORE_AVX2 Encoded EncodeAvx2(const float* values, const uint32_t* shape, int rank,
                                  int tick_power) {
  return EncodeSteps(values, shape, rank, tick_power);
}
#endif

}  // namespace

Encoded Encode(const float* values, const uint32_t* shape, int rank, int tick_power,
               [[maybe_unused]] Isa isa) {
#if FEATSTORE_HAS_AVX2
  if (isa == Isa::kAvx2) return EncodeAvx2(values, shape, rank, tick_power);
#endif
  return EncodeSteps(values, shape, rank, tick_power);
}

}  // namespace featstore
