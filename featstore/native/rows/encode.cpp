#include "rows/encode.h"

#include <cmath>

#include "rice/chunk.h"

namespace featstore::rows {
namespace {

uint8_t* PutNumber(size_t number, uint8_t* out) {
  for (; number >= 128; number >>= 7) *out++ = static_cast<uint8_t>(number | 128);
  *out = static_cast<uint8_t>(number);
  return out + 1;
}

// Each word that is not zero, and how many zeros come before it. Each list gets one item more.
template <typename Word>
void GatherAs(const Words& words, uint8_t* values, uint32_t* gaps) {
  const uint8_t* const data = words.data;
  size_t found = 0;
  for (size_t i = 0, count = words.count; i < count; ++i) {
    gaps[found] = static_cast<uint32_t>(i);
    found += Load<Word>(data + sizeof(Word) * i) != 0 ? 1 : 0;
  }
  for (size_t i = 0, next = 0; i < found; ++i) {
    const size_t place = gaps[i];
    Store(values + sizeof(Word) * i, Load<Word>(data + sizeof(Word) * place));
    gaps[i] = static_cast<uint32_t>(place - next), next = place + 1;
  }
}

constexpr std::array kGatherBySize = {GatherAs<uint8_t>, GatherAs<uint16_t>, GatherAs<uint32_t>,
                                      GatherAs<uint64_t>};

// Writes a row in each way that may pay, and keeps the shortest.
class RowWriter {
 public:
  RowWriter(const RowType& type, const SharedPlan* shared, const KernelSet& kernels)
      : type_(type),
        shared_(shared),
        kernels_(kernels),
        coder_(type.count, kernels),
        draft_(kMostBytesOfWord * type.count + 256),
        values_(8 * type.count),
        gaps_(4 * (type.count + 1)) {}

  size_t Write(const FormedRow& row, uint8_t* out) {
    const Words& words = row.words;
    if (words.summary.nonzero == 0) return 0;
    out_ = out, size_ = type_.Size(), form_ = row.form;
    body_ = PutSteps(row.steps, draft_.As<uint8_t>() + 1);
    if (!IsMostlyZeros(words)) TryDense(words);
    if (IsMostlyZeros(words) || AreZerosCostly(words)) TrySparse(words);
    if (size_ == type_.Size()) PutPlain(row);
    return size_;
  }

 private:
  // A step, a gap and a value. A plan of its own keeps a code below 4 bytes on average.
  static constexpr size_t kMostBytesOfWord = 4 + 5 + 10;

  void TryDense(const Words& words) {
    if (shared_ != nullptr && shared_->form == form_) {
      const size_t size = coder_.Measure(shared_->plan, words);
      // High parts average about one where k suits a row. A short row's own plan seldom pays.
      const double high = coder_.MeanHighPart();
      const bool suits = words.count < 32 ? high < 8 : high < 2 && (high > 0.25 || size < 8);
      if (Beats(size)) {
        Keep(Method::kShared, coder_.Write(body_));
        if (suits) return;
      }
    }
    const Plan plan = coder_.Fit(words, true);
    if (Beats(plan.Size() + coder_.Measure(plan, words))) {
      Keep(Method::kOwn, coder_.Write(plan.Write(body_)));
    }
  }

  // Whether they take more than the gaps would.
  bool AreZerosCostly(const Words& words) const {
    const size_t nonzero = words.summary.nonzero, zeros = words.count - nonzero;
    // Zero's exponent is far from any other, where there are eight bits or more of it.
    const size_t far_bits =
        words.type.size > 1 && words.type.IsFloat() && words.type.fraction_bits <= 8 ? 120 : 0;
    return zeros * 8 * size_ / words.count + zeros * far_bits >
           64 + std::min(words.count * 3 / 2, 6 * nonzero);
  }

  void TrySparse(const Words& words) {
    const size_t count = words.summary.nonzero;
    kGatherBySize[__builtin_ctz(words.type.size)](words, values_.As<uint8_t>(),
                                                  gaps_.As<uint32_t>());
    uint8_t* const at = PutSizedList(gaps_.As<uint8_t>(), count, PutNumber(count, body_));
    const Words values = Summarised(values_.As<uint8_t>(), count, words.type);
    const Plan plan = coder_.Fit(values, true);
    if (Beats(at - body_ + plan.Size() + coder_.Measure(plan, values))) {
      Keep(Method::kSparse, coder_.Write(plan.Write(at)));
    }
  }

