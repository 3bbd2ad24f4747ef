"""A standard output that takes any text, and whose reader may leave early, as `head` does."""

import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, TextIO

from featstore.errors import storage_error


class _Stdout:
    """Once its reader has left, a command goes on unheard, so its status still tells of damage."""

    encoding, errors = "utf-8", "strict"  # Any text will do, so click need not wrap it.

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._encoding = stream.encoding or "utf-8"
        self.is_unheard = False

    def write(self, text: str) -> int:
        spelled = str.encode(text, self._encoding, "backslashreplace").decode(self._encoding)
        if spelled:  # click tries a stream with empty text, and would hide the error.
            self._attempt(self._stream.write, spelled)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _attempt(self, call: Callable[..., object], *arguments: str) -> None:
        try:
            call(*arguments)
        except OSError as error:
            self.is_unheard = True
            # Or Python would try again at its exit, and print the error.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            if not isinstance(error, BrokenPipeError):
                raise storage_error("standard output", "write to it", error) from None


@contextmanager
def safe_stdout() -> Iterator[None]:
    with redirect_stdout(_Stdout(sys.stdout or io.StringIO())):  # It is None if it was closed.
        yield


def is_unheard() -> bool:
    return isinstance(sys.stdout, _Stdout) and sys.stdout.is_unheard
