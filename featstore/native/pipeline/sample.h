// The keys and cells of samples (spec/samples.md). featstore/format explains what these refuse.
#pragma once

#include <optional>
#include <vector>

#include "pipeline/locator.h"

namespace featstore {

// Where one field of a sample lies.
struct Slot {
  uint64_t offset = 0;
  uint64_t frames = 1;
  bool is_cell = false;
};

// Gives the slot's bounds too, if they are wanted. Nothing for a malformed key, or one that has no
// such slot.
std::optional<Slot> FindSlot(std::string_view key, size_t number, Bounds* bounds);

// A slot, and the part of a sample's key that describes it.
struct KeySection {
  Slot slot;
  std::string_view text;
};

// All the slots of a sample, or none if its key is malformed.
std::vector<KeySection> SplitSampleKey(std::string_view key);

// The bytes of a cell that its checksum covers, if it is intact and valid. They are its only chunk.
std::optional<Bytes> ParseCell(Bytes cell, uint64_t offset, uint32_t seal, const KernelSet& kernels,
                               Layout* layout);

// No record names this codec, so it has no row in the table.
extern const Codec kCell;

}  // namespace featstore
