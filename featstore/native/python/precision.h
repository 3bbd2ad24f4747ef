// Surveys an array's values, block by block.
#pragma once

#include "precision/survey.h"
#include "python/interpreter.h"

namespace featstore {

inline void AddToSurvey(Survey& survey, const py::object& frames, size_t value_size) {
  const View view(frames);
  const size_t frame_size = survey.width * value_size;
  Require((value_size == 4 || value_size == 8) && view.size() > 0 &&
              view.size() % frame_size == 0 &&
              reinterpret_cast<uintptr_t>(view.data()) % value_size == 0 &&
              (survey.last_frame.empty() || survey.last_frame.size() == frame_size),
          "expected whole frames of aligned float32 or float64 values, all of one type");
  const Unlocked unlocked;
  const size_t count = view.size() / value_size;
  if (value_size == 4) {
    Kernels().survey_floats(reinterpret_cast<const float*>(view.data()), count, &survey);
  } else {
    Kernels().survey_doubles(reinterpret_cast<const double*>(view.data()), count, &survey);
  }
}

inline void BindPrecision(py::module_& module) {
  py::class_<Survey>(module, "Survey", py::module_local())
      .def(py::init([](size_t width, double frame, double value, double change, double noise,
                       double floor, double negligible, bool is_relative) {
        Require(width > 0 && width <= kMaxDecodedChunk, "the width is out of range");
        return Survey(width, {frame, value, change, noise, floor, negligible, is_relative});
      }))
      .def("add", AddToSurvey)
      .def("result", [](const Survey& survey, double share, uint64_t least) {
        const bool is_small_column = survey.column_energy.IsUnder(survey.limits.frame);
        return py::make_tuple(
            survey.largest, survey.small_frame,
            is_small_column ? 0 : survey.values.FirstSmallColumn(survey.width, share, least),
            survey.changes.FirstSmallColumn(survey.width, share, least));
      });
}

}  // namespace featstore