  // Rounded all the same, so that a row's values never depend on the rows beside it.
  void PutPlain(const FormedRow& row) const {
    if (form_ < Form::kGrid || type_.dtype != DType::kFloat32) {
      std::memcpy(out_, row.values, size_);
      return;
    }
    const float even = std::ldexp(1.0F, form_ == Form::kGrid ? type_.tick_power : 0);
    const size_t span = type_.count / type_.frames;
    for (size_t frame = 0; frame < type_.frames; ++frame) {
      const float step = form_ == Form::kSteps ? StepOf(row.steps[frame]) : even;
      for (size_t i = frame * span; i < (frame + 1) * span; ++i) {
        Store(out_ + 4 * i, static_cast<float>(Load<int32_t>(row.words.data + 4 * i)) * step);
      }
    }
  }

  uint8_t* PutSteps(const List& steps, uint8_t* out) {
    if (steps.size() > 1) {
      return PutSizedList(reinterpret_cast<const uint8_t*>(steps.data()), steps.size(), out);
    }
    if (steps.empty()) return out;
    Store(out, static_cast<uint16_t>(steps[0]));
    return out + 2;
  }

  uint8_t* PutSizedList(const uint8_t* numbers, size_t count, uint8_t* out) {
    const Words words = Summarised(numbers, count, {});
    const Plan plan = coder_.Fit(words, true);
    const size_t size = plan.Size() + coder_.Measure(plan, words);
    return coder_.Write(plan.Write(PutNumber(size, out)));
  }

  Words Summarised(const uint8_t* data, size_t count, WordType type) const {
    return {data, count, type, kernels_.summarise_words(data, count, type)};
  }

  bool Beats(size_t body_size) const { return body_ - draft_.As<uint8_t>() + body_size < size_; }

  void Keep(Method method, const uint8_t* end) {
    auto* const draft = draft_.As<uint8_t>();
    draft[0] = static_cast<int>(form_) | static_cast<int>(method) << kMethodShift;
    size_ = end - draft;
    std::memcpy(out_, draft, size_);
  }

  const RowType& type_;
  const SharedPlan* const shared_;
  const KernelSet& kernels_;
  ListCoder coder_;
  const Scratch draft_, values_, gaps_;
  Form form_ = Form::kWords;
  uint8_t *out_ = nullptr, *body_ = nullptr;  // The body follows the steps in the draft.
  size_t size_ = 0;                           // of what `out_` has
};

// Leaves out the high bytes that only repeat the sign.
size_t PutInteger(const uint8_t* value, WordType type, uint8_t* out) {
  size_t size = type.size;
  const uint8_t fill = type.is_signed && value[size - 1] >= 128 ? 255 : 0;
  while (size > 0 && value[size - 1] == fill) --size;
  if (type.is_signed && (size == 0 ? fill : value[size - 1] ^ fill) >= 128) ++size;
  std::copy_n(value, size, out);
  return size;
}

}  // namespace

EncodedColumn Encoder::Encode(const uint8_t* values, size_t count, DType source, uint8_t* out,
                              int64_t* sizes, const KernelSet& kernels) {
  const RowType& type = settings_.type;
  const size_t stride = type.count * SizeOf(source);
  EncodedColumn column;
  if (type.IsOneInteger()) {
    const WordType words = type.WordsOf(Form::kWords);
    for (size_t i = 0; i < count; out += sizes[i++]) {
      sizes[i] = static_cast<int64_t>(PutInteger(values + i * stride, words, out));
    }
    return column;
  }
  const Former former(settings_, source, kernels);
  const SharedPlan* shared = chooser_.Choose({values, count, stride}, type, former, kernels);
  if (shared != nullptr) {
    column.parameters.resize(shared->plan.Size());
    shared->plan.Write(column.parameters.data());
  }
  RowWriter writer(type, shared, kernels);
  for (size_t i = 0; i < count; out += sizes[i++]) {
    const FormedRow row = former.FormOf(values + i * stride);
    if (row.is_off_grid && column.first_off_grid < 0) {
      column.first_off_grid = static_cast<int64_t>(i);
    }
    sizes[i] = static_cast<int64_t>(writer.Write(row, out));
  }
  return column;
}

}  // namespace featstore::rows
