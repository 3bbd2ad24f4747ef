// Decodes Rice chunks, and gives the rows of the three codecs that use them.
#include "codecs.h"
#include "rice/block.h"
#include "rice/chunk.h"
#include "scratch.h"

namespace featstore {
namespace {

constexpr size_t kPiece = 2048;  // values, which are cast while they are in the nearest cache

// Calls make(heads, from, count, out) for pieces of the task's slice, and casts them if the dtype
// that it makes is not the task's. Without a block, every head is the middle one.
template <typename Make>
bool Emit(const ChunkTask& task, const Block& block, const KernelSet& kernels, DType made,
          Make make) {
  const size_t begin = task.first * task.layout->frame_values, out_size = SizeOf(task.out_dtype);
  const bool is_cast = made != task.out_dtype;
  const Scratch uncast(8 * kPiece);
  const auto take = [&](const uint16_t* heads, size_t from, size_t count) {
    for (size_t at = 0; at < count; at += kPiece) {
      const size_t size = std::min(kPiece, count - at);
      uint8_t* out = task.out + (from + at - begin) * out_size;
      make(heads == nullptr ? nullptr : heads + at, from + at, size,
           is_cast ? uncast.As<uint8_t>() : out);
      if (is_cast) kernels.cast(made, task.out_dtype, uncast.As<uint8_t>(), size, out);
    }
  };
  if (block.order == Order::kNone) return take(nullptr, begin, task.Values()), true;
  return kernels.decode_block(block,
                              {begin, begin + task.Values(), std::cref(take), task.out, out_size});
}

// Values that the block does not hold, by their place in the chunk.
struct Exceptions {
  List places, ticks;

