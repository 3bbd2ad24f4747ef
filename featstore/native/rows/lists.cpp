#include "rows/lists.h"

namespace featstore::rows {
namespace {

// Those worth trying. Floats mostly gain from ranks, and counts from having no sign.
std::array<Fold, 2> FoldsFor(WordType type) {
  return {Fold::kZigzag, type.IsFloat() ? Fold::kRanked : Fold::kPlain};
}

Plan WithFold(Plan plan, Fold fold, WordType type) {
  plan.fold = fold, plan.kept_bits = fold == Fold::kRanked ? type.fraction_bits : 0;
  return plan;
}

}  // namespace

ListCoder::ListCoder(size_t most, const KernelSet& kernels)
    : kernels_(kernels),
      heads_(2 * (most + kSpareHeads)),
      codes_(2 * (most + kSpareHeads)),
      tails_(6 * most + 8) {}

// Chooses the tails and the base, and finds the heads.
Plan ListCoder::Split(const Words& words) {
  Plan plan;
  const WordSummary& summary = words.summary;
  if (words.type.IsFloat()) {
    plan.tail_bytes = words.type.MostTailBytes();
  } else {
    const uint64_t range = summary.most - summary.least;
    plan.tail_bytes = std::max(BitLength(range) - 9, 0) / 8;
    const int bits = 16 + 8 * plan.tail_bytes;
    const auto holds = [&](uint64_t base) {
      return summary.least - base <= summary.most - base && BitLength(summary.most - base) <= bits;
    };
    if (words.type.is_signed && holds(plan.CentredBase())) {
      plan.base = plan.CentredBase();
    } else if (!holds(0)) {
      // The room that is left lies on both sides, for other rows that share the plan.
      plan.base = summary.least - ((~uint64_t{0} >> (64 - bits)) - range) / 2;
    }
  }
  kernels_.split_words(plan, words.data, words.count, words.type, heads_.As<uint16_t>(), nullptr);
  return plan;
}

Plan ListCoder::Fit(const Words& words, bool is_for_all) {
  const Plan split = Split(words);
  const size_t count = words.count;
  const HeadSummary heads = kernels_.summarise_heads(heads_.As<uint16_t>(), count);

  // Codes of one length need no high stream.
  Plan best = WithFold(split, Fold::kPlain, words.type);
  const int length = BitLength(heads.most - heads.least);
  best.mean = heads.least, best.k = std::min(length, 15);
  uint64_t least_bits = count * (length < 16 ? length : 17);
  for (const Fold fold : FoldsFor(words.type)) {
    Plan plan = WithFold(split, fold, words.type);
    plan.mean = fold == Fold::kPlain ? heads.least : (heads.sum + count / 2) / count;
    kernels_.fold_heads(plan, heads_.As<uint16_t>(), count, codes_.As<uint16_t>());
    const HeadSummary codes = kernels_.summarise_heads(codes_.As<uint16_t>(), count);
    const int least_k = is_for_all ? std::max(BitLength(codes.most) - 8, 0) : 0;
    plan.k = std::clamp(RiceParameter(codes.sum, count), least_k, 15);
    const uint64_t bits = RiceBits(codes.sum, count, plan.k);
    if (bits < least_bits) best = plan, least_bits = bits;
  }
  return best;
}

Plan ListCoder::FitColumns(const Words& words, size_t width, Columns* columns) {
  const Plan split = Split(words);
  const size_t depth = words.count / width;
  const uint16_t least = kernels_.summarise_heads(heads_.As<uint16_t>(), words.count).least;
  std::vector<uint64_t> means = kernels_.sum_columns(heads_.As<uint16_t>(), depth, width);
  for (uint64_t& mean : means) mean = (mean + depth / 2) / depth;
  const auto [lowest, highest] = std::minmax_element(means.begin(), means.end());

  Plan best;
  uint64_t least_bits = UINT64_MAX;
  for (const Fold fold : FoldsFor(words.type)) {
    Columns tried;
    tried.Resize(width);
    Plan plan = WithFold(split, fold, words.type);
    plan.columns = &tried, plan.mean = fold == Fold::kPlain ? least : *lowest;
    const uint64_t range = fold == Fold::kPlain ? 0 : *highest - *lowest;
    const int shift = tried.shift = std::max(BitLength(range) - 8, 0);
    for (size_t c = 0; c < width; ++c) {
      const uint64_t above = std::min(means[c] - *lowest + (1U << shift) / 2, range);
      tried.means[c] = plan.mean + (above >> shift << shift);
    }
    kernels_.fold_heads(plan, heads_.As<uint16_t>(), words.count, codes_.As<uint16_t>());
    const std::vector<uint64_t> sums = kernels_.sum_columns(codes_.As<uint16_t>(), depth, width);
    uint64_t bits = 0;
    for (size_t c = 0; c < width; ++c) {
      tried.ks[c] = std::min(RiceParameter(sums[c], depth), 15);
      bits += RiceBits(sums[c], depth, tried.ks[c]);
    }
    if (bits >= least_bits) continue;
    *columns = std::move(tried);
    best = plan, best.columns = columns, least_bits = bits;
  }
  columns->CountLowBytes();
  return best;
}

size_t ListCoder::Measure(const Plan& plan, const Words& words) {
  plan_ = plan, count_ = words.count;
  if (!kernels_.split_words(plan, words.data, count_, words.type, heads_.As<uint16_t>(),
                            tails_.As<uint8_t>())) {
    return kNoFit;
  }
  kernels_.fold_heads(plan, heads_.As<uint16_t>(), count_, codes_.As<uint16_t>());
  const HighSummary high = kernels_.summarise_high_parts(plan, codes_.As<uint16_t>(), count_);
  if (!high.is_in_range) return kNoFit;
  high_sum_ = high.sum;
  high_bytes_ = high.sum == 0 ? 0 : (count_ + high.sum + 7) / 8;
  return count_ * plan.tail_bytes + plan.LowBytes(count_) + high_bytes_;
}

uint8_t* ListCoder::Write(uint8_t* out) const {
  out = std::copy_n(tails_.As<uint8_t>(), count_ * plan_.tail_bytes, out);
  // The low stream's writer strays into what follows it.
  const Scratch high((count_ + high_sum_) / 8 + 16);
  kernels_.write_streams(plan_, codes_.As<uint16_t>(), count_, out, high.As<uint8_t>());
  return std::copy_n(high.As<uint8_t>(), high_bytes_, out + plan_.LowBytes(count_));
}

}  // namespace featstore::rows
