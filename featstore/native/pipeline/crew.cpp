#include "pipeline/crew.h"

#include <atomic>
#include <chrono>
#include <exception>
#include <thread>

namespace featstore {

using Clock = std::chrono::steady_clock;
constexpr std::chrono::microseconds kPatience(500), kNap(50);

struct Crew::Shared {
  const std::function<void(size_t)>* task = nullptr;  // valid while one is unfinished
  std::atomic<size_t> unclaimed{0}, unfinished{0}, helpers{0};
  std::atomic<bool> failed{false}, dismissed{false};
  std::exception_ptr failure;

  // False if there was nothing to do.
  bool DoOneTask() {
    size_t left = unclaimed;
    do {
      if (left == 0) return false;
    } while (!unclaimed.compare_exchange_weak(left, left - 1));
    try {
      (*task)(left - 1);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
    --unfinished;
    return true;
  }

  void Help() {
    for (auto busy = Clock::now(); !dismissed && Clock::now() - busy < kPatience;) {
      if (DoOneTask()) {
        busy = Clock::now();
      } else {
        std::this_thread::yield();
      }
    }
    --helpers;
  }
};

Crew::~Crew() {
  if (shared_) shared_->dismissed = true;
}

void Crew::Run(size_t count, const std::function<void(size_t)>& task) {
  if (count == 1) return task(0);
  if (!shared_) shared_ = std::make_shared<Shared>();
  Shared& shared = *shared_;
  shared.task = &task;
  shared.unfinished = count;
  shared.unclaimed = count;
  for (size_t hired = shared.helpers; hired + 1 < count && shared.unclaimed > 1; ++hired) {
    ++shared.helpers;
    try {
      std::thread([kept = shared_] { kept->Help(); }).detach();
    } catch (const std::exception&) {  // Where no thread can start, this one does the work.
      --shared.helpers;
      break;
    }
  }
  while (shared.DoOneTask()) continue;
  for (const auto start = Clock::now(); shared.unfinished > 0;) {
    Clock::now() - start < kPatience ? std::this_thread::yield()
                                     : std::this_thread::sleep_for(kNap);
  }
  if (shared.failed.exchange(false)) std::rethrow_exception(shared.failure);
}

}  // namespace featstore
