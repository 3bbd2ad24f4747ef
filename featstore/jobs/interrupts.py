"""Makes sure that Ctrl-C ends a command of the command line.

Python ignores a `KeyboardInterrupt` that is raised in a finaliser or a weak reference's callback,
where h5py spends much of its time, and HDF5 turns one that is raised in its callbacks into another
error. So each interrupt is also recorded, and raised again at the next safe point. Library calls
never install the handler, and outside it the other functions here do nothing.
"""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class _State(threading.local):
    """The interrupt state of a thread. Only the main thread runs signal handlers."""

    is_pending = False
    is_held = False


_state = _State()


@contextmanager
def noting_interrupts() -> Iterator[None]:
    """Makes the block end with `KeyboardInterrupt` after Ctrl-C. Only the command line uses it."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    report = sys.unraisablehook

    def report_others(ignored: Any) -> None:
        if not isinstance(ignored.exc_value, KeyboardInterrupt):
            report(ignored)

    try:
        sys.unraisablehook = report_others
        signal.signal(signal.SIGINT, _on_interrupt)
        try:
            yield
        except Exception:
            raise_if_interrupted()
            raise
        raise_if_interrupted()
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.unraisablehook = report
        _state.is_pending = _state.is_held = False


@contextmanager
def holding_interrupts() -> Iterator[None]:
    """Delays the first Ctrl-C until this short block has ended."""
    was_held, _state.is_held = _state.is_held, True
    try:
        yield
    finally:
        _state.is_held = was_held
    raise_if_interrupted()


def raise_if_interrupted() -> None:
    """Raises `KeyboardInterrupt` for a Ctrl-C that Python ignored."""
    if _state.is_pending and not _state.is_held:
        raise KeyboardInterrupt


def _on_interrupt(*_: object) -> None:
    is_repeated, _state.is_pending = _state.is_pending, True
    if is_repeated or not _state.is_held:
        raise KeyboardInterrupt
