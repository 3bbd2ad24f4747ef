// Reads lilcom's stream of variable-width integers (spec/lilcom.md).
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "cpu.h"

namespace featstore {

FEATSTORE_INLINE int32_t ToSigned(uint32_t value) {
  return static_cast<int32_t>((value >> 1) ^ (0u - (value & 1)));
}

struct Stream {
  const uint8_t* data;
  uint64_t position;  // in bits
  uint64_t end;       // in bits
  uint32_t width;     // of the next value
  uint32_t narrowed;  // 1 if the previous value was wider than the next
  uint32_t zeros;     // values left in the current zero run

  // At least 57 bits from the current position.
  FEATSTORE_INLINE uint64_t Peek() const {
    return Load<uint64_t>(data + (position >> 3)) >> (position & 7);
  }

  void Open(const uint8_t* bytes, size_t size) {
    *this = {bytes, 0, uint64_t{size} * 8, 0, 0, 0};
    const uint64_t bits = Peek();
    width = bits & 31;
    position = 5;
    if (width == 31) {
      width += (bits >> 5) & 1;
      position = 6;
    }
  }

  // Reads one value of any width. False if the stream is malformed or has ended.
  FEATSTORE_INLINE bool Next(uint32_t* value) {
    if (width == 0) {
      if (zeros == 0 && !OpenZeroRun()) return false;
      if (--zeros == 0) width = 1, narrowed = 0;
      *value = 0;
      return true;
    }
    uint64_t bits = Peek();
    *value = TakeValue(&bits);
    return width <= 32 && position <= end;
  }

  // Calls use(i, value) for each of the next `count` values.
  template <typename Use>
  FEATSTORE_INLINE bool Read(size_t count, Use use) {
    Stream s = *this;  // A local copy stays in registers.
    size_t i = 0;
    while (i < count) {
      // From a width of 4 to 10, four values can neither meet a zero run nor outgrow the load.
      if (s.width >= 4 && s.width <= 10 && i + 4 <= count) {
        uint64_t bits = s.Peek();
        use(i, s.TakeValue(&bits));
        use(i + 1, s.TakeValue(&bits));
        use(i + 2, s.TakeValue(&bits));
        use(i + 3, s.TakeValue(&bits));
        i += 4;
        if (s.position > s.end) return false;
      } else {
        uint32_t value;
        if (!s.Next(&value)) return false;
        use(i++, value);
      }
    }
    *this = s;
    return true;
  }

  // Whether only the last byte's padding is left.
  bool AtEnd() const { return (position + 7) / 8 * 8 == end; }

 private:
  // Takes the width change and the value from `bits`, without a branch. Needs width > 0.
  FEATSTORE_INLINE uint32_t TakeValue(uint64_t* bits) {
    const uint32_t changes = *bits & 1;
    const uint32_t widens = changes & (*bits >> 1);
    const uint32_t top_is_stored = widens | narrowed;
    const uint64_t top = uint64_t{top_is_stored ^ 1} << (width - 1);
    const uint64_t value = ((*bits >> (1 + changes)) | top) & ((uint64_t{1} << width) - 1);
    const uint32_t used = (width + changes) + top_is_stored;
    *bits >>= used;
    position += used;
    narrowed = changes ^ widens;
    width += widens - narrowed;
    return static_cast<uint32_t>(value);
  }

  FEATSTORE_INLINE bool OpenZeroRun() {
    const uint32_t prefix = static_cast<uint32_t>(Peek());
    if (prefix == 0) return false;
    const int log = __builtin_ctz(prefix);
    position += log + 1;
    zeros = (1u << log) | (static_cast<uint32_t>(Peek()) & ((1u << log) - 1));
    position += log;
    // A longer run overflows lilcom's own counter, so what it means there is an accident.
    return position <= end && zeros <= (1u << 31) + 1;
  }
};

}  // namespace featstore
