"""Other kinds of data than log-mel features, so that the kernel is not tuned to one."""

import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click
import lhotse
import numpy as np
import zstandard

import featstore
from benchmarks import models
from benchmarks.corpus import (
    audio_argument,
    on_grid,
    pad,
    shuffled_batches,
    speech,
    zstd_planes_size,
)
from benchmarks.measure import alternate, pinned, print_machine, print_table
from featstore.format.layout import Array

PARTS = ("lhotse", "sizes", "slices")


@click.command()
@audio_argument
@click.option("--only", multiple=True, type=click.Choice(PARTS), default=PARTS)
def main(audio: Path, only: Sequence[str]) -> None:
    """Model outputs, MFCCs, sparse rows and ids: against Lhotse, and codec against codec."""
    print_machine()
    # One column of wav2vec 2.0 is nearly constant, which says nothing about size or speed.
    warnings.simplefilter("ignore", featstore.PrecisionWarning)
    if "slices" in only:
        header = "Slices by id", "100 chunks, µs", "100,000 chunks, µs", "Ratio"
        print_table(header, ((codec, *slices(codec)) for codec in ("grid", "lossless", "lilcom")))
    if set(only) == {"slices"}:
        return
    outputs = models.wav2vec2_outputs(audio)
    codes = [
        np.ptp(o.reshape(len(o), 8, -1), axis=2).argsort(0).argsort(0).astype("i2") for o in outputs
    ]
    normalised = [(a - a.mean(0)) / a.std(0) for a in speech(audio)]
    vectors = list(np.concatenate(outputs)[::2])
    floats = {
        "768-wide wav2vec 2.0 outputs, `tick_power` -7": (outputs, -7),
        "13 MFCCs": (speech(audio, lhotse.Mfcc()), -5),
        "Normalised log-mel": (normalised, -5),
    }
    if "lhotse" in only:
        kinds = {
            **{name: (*kind, 32) for name, kind in floats.items()},
            "Single 768-wide vectors, `tick_power` -7, batches of 256": (vectors, -7, 256),
            "8 int16 codes a frame, lossless, against `numpy_hdf5`": (codes, 0, 32),
        }
        header = "Data", "Bits a value", "Size ÷ Lhotse's", "Batch speed ÷ Lhotse's"
        print_table(header, ((name, *compare(*kind)) for name, kind in kinds.items()))
    if "sizes" in only:
        floats["Single 768-wide vectors, `tick_power` -7"] = vectors, -7
        print_sizes(floats, codes)


def print_sizes(floats: dict[str, tuple[list[Array], int]], codes: list[Array]) -> None:
    latents, states, tokens = (
        models.resnet_activations(),
        models.gpt2_states(),
        models.gpt2_tokens(),
    )
    sparse = {
        "Sparse rows: the 32 largest of 768 values": [keep_largest(s, 32) for s in states],
        "Sparse rows: counts of 50,257 tokens": [
            np.float32([np.bincount(ids, minlength=50_257) for ids in tokens])
        ],
    }
    floats = floats | {
        "Latents of (256, 56, 56)": (latents, -5),
        "The same after a ReLU": ([np.maximum(a, 0) for a in latents], -5),
        "Latents of (4, 56, 56)": ([a[4 * n : 4 * n + 4] for n, a in enumerate(latents)], -5),
        **{name: (arrays, -5) for name, arrays in sparse.items()},
    }
    header = "Data", "lilcom, bits a value", "grid, bits a value", "grid ÷ lilcom"
    print_table(header, ((name, *rounded_sizes(*kind)) for name, kind in floats.items()))
    exact = {
        "Token ids, int64, one array for each page": tokens,
        "The same as int32": [ids.astype(np.int32) for ids in tokens],
        "The same as one uint16 array": [np.concatenate(tokens).astype(np.uint16)],
        "8 int16 codes a frame": codes,
        **sparse,
    }
    header = "Data", "zstd on byte planes, bits a value", "Lossless, bits a value", "Ratio"
    print_table(header, ((name, *exact_sizes(arrays)) for name, arrays in exact.items()))


def keep_largest(rows: Array, count: int) -> Array:
    return np.where(rows >= np.partition(rows, -count)[:, -count, None], rows, np.float32(0))


def rounded_sizes(arrays: Sequence[Array], tick_power: int) -> Iterator[str]:
    wanted = [on_grid(array, tick_power) for array in arrays]
    sizes = [
        stored_size(arrays, wanted, codec=codec, tick_power=tick_power)
        for codec in ("lilcom", "grid")
    ]
    return size_cells(arrays, *sizes)


