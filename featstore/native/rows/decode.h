// Decodes packed rows (spec/rows.md).
#pragma once

#include "rows/plan.h"
#include "scratch.h"

namespace featstore::rows {

// Readable bytes that must follow every row.
constexpr size_t kRowSlack = 64;

// Working memory for rows of up to `count` words.
struct DecodeMemory {
  explicit DecodeMemory(size_t count);

  Scratch places, heads, steps, gaps;
  Scratch first, second;  // for values, between casts
};

// Threads may share one. If the parameters are malformed, so is each row that uses them.
class Decoder {
 public:
  Decoder(const RowType& type, Bytes parameters, const KernelSet& kernels);
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  const RowType& type() const { return type_; }
  size_t MemoryBytes() const;

  // `to` is the dtype of `type()`, or one that CanCast allows. False for a malformed row.
  bool Decode(Bytes row, DType to, uint8_t* out, const DecodeMemory& memory) const;

 private:
  class Row;

  const RowType type_;
  const KernelSet& kernels_;
  Columns columns_;
  Plan plan_;
  bool has_plan_;
};

}  // namespace featstore::rows
