// Chooses the plan that the rows of a call share, which is their parameters.
#pragma once

#include <memory>

#include "rows/lists.h"

namespace featstore::rows {

struct SharedPlan {
  Form form = Form::kWords;  // of the rows that it is for
  Plan plan;
  Columns columns;
};

struct Rows {
  const uint8_t* data;
  size_t count, stride;
};

// No plan for all words could then beat a list of the few that are not zero.
inline bool IsMostlyZeros(const Words& words) {
  return words.count >= 128 && words.summary.nonzero <= words.count / 8;
}

class PlanChooser {
 public:
  // Null where no plan pays. It holds until the next call.
  const SharedPlan* Choose(const Rows& rows, const RowType& type, const Former& former,
                           const KernelSet& kernels);

 private:
  // The latest without columns and with them, so that a short call between long ones loses neither.
  std::array<std::unique_ptr<SharedPlan>, 2> earlier_;
};

}  // namespace featstore::rows
