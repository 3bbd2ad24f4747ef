#include "rows/shared.h"

namespace featstore::rows {
namespace {

constexpr size_t kMostSampledWords = size_t{1} << 21, kLeastSampledWords = 4096;

// How much larger an earlier plan may leave a call's rows than a new one would.
constexpr double kTolerance = 1.015;

// Some rows of the commonest form, end to end. Sparse rows have no use for a shared plan.
class Sample {
 public:
  Sample(const Rows& rows, size_t wanted, const RowType& type, const Former& former,
         const KernelSet& kernels)
      : width_(type.count) {
    wanted = std::min({wanted, rows.count, kMostSampledWords / width_});
    std::array<std::vector<uint8_t>, kForms> by_form;
    std::array<size_t, kForms> counts{};
    for (size_t i = 0; i < wanted; ++i) {
      // An even stride could meet only one kind of row in a table that alternates.
      const size_t from = i * rows.count / wanted, span = (i + 1) * rows.count / wanted - from;
      const size_t at = from + (i * 0x9E3779B1 >> 16) % span;
      const FormedRow row = former.FormOf(rows.data + at * rows.stride);
      if (IsMostlyZeros(row.words)) continue;
      const auto form = static_cast<size_t>(row.form);
      const size_t size = width_ * row.words.type.size;
      by_form[form].reserve(wanted * size);
      by_form[form].insert(by_form[form].end(), row.words.data, row.words.data + size);
      ++counts[form];
    }
    const size_t commonest = std::max_element(counts.begin(), counts.end()) - counts.begin();
    form_ = static_cast<Form>(commonest), count_ = counts[commonest];
    bytes_ = std::move(by_form[commonest]);
    weight_ = static_cast<double>(rows.count) / static_cast<double>(wanted);
    if (count_ == 0) return;
    all_ = {bytes_.data(), count_ * width_, type.WordsOf(form_), {}};
    all_.summary = kernels.summarise_words(all_.data, all_.count, all_.type);
  }

  size_t count() const { return count_; }
  Form form() const { return form_; }
  double weight() const { return weight_; }  // the rows that each stands for

  // Without its summary.
  Words Row(size_t row) const {
    return {all_.data + row * width_ * all_.type.size, width_, all_.type, {}};
  }

  // A width of 0 gives a plan without columns.
  std::unique_ptr<SharedPlan> Fit(size_t width, const KernelSet& kernels) const {
    auto shared = std::make_unique<SharedPlan>();
    ListCoder coder(all_.count, kernels);
    shared->form = form_;
    shared->plan =
        width == 0 ? coder.Fit(all_, false) : coder.FitColumns(all_, width, &shared->columns);
    return shared;
  }

 private:
  size_t width_, count_ = 0;
  Form form_ = Form::kWords;
  double weight_ = 1;
  std::vector<uint8_t> bytes_;
  Words all_;
};

// Estimates the bytes of a whole call from a sample.
class Prices {
 public:
  Prices(const Sample& sample, const RowType& type, const KernelSet& kernels)
      : sample_(sample), coder_(type.count, kernels) {
    for (size_t row = 0; row < sample.count(); ++row) {
      Words words = sample.Row(row);
      words.summary = kernels.summarise_words(words.data, words.count, words.type);
      const Plan plan = coder_.Fit(words, true);
      alone_.push_back(std::min(plan.Size() + coder_.Measure(plan, words), type.Size() - 1));
    }
  }

  // Null stands for no plan.
  double Of(const SharedPlan* shared) {
    const bool is_used = shared != nullptr && shared->form == sample_.form();
    size_t total = 0;
    for (size_t row = 0; row < sample_.count(); ++row) {
      total +=
          std::min(alone_[row], is_used ? coder_.Measure(shared->plan, sample_.Row(row)) : kNoFit);
    }
    const size_t parameters = shared != nullptr ? shared->plan.Size() : 0;
    return static_cast<double>(total) * sample_.weight() + static_cast<double>(parameters);
  }

 private:
  const Sample& sample_;
  ListCoder coder_;
  std::vector<size_t> alone_;  // each row's size with a plan of its own
};

std::vector<size_t> WidthsFor(const RowType& type, size_t rows) {
  constexpr size_t kLeastDepth = 16, kLeastFrame = 16;
  std::vector<size_t> widths = {0};
  const size_t frame = type.count / type.frames;
  if (type.frames > 1 && frame >= kLeastFrame && rows * type.frames >= kLeastDepth) {
    widths.push_back(frame);
  }
  if (rows >= kLeastDepth) widths.push_back(type.count);
  return widths;
}

}  // namespace

const SharedPlan* PlanChooser::Choose(const Rows& rows, const RowType& type, const Former& former,
                                      const KernelSet& kernels) {
  const std::vector<size_t> widths = WidthsFor(type, rows.count);
  if (rows.count < 4 && widths.size() == 1) return nullptr;
  const size_t few =
      std::max(std::clamp<size_t>(rows.count / 24, 8, 64), kLeastSampledWords / type.count);
  const Sample sample(rows, std::min<size_t>(few, 256), type, former, kernels);
  if (sample.count() == 0) return nullptr;
  Prices prices(sample, type, kernels);

  double new_price = prices.Of(nullptr), kept_price = new_price;
  size_t best_width = kNoFit;
  for (const size_t width : widths) {
    // A plan suits the sample that it was fitted to better than other rows: by a bit a column.
    const double flattery = static_cast<double>(width) / 8 * sample.weight();
    const double price = prices.Of(sample.Fit(width, kernels).get()) + flattery;
    if (price < new_price) new_price = price, best_width = width;
  }
  const SharedPlan* kept = nullptr;
  for (const std::unique_ptr<SharedPlan>& earlier : earlier_) {
    const double price = earlier ? prices.Of(earlier.get()) : kept_price;
    if (price < kept_price) kept_price = price, kept = earlier.get();
  }
  // Any plan costs a reader more than none, but a first one must only be worth its bytes.
  if (best_width == kNoFit || kept_price <= new_price * (kept != nullptr ? kTolerance : 1)) {
    return kept;
  }
  const Sample larger(rows, 1024, type, former, kernels);
  std::unique_ptr<SharedPlan>& slot = earlier_[best_width > 0 ? 1 : 0];
  slot = (larger.count() > 0 ? larger : sample).Fit(best_width, kernels);
  return slot.get();
}

}  // namespace featstore::rows
