// Storage keys and locators (spec/format.md). featstore/format explains what these refuse.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "codecs.h"

namespace featstore {

// The offset of each part that a key names, then the end of the last. In a record without a table
// of chunks, the parts are the chunks.
using Bounds = std::vector<uint64_t>;

// Reads decimal numbers that have commas between them.
class KeyNumbers {
 public:
  explicit KeyNumbers(std::string_view text) : text_(text) {}

  bool HasMore() const { return at_ <= text_.size(); }

  // Nothing for a malformed one, or past the end.
  std::optional<uint64_t> Next() {
    constexpr size_t kMaxDigits = 15;
    const size_t start = at_;
    uint64_t value = 0;
    for (; at_ < text_.size() && text_[at_] != ','; ++at_) {
      if (text_[at_] < '0' || text_[at_] > '9' || at_ - start == kMaxDigits) return std::nullopt;
      value = value * 10 + (text_[at_] - '0');
    }
    return at_++ == start ? std::nullopt : std::optional(value);
  }

 private:
  std::string_view text_;
  size_t at_ = 0;
};

// Takes the check off the end of a key, if it has one.
std::optional<uint32_t> TakeCheck(std::string_view* key);

// Empty for a malformed key, or one that still has its check.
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
  uint32_t check = 0;              // what a key's check must be
  const uint8_t* parts = nullptr;  // the size and checksum of each that the key names
  uint32_t digest = 0;             // of the table of chunks, if there is one

  bool HasTable() const { return CodecOf(layout).parameters > 0 && layout.ChunkCount() > 1; }
};

// How far before the first chunk the locator can start.
size_t LocatorReach(size_t chunks);

// The locator at the end of `before`, if it is intact, valid, and has the key's `bounds`.
bool ParseLocator(Bytes before, const Bounds& bounds, const KernelSet& kernels, Locator* locator);

}  // namespace featstore
