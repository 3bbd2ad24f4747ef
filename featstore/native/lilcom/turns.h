// Shares jobs among lanes so that all lanes end together, by McNaughton's wrap-around rule.
#pragma once

#include <algorithm>
#include <vector>

#include "lilcom/chunk.h"

namespace featstore {

// A lane decodes frames [from, to) of a job's chunk.
struct Turn {
  Job* job;
  int lane;
  uint32_t from, to;
};

// Gives each lane's turns in order, lane after lane. A job that does not fit at the end of one lane
// begins at the start of the next. No job is longer than a lane, so its two turns never overlap.
inline std::vector<Turn> PlanTurns(Job* const* jobs, size_t count, int lanes) {
  uint64_t total = 0, longest = 0;
  for (size_t i = 0; i < count; ++i) {
    total += jobs[i]->last, longest = std::max<uint64_t>(longest, jobs[i]->last);
  }
  const uint64_t length = std::max(longest, (total + lanes - 1) / lanes);
  std::vector<Turn> turns;
  turns.reserve(count + lanes);
  int lane = 0;
  uint64_t room = length;
  for (size_t i = 0; i < count; ++i) {
    uint32_t frames = jobs[i]->last;
    if (frames > room) {
      frames -= static_cast<uint32_t>(room);
      if (room > 0) turns.push_back({jobs[i], lane, frames, jobs[i]->last});
      ++lane, room = length;
    }
    turns.push_back({jobs[i], lane, 0, frames});
    room -= frames;
  }
  return turns;
}

}  // namespace featstore
