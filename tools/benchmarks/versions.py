"""What recording and checking versions adds to `extract`, where the function costs nothing."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import click
import numpy as np

import featstore
from benchmarks.measure import alternate, pinned, print_machine, print_table
from featstore.jobs.sources import Sources

VECTORS = np.random.default_rng(0).normal(size=(256, 64)).astype(np.float32)


@click.command()
@click.option("--rounds", default=3, show_default=True)
def main(rounds: int) -> None:
    print_machine()
    with tempfile.TemporaryDirectory() as folder, pinned():
        texts = {f"doc{n}": f"some text {n}" for n in range(40_000)}
        files = {str(n): Path(folder, str(n)) for n in range(2000)}
        for path in files.values():
            path.write_bytes(os.urandom(4000))
        cases: dict[str, tuple[dict[str, Any], Callable[[Any], Any], int | None]] = {
            "Texts, in batches of 256": (texts, lambda batch: VECTORS[: len(batch)], 256),
            "Texts": (dict(list(texts.items())[:2000]), lambda _: VECTORS[0], None),
            "Files of 4 kB": (files, lambda _: VECTORS[0], None),
        }
        rows = ((name, *row) for name, case in cases.items() for row in runs(folder, *case, rounds))
        print_table(("Sources", "Run", "µs for each item", "Without versions"), rows)


def without_versions(sources: Sources, id: str, source: Any) -> tuple[str, Any] | None:
    return None if sources.history.is_finished(id) else (id, source)


def runs(
    folder: str, items: dict[str, Any], fn: Callable[[Any], Any], size: int | None, rounds: int
) -> Iterator[tuple[str, ...]]:
    def run(name: str, _: object) -> featstore.Report:
        method = Sources.to_compute if name == "with" else without_versions
        with mock.patch.object(Sources, "to_compute", method):
            return featstore.extract(items, fn, Path(folder, name), 0, batch_size=size)

    def empty(name: str) -> None:
        shutil.rmtree(Path(folder, name), ignore_errors=True)

    def check(_: str, counted: str, report: featstore.Report) -> None:
        assert getattr(report, counted) == len(items)

    contenders = {name: partial(run, name) for name in ("with", "without")}
    for title, counted, before in (("First", "written", empty), ("Rerun", "skipped", None)):
        seconds = alternate(contenders, [counted], check, rounds, before)
        yield title, *(f"{1e6 * one / len(items):.1f}" for one in seconds.values())
