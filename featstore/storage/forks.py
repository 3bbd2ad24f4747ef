"""Makes a fork wait while another thread imports something for featstore.

We import much on first use, and so do the libraries that we call. A child that was forked in the
middle of that would inherit half a module, and its lock, held by a thread that the child lacks.
"""

import sys
import threading
import time
from functools import partial
from types import FrameType

from featstore.storage import posix

_MAX_WAIT = 60.0  # seconds; the import may itself be waiting for the thread that forks
_MAX_WAIT_IN_HANDLER = 1.0
_POLL = 0.002
# tempfile holds a lock of its own while it first looks for its folder.
_LOCKING_MODULES = ("importlib._bootstrap", "tempfile")


def guard_forks() -> None:
    """Wraps `os.fork`, which multiprocessing and torch call.

    A fork handler cannot do the waiting: those of logging and h5py may run first, and take locks
    that the import needs in order to end. An audit hook could, but slows the whole process.
    """
    posix.precede_forks(partial(_wait_for_imports, _MAX_WAIT))
    # For forks that come another way, and an import that began while a handler was blocked.
    posix.at_fork(before=partial(_wait_for_imports, _MAX_WAIT_IN_HANDLER))


def _wait_for_imports(seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while _another_thread_imports() and time.monotonic() < deadline:
        time.sleep(_POLL)


def _another_thread_imports() -> bool:
    ours = {thread.ident for thread in threading.enumerate() if thread.name.startswith("featstore")}
    stacks = sys._current_frames()  # documented, despite its name
    del stacks[threading.get_ident()]
    return any(_imports_for_us(frame, thread in ours) for thread, frame in stacks.items())


def _imports_for_us(frame: FrameType | None, is_our_thread: bool) -> bool:
    """Others' imports are not waited for: a whole program may run inside one."""
    is_importing = False
    while frame:  # from the innermost outward
        module = str(frame.f_globals.get("__name__"))
        is_importing = is_importing or module in _LOCKING_MODULES
        if is_importing and (is_our_thread or module.partition(".")[0] == "featstore"):
            return True
        frame = frame.f_back
    return False
