// Storage keys and locators (spec/format.md). featstore/format explains what these refuse.
#pragma once

#include <string_view>
#include <vector>

#include "codecs.h"

namespace featstore {

// The offset of each part that a key names, then the end of the last. In a record without a table
// of chunks, the parts are the chunks.
using Bounds = std::vector<uint64_t>;

// Empty for a malformed key.
Bounds ParseKey(std::string_view key);

// What a store's index expects of a record.
struct Fingerprint {
  uint64_t id_hash = 0;
  uint32_t checksum = 0;

  bool operator==(const Fingerprint& other) const {
    return id_hash == other.id_hash && checksum == other.checksum;
  }
};

struct Locator {
  Layout layout;
  Fingerprint fingerprint;
  const uint8_t* parts = nullptr;  // the size and checksum of each that the key names
  uint32_t digest = 0;             // of the table of chunks, if there is one

  bool HasTable() const {
    return FindCodec(layout.codec)->parameters > 0 && layout.ChunkCount() > 1;
  }
};

// How far before the first chunk the locator can start.
size_t LocatorReach(size_t chunks);

// The locator at the end of `before`, if it is intact, valid, and has the key's `bounds`.
bool ParseLocator(Bytes before, const Bounds& bounds, const KernelSet& kernels, Locator* locator);

}  // namespace featstore