  void Read(BitReader& reader, size_t values, int32_t centre) {
    const size_t count = reader.Number(values);
    places = ReadList(reader, count, 0, static_cast<int32_t>(values - 1));
    ticks = ReadList(reader, count, -kMaxTicks - centre, kMaxTicks - centre);
    uint64_t next = 0;
    for (int32_t& place : places) next += place, place = static_cast<int32_t>(next++);
    reader.Require(next <= values);
  }
};

void PutValue(float value, DType dtype, const KernelSet& kernels, uint8_t* out) {
  if (dtype == DType::kFloat32) return Store(out, value);
  kernels.cast(DType::kFloat32, dtype, reinterpret_cast<const uint8_t*>(&value), 1, out);
}

bool DecodeRounded(const ChunkTask& task, const KernelSet& kernels) {
  const Layout& layout = *task.layout;
  const size_t values = task.frames * layout.frame_values;
  BitReader reader(task.chunk.data, task.chunk.size);
  const bool has_frame_steps = reader.Take(8) == kFrameSteps;
  const size_t span =
      has_frame_steps && layout.rank > 1 ? layout.frame_values : values;  // of a step
  const List steps = has_frame_steps ? ReadList(reader, values / span, kLeastStep, kMostStep)
                                     : List{(127 + layout.tick_power) * kLeastStep};
  const int64_t wide_centre = reader.Signed();
  reader.Require(std::abs(wide_centre) <= kMaxTicks);
  if (reader.has_failed()) return false;
  const auto centre = static_cast<int32_t>(wide_centre);
  Exceptions exceptions;
  exceptions.Read(reader, values, centre);
  Block block;
  block.ReadHeader(reader, values);
  block.ReadStreams(reader);
  if (reader.has_failed()) return false;

  const List& places = exceptions.places;
  const auto begin = static_cast<int32_t>(task.first * layout.frame_values);
  size_t next = std::lower_bound(places.begin(), places.end(), begin) - places.begin();
  size_t frame = begin / span;
  const bool is_halved = task.out_dtype == DType::kBfloat16 && block.order != Order::kNone;
  const DType made = is_halved ? DType::kBfloat16 : DType::kFloat32;
  const auto make = [&](const uint16_t* heads, size_t from, size_t count, uint8_t* bytes) {
    auto* const floats = reinterpret_cast<float*>(bytes);
    auto* const halves = reinterpret_cast<uint16_t*>(bytes);
    for (size_t at = 0, end = 0; end < count; at = end) {
      if (from + at == (frame + 1) * span) ++frame;
      end = std::min((frame + 1) * span - from, count);
      const float step = StepOf(steps[frame]);
      if (heads == nullptr) {
        std::fill(floats + at, floats + end, static_cast<float>(centre) * step);
      } else if (is_halved) {
        kernels.scale_heads_to_bfloat16(heads + at, end - at, centre - kMiddleHead, step,
                                        halves + at);
      } else {
        kernels.scale_heads(heads + at, end - at, centre - kMiddleHead, step, floats + at);
      }
      for (; next < places.size() && static_cast<size_t>(places[next]) < from + end; ++next) {
        const float value = static_cast<float>(centre + exceptions.ticks[next]) * step;
        PutValue(value, made, kernels, bytes + (places[next] - from) * SizeOf(made));
      }
    }
  };
  return Emit(task, block, kernels, made, make);
}

bool DecodeExact(const ChunkTask& task, const KernelSet& kernels) {
  const size_t values = task.frames * task.layout->frame_values;
  BitReader reader(task.chunk.data + 1, task.chunk.size - 1);
  Split split;
  split.value_size = SizeOf(task.layout->dtype);
  split.tail_bytes = static_cast<int>(reader.Take(3));
  split.is_rotated = reader.Take(1) != 0;
  if (split.value_size > 8 ||
      static_cast<size_t>(split.tail_bytes) + 2 > std::max<size_t>(split.value_size, 2)) {
    return false;
  }
  const bool has_base = reader.Take(1) != 0;
  for (size_t j = 0; has_base && j < split.value_size; ++j) {
    split.base |= uint64_t{reader.Take(8)} << 8 * j;
  }
  const uint32_t stored = reader.Take(split.tail_bytes);
  Block block;
  block.ReadHeader(reader, values);
  for (int j = 0; j < split.tail_bytes; ++j) {
    if ((stored >> j & 1) != 0) split.planes[j] = reader.TakeBytes(values);
  }
  block.ReadStreams(reader);
  return !reader.has_failed() && block.order != Order::kNone &&
         Emit(task, block, kernels, task.layout->dtype,
              [&](const uint16_t* heads, size_t from, size_t count, uint8_t* out) {
                kernels.join_heads(heads, from, count, split, out);
              });
}

template <bool (*kDecode)(const ChunkTask&, const KernelSet&)>
void DecodeEach(ChunkTask* const* tasks, size_t count, const KernelSet& kernels) {
  for (size_t i = 0; i < count; ++i) tasks[i]->is_decoded = kDecode(*tasks[i], kernels);
}

constexpr Method kRounded = {DecodeEach<DecodeRounded>, Method::kCasts};
constexpr Method kExactHeads = {DecodeEach<DecodeExact>, Method::kCasts};

bool HasFrames(const Layout& layout) { return layout.rank > 0 && layout.HasValues(); }
bool HasFloats(const Layout& layout) {
  return HasFrames(layout) && layout.dtype == DType::kFloat32;
}
bool HasStep(const Layout& layout) {
  return HasFloats(layout) && std::abs(layout.tick_power) <= 20;
}

const Method* GridMethod(uint8_t first) {
  if (first == 0x4C) return kLilcom.method_of(first);
  return first == kOneStep ? &kRounded : nullptr;
}

const Method* ExactMethod(uint8_t first) {
  if (first == 0x28) return kZstdPlanes.method_of(first);
  return first == kExact ? &kExactHeads : nullptr;
}

const Method* RelativeMethod(uint8_t first) {
  return first == kFrameSteps ? &kRounded : ExactMethod(first);
}

}  // namespace

const Codec kGrid = {3, 2, HasStep, GridMethod};
const Codec kRelative = {4, 3, HasFloats, RelativeMethod};
const Codec kLossless = {5, 2, HasFrames, ExactMethod};

}  // namespace featstore
