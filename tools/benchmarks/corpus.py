"""Arrays for benchmarks, stored by featstore and by Lhotse."""

import os
from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np
import soundfile
import zstandard
from lhotse import Fbank, LilcomChunkyReader, LilcomChunkyWriter
from lhotse.features import FeatureExtractor

import featstore
from featstore.format.layout import Array

STEP = 2.0**-5
audio_argument = click.argument(
    "audio", type=click.Path(exists=True, file_okay=False, path_type=Path)
)


def audio_files(folder: Path) -> list[Path]:
    files = sorted(path for path in folder.rglob("*") if path.suffix in (".flac", ".wav"))
    if not files:
        raise click.UsageError(f"{folder} holds no .flac or .wav file.")
    return files


def speech(folder: Path, extractor: FeatureExtractor | None = None) -> list[Array]:
    """Features of 16 kHz mono audio, computed by Lhotse."""
    extractor = extractor or Fbank()
    return [extractor.extract(*soundfile.read(f, dtype="float32")) for f in audio_files(folder)]


def shortened(arrays: Sequence[Array]) -> list[Array]:
    """The same speech, cut to 1 to 13 s: 7 s on average, and a third of them one chunk."""
    frames, random = np.concatenate(arrays), np.random.default_rng(0)
    ends = np.cumsum(random.permutation(np.linspace(100, 1300, len(frames) // 700).astype(int)))
    return np.split(frames, ends[ends < len(frames)])[:-1]


def on_grid(array: Array, tick_power: int = -5) -> Array:
    step = np.float32(2.0**tick_power)
    return np.rint(array / step) * step


def pad(arrays: Sequence[Array], dtype: type = np.float32, memory: Array | None = None) -> Array:
    """As cheaply as NumPy can: each byte is written once, to `memory` if that is given."""
    shape = len(arrays), max(map(len, arrays)), *arrays[0].shape[1:]
    batch = np.ndarray(shape, dtype, memory)
    for row, array in zip(batch, arrays, strict=True):
        row[: len(array)] = array
        row[len(array) :] = 0
    return batch


def shuffled_batches(count: int, size: int, least: int = 12) -> list[list[int]]:
    """Whole batches from as many shuffled epochs as it takes to have `least`."""
    random, batches = np.random.default_rng(0), []
    while len(batches) < least:
        order = random.permutation(max(count, size)) % count
        batches += order[: len(order) // size * size].reshape(-1, size).tolist()
    return batches


def zstd_planes_size(arrays: Sequence[Array]) -> int:
    """Chunks of byte planes at zstd's level 3, with no overhead counted."""
    compressor, size = zstandard.ZstdCompressor(level=3), 0
    for array in arrays:
        frames = 500 if array.ndim > 1 else 65_536
        for start in range(0, len(array), frames):
            values = np.frombuffer(array[start : start + frames].tobytes(), np.uint8)
            size += len(compressor.compress(values.reshape(-1, array.itemsize).T.tobytes()))
    return size


def damage(path: Path, key: str) -> None:
    """Flips a byte of the array's first chunk."""
    with path.open("r+b") as file:
        file.seek(int(key.partition(",")[0]) + 3)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 0xFF]))


class Corpus:
    def __init__(self, arrays: Sequence[Array], folder: Path, codec: str = "auto") -> None:
        self.codec = codec
        self.arrays, self.ids = arrays, [f"{n:04d}-000000-0000" for n in range(len(arrays))]
        self.values = sum(array.size for array in arrays)
        self.ours, self.theirs = folder / "ours.lca", folder / "theirs.lca"
        self.our_keys, self.their_keys = self.write_ours(), self.write_theirs(self.copies())

    def write_ours(self) -> list[str]:
        with featstore.Writer(self.ours, "w", codec=self.codec, tick_power=-5) as writer:
            return list(map(writer.write, self.ids, self.arrays))

    def write_theirs(self, copies: Sequence[Array]) -> list[str]:
        with LilcomChunkyWriter(self.theirs) as writer:
            return list(map(writer.write, self.ids, copies))

    def copies(self) -> list[Array]:
        """lilcom overwrites the arrays that it compresses."""
        return [array.copy() for array in self.arrays]

    def lhotse_read(self, number: int, start: int = 0, stop: int | None = None) -> Array:
        """With a new reader for each read, as Lhotse's manifests do."""
        return LilcomChunkyReader(self.theirs).read(self.their_keys[number], start, stop)
