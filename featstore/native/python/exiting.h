// Keeps a daemon thread that is inside the kernel from crashing a process that exits.
#pragma once

namespace featstore {

// Runs `call(argument)`, which may ask for the GIL and must not throw. Once Python is exiting, it
// ends a daemon thread that does so by unwinding its stack, and our destructors would then touch
// Python's objects without the GIL, or abort the process. The thread sleeps here instead.
void StopIfExiting(void (*call)(void*), void* argument);

template <typename Call>
void StopIfExiting(Call call) {
  StopIfExiting([](void* erased) { (*static_cast<Call*>(erased))(); }, &call);
}

}  // namespace featstore
