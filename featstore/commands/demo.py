"""The work behind `featstore demo`: a write, shuffled epochs and a conversion, all measured."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import h5py
import lilcom
import numpy as np

from featstore.codecs.lilcom.codec import on_grid
from featstore.conversion.planning import convert
from featstore.errors import CorruptError
from featstore.format.layout import Array
from featstore.reader import Reader
from featstore.storage.posix import peak_memory
from featstore.store.store import open as open_store
from featstore.writer import Writer

T = TypeVar("T")
UTTERANCES = 192
BINS = 80
BATCH_SIZE = 32
EPOCHS = 5
_CONVERTED = 48


@dataclass
class Written:
    arrays: int
    minutes: float  # of speech that this many frames would hold
    float32_bytes: int
    stored_bytes: int
    values_per_second: float
    example_key: str


@dataclass
class Epoch:
    values_per_second: float
    peak_memory_bytes: int


@dataclass
class Converted:
    arrays: int
    hdf5_bytes: int
    stored_bytes: int
    largest_error: float
    stock_values_per_second: float  # of the lilcom package, reading the HDF5 file


class Demo:
    """Every value that it reads is compared with what it wrote."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._random = np.random.default_rng(0)
        self._arrays = {f"utt-{n:04d}": self._generate() for n in range(UTTERANCES)}
        self._values = sum(array.size for array in self._arrays.values())
        self._keys: dict[str, str] = {}

    def write(self) -> Written:
        with Writer(os.path.join(self._folder, "feats", "train-0")) as writer:
            self._keys, seconds = _timed(
                lambda: {id: writer.write(id, array) for id, array in self._arrays.items()}
            )
        self._reader = Reader(writer.path)
        minutes, size = self._values / BINS / 100 / 60, os.path.getsize(writer.path)
        example = self._keys["utt-0000"]
        return Written(UTTERANCES, minutes, 4 * self._values, size, self._values / seconds, example)

    def epoch(self) -> Epoch:
        order, seconds = self._random.permutation(list(self._keys)).tolist(), 0.0
        for start in range(0, len(order), BATCH_SIZE):
            seconds += self._read(order[start : start + BATCH_SIZE])
        return Epoch(self._values / seconds, peak_memory())

    def convert(self) -> Converted:
        """From a file such as Lhotse's `lilcom_hdf5` writes."""
        source, dest = (os.path.join(self._folder, name) for name in ("legacy.h5", "converted"))
        with h5py.File(source, "w") as file:
            for id in list(self._arrays)[:_CONVERTED]:
                file[id] = np.void(lilcom.compress(self._arrays[id].copy(), tick_power=-5))
        with h5py.File(source) as file:
            old, seconds = _timed(
                lambda: {id: lilcom.decompress(file[id][()].tobytes()) for id in file}
            )
        report = convert(source, dest)
        store = open_store(dest)
        for id, array in old.items():
            _check(id, store[id], array)
        speed = sum(array.size for array in old.values()) / seconds
        return Converted(
            report.written, report.source_bytes, report.stored_bytes, report.largest_error, speed
        )

    def _read(self, ids: list[str]) -> float:
        keys = [self._keys[id] for id in ids]
        (batch, lengths), seconds = _timed(lambda: self._reader.read_batch(keys))
        for id, row, length in zip(ids, batch, lengths, strict=True):
            _check(id, row[:length], on_grid(self._arrays[id], -5))
        return seconds

    def _generate(self) -> Array:
        """Noise that is smooth in time and across bins, as log-mel features are."""
        values = self._random.standard_normal((self._random.integers(300, 1600), BINS), np.float32)
        for shift in (1, 2, 4, 8):
            values[shift:] += 0.85**shift * values[:-shift]
        values[:, 1:] += 0.7 * values[:, :-1]
        return np.asarray(values * 0.6 - np.linspace(4, 12, BINS), np.float32)


def _timed(call: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def _check(id: str, got: Array, expected: Array) -> None:
    if not np.array_equal(got, expected):
        raise CorruptError(f"the demo read {id} back wrong. Please report this.")
