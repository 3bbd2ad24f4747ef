// What a lane does for codes that the vector steps cannot read.
#pragma once

#include "lilcom/stream.h"

namespace featstore {

// Outside every instruction set's code, whose lambdas Stream::Read could not inline.
FEATSTORE_INLINE bool ReadEvery(Stream& codes, size_t count, int32_t* out, size_t stride) {
  return codes.Read(
      count, [=](size_t i, uint32_t code) FEATSTORE_LAMBDA { out[i * stride] = ToSigned(code); });
}

}  // namespace featstore