def exact_sizes(arrays: Sequence[Array]) -> Iterator[str]:
    """zstd's chunks get the overhead of an archive that holds an empty array under each id."""
    empty = [array[:0] for array in arrays]
    theirs = zstd_planes_size(arrays) + stored_size(empty, empty, codec="lossless")
    theirs -= len(arrays) * len(zstandard.compress(b""))
    return size_cells(arrays, theirs, stored_size(arrays, arrays, codec="lossless"))


def size_cells(arrays: Sequence[Array], theirs: int, ours: int) -> Iterator[str]:
    values = sum(array.size for array in arrays)
    yield from (f"{8 * size / values:#.3g}" for size in (theirs, ours))
    yield f"{ours / theirs:.3f}"


def stored_size(arrays: Sequence[Array], wanted: Sequence[Array], **options: Any) -> int:
    with tempfile.TemporaryDirectory() as folder:
        with featstore.Writer(f"{folder}/data", **options) as writer:
            keys = [writer.write(str(n), array) for n, array in enumerate(arrays)]
        with featstore.Reader(writer.path) as reader:
            assert all(map(np.array_equal, map(reader.read, keys), wanted))
        return Path(writer.path).stat().st_size


def slices(codec: str) -> tuple[str, ...]:
    """Reads 16 frames at a random place, from records whose chunks are 16 frames of 8 values."""
    random = np.random.default_rng(0)
    frames = on_grid(random.standard_normal((16 * 100_000, 8), np.float32), -5)
    lengths = {"few": 16 * 100, "many": len(frames)}

    def span(name: str, share: float) -> tuple[int, int]:
        start = int(share * (lengths[name] - 16))
        return start, start + 16

    def check(name: str, share: float, got: Array) -> None:
        assert np.array_equal(got, frames[slice(*span(name, share))])

    with tempfile.TemporaryDirectory() as folder, pinned():
        step = {} if codec == "lossless" else {"tick_power": -5}
        with featstore.Writer(f"{folder}/data", codec=codec, chunk_frames=16, **step) as writer:
            for name, length in lengths.items():
                writer.write(name, frames[:length])
        store, shares = featstore.open(writer.path), random.random(200).tolist()
        contenders = {n: lambda share, n=n: store.read(n, *span(n, share)) for n in lengths}
        seconds = alternate(contenders, shares, check, 9)
    times = (f"{1e6 * time / len(shares):.0f}" for time in seconds.values())
    return *times, f"{seconds['many'] / seconds['few']:.2f}×"


def compare(arrays: Sequence[Array], tick_power: int, size: int) -> tuple[str, ...]:
    is_lossy = arrays[0].dtype.kind == "f"
    their_writer = lhotse.LilcomChunkyWriter if is_lossy else lhotse.NumpyHdf5Writer
    their_reader = lhotse.LilcomChunkyReader if is_lossy else lhotse.NumpyHdf5Reader
    with tempfile.TemporaryDirectory() as folder, pinned():
        with (
            featstore.Writer(f"{folder}/ours", tick_power=tick_power) as ours,
            their_writer(f"{folder}/theirs", tick_power=tick_power) as theirs,
        ):
            keys = [
                (ours.write(str(n), a), theirs.write(str(n), a.copy()))
                for n, a in enumerate(arrays)
            ]
        reader, path = featstore.Reader(ours.path), theirs.storage_path

        def check(name: str, batch: Sequence[int], got: Array) -> None:
            expected = pad([arrays[n] for n in batch], got.dtype)
            if name == "lhotse" and is_lossy:
                assert np.abs(got - expected).max() <= 2.0 ** (tick_power - 1) + 1e-4
            else:
                assert np.array_equal(got, on_grid(expected, tick_power) if is_lossy else expected)

        contenders = {
            "lhotse": lambda b: pad(
                [their_reader(path).read(keys[n][1]) for n in b], arrays[0].dtype
            ),
            "ours": lambda b: reader.read_batch([keys[n][0] for n in b])[0],
        }
        seconds = alternate(contenders, shuffled_batches(len(arrays), size, 4), check)
        sizes = Path(ours.path).stat().st_size, Path(path).stat().st_size
    bits = 8 * sizes[0] / sum(array.size for array in arrays)
    return (
        f"{bits:.1f}",
        f"{sizes[0] / sizes[1]:.2f}",
        f"{seconds['lhotse'] / seconds['ours']:.1f}×",
    )
