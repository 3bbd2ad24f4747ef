#include "rice/block.h"

#include <numeric>

namespace featstore {

std::vector<uint16_t> Block::FullMeans() const {
  std::vector<uint16_t> full(width + kSpareHeads);
  for (size_t c = 0; c < width; ++c) full[c] = static_cast<uint16_t>(means[c] << mean_shift);
  return full;
}

size_t Block::LowBytes() const {
  const size_t row_bits = std::accumulate(ks.begin(), ks.end(), size_t{0});
  if (order == Order::kByRuns) return (Rows() * row_bits + 7) / 8;
  const auto rest = static_cast<ptrdiff_t>(count % width);
  return count / width * ((row_bits + 7) / 8) +
         (std::accumulate(ks.begin(), ks.begin() + rest, size_t{0}) + 7) / 8;
}

void Block::ReadHeader(BitReader& reader, size_t heads) {
  count = heads;
  order = static_cast<Order>(reader.Take(2));
  reader.Require(order <= Order::kByRuns);
  if (order == Order::kNone) return;
  width = 1 + reader.Number(std::min(count, kMaxWidth) - 1);
  fold = order == Order::kByRows ? static_cast<Fold>(reader.Take(2)) : Fold::kZigzag;
  reader.Require(fold <= Fold::kRanked);
  if (fold == Fold::kRanked) {
    kept_bits = static_cast<int>(reader.Take(4));
    reader.Require(kept_bits >= 1 && kept_bits <= 12);
    for (uint8_t& rank : ranks) rank = reader.Take(4);
  }
  for (int i = 0; i < (order == Order::kByRows ? 1 : kNeighbours); ++i) {
    weights[i] = static_cast<int8_t>(reader.Take(8));
  }
  mean_shift = static_cast<int>(reader.Take(4));
  means = ReadList(reader, width, 0, UINT16_MAX >> mean_shift);
  ks = ReadList(reader, width, 0, 15);
}

void Block::ReadStreams(BitReader& reader) {
  if (reader.has_failed()) return;
  low.size = order == Order::kNone ? 0 : LowBytes();
  low.data = reader.TakeBytes(low.size);
  high.size = reader.Left() / 8;
  high.data = reader.TakeBytes(high.size);
  reader.Require(high.size == 0 || (order != Order::kNone && high.data[high.size - 1] != 0));
}

void Block::WriteHeader(BitWriter& writer) const {
  writer.Put(static_cast<uint64_t>(order), 2);
  if (order == Order::kNone) return;
  writer.Number(width - 1);
  if (order == Order::kByRows) writer.Put(static_cast<uint64_t>(fold), 2);
  if (fold == Fold::kRanked) {
    writer.Put(kept_bits, 4);
    for (const uint8_t rank : ranks) writer.Put(rank, 4);
  }
  for (int i = 0; i < (order == Order::kByRows ? 1 : kNeighbours); ++i) {
    writer.Put(static_cast<uint8_t>(weights[i]), 8);
  }
  writer.Put(mean_shift, 4);
  WriteList(means, writer);
  WriteList(ks, writer);
}

}  // namespace featstore
