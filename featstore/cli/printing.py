"""How commands print their reports: as JSON, or as lines that are safe for a terminal."""

import io
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from itertools import chain
from typing import Any, TextIO

import click

from featstore import system
from featstore.errors import storage_error, without_place

_SHOWN = 20


def plain(text: object) -> str:
    """Returns text with every character that a terminal would act on escaped."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def size(count: float) -> str:
    """Returns a number of bytes in decimal units, such as "1.50 MB"."""
    from tqdm import tqdm

    if count < 1000:
        return f"{count:.0f} B"
    return re.sub("(?=[kMGTP]?B)", " ", tqdm.format_sizeof(count, "B"), count=1)


def print_report(report: Any, as_json: bool, lines: Iterable[str]) -> None:
    """Prints a dictionary or a dataclass as JSON, or else the lines that describe it."""
    if as_json:
        value = report if isinstance(report, dict) else asdict(report)
        click.echo(json.dumps(value, indent=2, default=str))
    else:
        for line in lines:
            click.echo(plain(line))


def end_job(report: Any, as_json: bool, lines: Iterable[str]) -> None:
    """Prints a report, followed by what was left out and what failed. Sets the exit status."""
    problems = []
    for title, name in (("Left out", "left_out"), ("Entries dropped", "dropped")):
        problems += some(title, [f"{item.id}: {item.cause}" for item in getattr(report, name, ())])
    problems += some("Failed", [f"{f.id}: {without_place(f.cause, f.id)}" for f in report.failed])
    print_report(report, as_json, chain(lines, problems))
    fail_if(report.failed)


def fail_if(problems: object) -> None:
    if problems:
        click.get_current_context().exit(1)


def aligned(fields: Mapping[str, object], indent: str = "") -> list[str]:
    """Returns names and values in two columns."""
    width = max(map(len, fields), default=0) + 1
    return [f"{indent}{name + ':':{width}} {value}" for name, value in fields.items()]


def some(title: str, lines: list[str]) -> list[str]:
    """Returns the first few lines under a title, or nothing if there are no lines."""
    more = [f"and {len(lines) - _SHOWN:,} more; see --json"] if len(lines) > _SHOWN else []
    return [f"{title}:", *(f"  {line}" for line in lines[:_SHOWN] + more)] if lines else []


class SafeStdout:
    """A standard output that takes any text, and whose reader may leave early, as `head` does.

    A broken pipe is ignored, so that the exit status still reports damage.
    """

    encoding, errors = "utf-8", "strict"  # Any text will do, so click need not wrap it.

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream or io.StringIO()  # It is None if it was closed.
        self._encoding = self._stream.encoding or "utf-8"
        self.is_closed = False

    def write(self, text: str) -> int:
        escaped = str.encode(text, self._encoding, "backslashreplace").decode(self._encoding)
        if escaped:  # click tries a stream with empty text, and would hide the error.
            self._attempt(self._stream.write, escaped)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _attempt(self, call: Callable[..., object], *arguments: str) -> None:
        try:
            call(*arguments)
        except OSError as error:
            self.is_closed = True
            # Otherwise Python would flush again when it exits, and print the error.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            if not system.is_broken_pipe(error):
                raise storage_error("standard output", "write to it", error) from None


def is_stdout_closed() -> bool:
    return isinstance(sys.stdout, SafeStdout) and sys.stdout.is_closed
