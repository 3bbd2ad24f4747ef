// The part of check_kernel.cpp for packed rows. Its cases, from row_cases.py, come second.
#include <cstdio>
#include <vector>

#include "rows/decode.h"
#include "rows/encode.h"

namespace featstore {
namespace {

using Blob = std::vector<uint8_t>;

Blob ReadBlob() {
  uint32_t size = 0;
  if (std::fread(&size, sizeof size, 1, stdin) != 1 || size == 0) return {};
  Blob blob(size);
  return std::fread(blob.data(), 1, size, stdin) == size ? blob : Blob{};
}

struct RowsCase {
  struct Fields {
    double error;
    int32_t rounding, dtype, tick_power;
    uint32_t values, frames, rows;
  } fields;
  Blob source = ReadBlob();  // empty if the rows are only to be decoded
  Blob parameters = ReadBlob(), data = ReadBlob(), sizes = ReadBlob();
  Blob verdicts = ReadBlob(), values = ReadBlob();

  rows::RowType Type() const {
    return {static_cast<DType>(fields.dtype), fields.values, fields.frames, fields.tick_power};
  }
};

bool EncodesRight(const RowsCase& one, const KernelSet& kernels) {
  if (one.source.empty()) return true;
  const rows::RowType type = one.Type();
  rows::Encoder encoder({type, static_cast<rows::Rounding>(one.fields.rounding), one.fields.error});
  Blob out(one.source.size());
  std::vector<int64_t> sizes(one.fields.rows);
  const rows::EncodedColumn column = encoder.Encode(one.source.data(), sizes.size(), type.dtype,
                                                    out.data(), sizes.data(), kernels);
  return column.parameters == one.parameters &&
         std::memcmp(sizes.data(), one.sizes.data(), one.sizes.size()) == 0 &&
         std::equal(one.data.begin(), one.data.end(), out.begin());
}

// The bytes after the output must stay as they were.
bool DecodesRight(const RowsCase& one, const KernelSet& kernels) {
  constexpr size_t kGuard = 128;
  const rows::RowType type = one.Type();
  const rows::Decoder decoder(type, {one.parameters.data(), one.parameters.size()}, kernels);
  const rows::DecodeMemory memory(type.count);
  Blob data = one.data;
  data.resize(data.size() + rows::kRowSlack, 255);
  for (size_t row = 0, at = 0; row < one.fields.rows; ++row) {
    const auto size = Load<uint64_t>(&one.sizes[8 * row]);
    Blob got(type.Size() + kGuard, 0xA5), wanted = got;
    std::memcpy(wanted.data(), &one.values[row * type.Size()], type.Size());
    const bool is_decoded = decoder.Decode({&data[at], size}, type.dtype, got.data(), memory);
    if (is_decoded != (one.verdicts[row] != 0) || (is_decoded && got != wanted)) return false;
    at += size;
  }
  return true;
}

}  // namespace

bool CheckRows() {
  std::vector<RowsCase> cases;
  for (Blob fields = ReadBlob(); !fields.empty(); fields = ReadBlob()) {
    cases.push_back({Load<RowsCase::Fields>(fields.data())});
  }
  size_t all_wrong = 0;
  for (const KernelSet* kernels : AvailableKernels()) {
    size_t wrong = 0;
    for (const RowsCase& one : cases) {
      wrong += EncodesRight(one, *kernels) && DecodesRight(one, *kernels) ? 0 : 1;
    }
    std::printf("%s: %zu columns of rows, %zu wrong\n", kernels->name, cases.size(), wrong);
    all_wrong += wrong;
  }
  return !cases.empty() && all_wrong == 0;
}

}  // namespace featstore
