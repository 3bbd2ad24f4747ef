// How many checks were tried, and how many went wrong.
#pragma once

#include <cstddef>

namespace featstore {

struct Tally {
  size_t tried = 0, wrong = 0;

  void Add(bool is_right) { ++tried, wrong += is_right ? 0 : 1; }
};

}  // namespace featstore
