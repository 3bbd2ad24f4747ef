// The one pool of threads. They start on first use, sleep between calls, and start anew in a
// forked child.
#pragma once

#include <cstddef>
#include <functional>

namespace featstore {

// Calls task(0) to task(count - 1), in that order, on this thread and up to `threads` - 1 others.
// An exception is passed on once all have ended. Many threads may call this at once.
void RunInParallel(size_t count, size_t threads, const std::function<void(size_t)>& task);

}  // namespace featstore
