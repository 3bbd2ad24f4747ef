#include "python/exiting.h"

// This selects glibc's C form of pthread_cleanup_push, which runs its handler before any C++ frame
// is unwound. The C++ form, like `catch (...)`, crashes in a kernel that Zig built: that has an
// unwinder of its own, which cannot work with the one that pthread_exit uses.
#undef __EXCEPTIONS
#include <pthread.h>
#include <unistd.h>

namespace featstore {
namespace {

void SleepForever(void* /*unused*/) {
  for (;;) pause();
}

}  // namespace

void StopIfExiting(void (*call)(void*), void* argument) {
  pthread_cleanup_push(SleepForever, nullptr);
  call(argument);
  pthread_cleanup_pop(0);
}

}  // namespace featstore
