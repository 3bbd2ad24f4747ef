// Encodes and decodes packed rows.
#pragma once

#include "python/interpreter.h"
#include "rows/decode.h"
#include "rows/encode.h"

namespace featstore {

inline rows::RowType RowTypeOf(uint8_t dtype, size_t values, size_t frames, int tick_power) {
  Require(SizeOf(DType{dtype}) > 0 && values <= rows::kMaxRowWords / 2 && frames > 0 &&
              values % frames == 0 && std::abs(tick_power) <= 20,
          "there is no such row");
  return {DType{dtype}, values, frames, tick_power};
}

inline bool IsAligned(const View& view, size_t size) {
  return reinterpret_cast<uintptr_t>(view.data()) % size == 0;
}

inline py::tuple EncodeRows(rows::Encoder& encoder, const py::object& given, uint8_t source_code,
                            const py::object& room, const py::object& row_sizes) {
  const View values(given), out(room, true), sizes(row_sizes, true);
  const rows::RowType& type = encoder.type();
  const DType source = rows::RowType(DType{source_code}, 1, 1, 0).dtype;
  const size_t count = sizes.size() / 8;
  Require(source == type.dtype || (type.dtype == DType::kFloat32 &&
                                   (source == DType::kFloat16 || source == DType::kBfloat16)),
          "the rows have another dtype");
  Require(type.count > 0 && values.size() == count * type.count * SizeOf(source) &&
              out.size() >= count * type.Size() && IsAligned(values, SizeOf(source)) &&
              IsAligned(sizes, 8),
          "expected aligned rows of this size, and room for them");
  rows::EncodedColumn column;
  {
    const Unlocked unlocked;
    column = encoder.Encode(values.data(), count, source, out.data(),
                            reinterpret_cast<int64_t*>(sizes.data()), Kernels());
  }
  return py::make_tuple(py::bytes(std::string(column.parameters.begin(), column.parameters.end())),
                        column.first_off_grid);
}

inline std::vector<size_t> DecodeRows(const std::vector<const rows::Decoder*>& decoders,
                                      const py::object& row_decoders, const py::object& bytes,
                                      const py::object& row_starts, const py::object& row_sizes,
                                      const py::object& batch, const py::object& row_places,
                                      uint8_t dtype) {
  const View decoder_of(row_decoders), buffer(bytes), starts(row_starts), sizes(row_sizes);
  const View out(batch, true), places(row_places);
  const rows::RowType to = RowTypeOf(dtype, 1, 1, 0);
  const size_t count = starts.size() / 8, room = out.size() / to.Size();
  Require(decoder_of.size() == 8 * count && sizes.size() == 8 * count &&
              places.size() == 8 * count && (room == 0 || IsAligned(out, SizeOf(to.dtype))),
          "expected four int64 columns of one length, and an aligned batch");
  size_t most = 1;
  for (const rows::Decoder* decoder : decoders) {
    Require(decoder != nullptr, "a decoder is missing");
    most = std::max(most, decoder->type().count);
  }
  std::vector<size_t> failed;
  const Unlocked unlocked;
  const rows::DecodeMemory memory(most);
  for (size_t i = 0; i < count; ++i) {
    const auto at = [i](const View& column) { return Load<uint64_t>(column.data() + 8 * i); };
    const uint64_t which = at(decoder_of), start = at(starts), size = at(sizes), place = at(places);
    Require(which < decoders.size(), "there is no such decoder");
    const rows::RowType& type = decoders[which]->type();
    Require(type.parts == to.parts &&
                (type.dtype == to.dtype || (to.parts == 1 && CanCast(type.dtype, to.dtype))),
            "the kernel has no such cast");
    Require(place <= room && type.count <= (room - place) * to.parts, "a row is outside the batch");
    const bool is_inside = start <= buffer.size() && size <= buffer.size() - start &&
                           buffer.size() - start - size >= rows::kRowSlack;
    if (!is_inside || !decoders[which]->Decode({buffer.data() + start, size}, to.dtype,
                                               out.data() + place * to.Size(), memory)) {
      failed.push_back(i);
    }
  }
  return failed;
}

inline void BindRows(py::module_& module) {
  py::class_<rows::Encoder>(module, "RowEncoder", py::module_local())
      .def(py::init([](uint8_t dtype, size_t values, size_t frames, std::optional<int> tick_power,
                       double error) {
        auto rounding = error > 0 ? rows::Rounding::kRelative : rows::Rounding::kNone;
        if (tick_power) rounding = rows::Rounding::kGrid;
        Require(error < 1 && (rounding == rows::Rounding::kNone || DType{dtype} == DType::kFloat32),
                "only float32 is rounded, by an error below 1");
        return std::make_unique<rows::Encoder>(rows::Settings{
            RowTypeOf(dtype, values, frames, tick_power.value_or(0)), rounding, error});
      }))
      .def_static("keeping_steps",
                  [](size_t values, size_t frames) {
                    const auto dtype = static_cast<uint8_t>(DType::kFloat32);
                    return std::make_unique<rows::Encoder>(rows::Settings{
                        RowTypeOf(dtype, values, frames, 0), rows::Rounding::kKeptSteps, 0});
                  })
      .def("encode", EncodeRows);
  py::class_<rows::Decoder>(module, "RowDecoder", py::module_local())
      .def(py::init([](uint8_t dtype, size_t values, size_t frames, int tick_power,
                       const py::object& parameters) {
        return std::make_unique<rows::Decoder>(RowTypeOf(dtype, values, frames, tick_power),
                                               View(parameters).bytes(), Kernels());
      }))
      .def_property_readonly("nbytes", &rows::Decoder::MemoryBytes);
  module.def("decode_rows", DecodeRows);
}

}  // namespace featstore
