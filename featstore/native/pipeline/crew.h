// Threads that help with the steps of one batch.
//
// A step lasts about a millisecond, and waking a sleeping thread can take a tenth of that. So a
// helper stays awake between steps, and ends once no step follows. No thread or lock outlasts a
// batch for long, and a fork needs no care.
#pragma once

#include <functional>
#include <memory>

namespace featstore {

class Crew {
 public:
  Crew() = default;
  Crew(Crew&&) = default;
  ~Crew();

  // Calls task(0) to task(count - 1) side by side, and passes on an exception once all have ended.
  void Run(size_t count, const std::function<void(size_t)>& task);

 private:
  struct Shared;
  std::shared_ptr<Shared> shared_;  // null until there is work for a helper
};

}  // namespace featstore
