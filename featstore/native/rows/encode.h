// Encodes packed rows (spec/rows.md).
#pragma once

#include "rows/shared.h"

namespace featstore::rows {

struct EncodedColumn {
  std::vector<uint8_t> parameters;
  int64_t first_off_grid = -1;  // the first row that is exact because the grid cannot hold it
};

// One thread at a time may use it.
class Encoder {
 public:
  explicit Encoder(const Settings& settings) : settings_(settings) {}

  const RowType& type() const { return settings_.type; }

  // The rows go end to end into `out`, which has room for all of them as plain values.
  EncodedColumn Encode(const uint8_t* values, size_t count, DType source, uint8_t* out,
                       int64_t* sizes, const KernelSet& kernels);

 private:
  const Settings settings_;
  PlanChooser chooser_;
};

}  // namespace featstore::rows
