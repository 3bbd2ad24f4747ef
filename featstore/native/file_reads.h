// The kernel's only system calls on files.
#pragma once

#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "cpu.h"

namespace featstore {

// Goes on from `*received` until all has come or the file ends. Gives an errno, or 0.
inline int ReadFully(int fd, uint64_t offset, uint64_t size, uint8_t* to, uint64_t* received) {
  constexpr uint64_t kMaxRead = uint64_t{1} << 30;  // macOS refuses a read of 2 GiB.
  while (*received < size) {
    const ssize_t got = pread(fd, to + *received, std::min(size - *received, kMaxRead),
                              static_cast<off_t>(offset + *received));
    if (got == 0) break;
    if (got < 0 && errno != EINTR) return errno;
    if (got > 0) *received += got;
  }
  return 0;
}

// Fills the targets in turn with what is cached from `offset` on. Gives the number of bytes.
inline uint64_t ReadIfCached([[maybe_unused]] int fd, [[maybe_unused]] uint64_t offset,
                             [[maybe_unused]] const iovec* targets, [[maybe_unused]] int count) {
#ifdef RWF_NOWAIT
  return std::max<ssize_t>(preadv2(fd, targets, count, static_cast<off_t>(offset), RWF_NOWAIT), 0);
#else
  return 0;
#endif
}

// Goes on from `*received` with what is cached, and has the system load the rest without waiting
// for that. Gives whether there is a rest.
inline bool ReadCached([[maybe_unused]] int fd, [[maybe_unused]] uint64_t offset,
                       [[maybe_unused]] uint64_t size, [[maybe_unused]] uint8_t* to,
                       [[maybe_unused]] uint64_t* received) {
#ifdef RWF_NOWAIT
  const iovec rest = {to + *received, size - *received};
  if (*received < size) *received += ReadIfCached(fd, offset + *received, &rest, 1);
  if (*received == size) return false;
  posix_fadvise(fd, static_cast<off_t>(offset), static_cast<off_t>(size), POSIX_FADV_WILLNEED);
  return true;
#else
  return false;
#endif
}

}  // namespace featstore
