"""One face for featstore and for Lhotse's `lilcom_chunky`, so that both meet the same faults."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import featstore
from featstore.format.layout import Array

Tally = Counter[str]


def array_for(number: int, frames: int = 0, bins: int = 80) -> Array:
    """Repeatable, and on the grid of the step 2^-5."""
    random = np.random.default_rng(number)
    steps = random.integers(-40, 41, (frames or random.integers(1, 1500), bins))
    return (np.cumsum(steps, axis=0) / 32).astype(np.float32)


class Ours:
    name = "featstore"
    refusals: type[Exception] = featstore.FeatstoreError  # Anything else is a crash.
    tolerance = 0.0
    is_ours = True

    def writer(self, path: Path, mode: str) -> Any:
        return featstore.Writer(path, mode, tick_power=-5)

    def write(self, writer: Any, number: int) -> Any:
        return writer.write(str(number), array_for(number))

    def read(self, path: Path, key: str) -> Array:
        return featstore.Reader(path).read(key)

    def judge(self, read: Callable[[], Array], expected: Array) -> str:
        try:
            got = read()
        except self.refusals:
            return "error"
        is_right = got.shape == expected.shape and (np.abs(got - expected) <= self.tolerance).all()
        return "right" if is_right else "wrong"

    def judge_key(self, path: Path, key: str, expected: Array) -> str:
        return self.judge(partial(self.read, path, key), expected)

    def judge_written(self, path: Path, keys: Mapping[int, Any]) -> Tally:
        """`keys` has what `write` gave for each number."""
        return Tally(self.judge_key(path, key, array_for(n)) for n, key in keys.items())


class Lhotse(Ours):
    name = "Lhotse"
    refusals = Exception
    is_ours = False
    tolerance = 2.0**-6 + 1e-4

    def __init__(self) -> None:
        import lhotse

        self._lhotse = lhotse

    def writer(self, path: Path, mode: str) -> Any:
        return self._lhotse.LilcomChunkyWriter(path, mode="w" if mode == "x" else mode)

    def read(self, path: Path, key: str) -> Array:
        return self._lhotse.LilcomChunkyReader(path).read(key)


@contextmanager
def quiet_stderr() -> Iterator[None]:
    """The lilcom package prints its complaints from C++."""
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with open(os.devnull, "w") as sink:
            os.dup2(sink.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
