"""The grid codec, relative errors and the lossless codec, each against what it would replace."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import click
import numpy as np
import zipnn
from ml_dtypes import bfloat16

import featstore
from benchmarks import formats, speed
from benchmarks.corpus import (
    STEP,
    Corpus,
    audio_argument,
    on_grid,
    pad,
    shuffled_batches,
    speech,
    zstd_planes_size,
)
from benchmarks.measure import alternate, pinned, print_machine, print_table
from benchmarks.models import features_argument, frame_errors, hidden_states
from featstore.format.layout import Array

ERROR = 0.025
SPEECH_PARTS = ("batches", "consumer", "crops", "single", "writing", "float32")
MODEL_PARTS = ("relative", "bfloat16")
Row = tuple[str, str]


class FeatstoreRelative(formats.Featstore):
    options: ClassVar = {"relative_error": ERROR}


@click.command()
@audio_argument
@features_argument
@click.option(
    "--only",
    multiple=True,
    type=click.Choice(SPEECH_PARTS + MODEL_PARTS),
    default=SPEECH_PARTS + MODEL_PARTS,
    help="Run these rows alone. Repeat it for more.",
)
@click.option("--model", "models", multiple=True, help="SmolLM2, wav2vec2, GPT-2 or Whisper alone.")
@click.option("--rounds", default=5, show_default=True)
def main(
    audio: Path, features: Path, only: Sequence[str], models: Sequence[str], rounds: int
) -> None:
    """Our own codecs on speech and hidden states.

    FEATURES is a folder with llm.safetensors and speech-encoder.safetensors.
    """
    sources = hidden_states(audio, features)
    if unknown := set(models) - set(sources):
        raise click.UsageError(f"--model is one of {', '.join(sources)}, not {min(unknown)}.")
    print_machine()
    if set(only) & set(SPEECH_PARTS):
        print_table(("Speech", "Result"), speech_rows(speech(audio), only, rounds))
    for part, title, measure in (
        ("relative", f"Hidden states at `relative_error={ERROR}`", relative),
        ("bfloat16", "Exact bfloat16", exact_bfloat16),
    ):
        if part in only:
            columns = {}
            for name in models or sources:
                arrays = sources[name]()
                with tempfile.TemporaryDirectory() as folder, pinned():
                    columns[name] = dict(measure(arrays, Path(folder), rounds))
            rows = ((row, *(column[row] for column in columns.values())) for row in columns[name])
            print_table((title, *columns), rows)


def speech_rows(arrays: Sequence[Array], only: Sequence[str], rounds: int) -> Iterator[Row]:
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as ram,
        tempfile.TemporaryDirectory() as disk,
        pinned(),
    ):
        corpus = Corpus(arrays, Path(disk), "grid")
        yield from ((name, f"{value:.2f}") for name, value in speed.sizes(corpus))
        if {"batches", "consumer"} & set(only):
            yield from grid_batches(corpus, Path(disk), only, rounds)
        for part, measure in (
            ("crops", lambda: speed.cropping(corpus, rounds)),
            ("single", lambda: speed.single_reads(corpus, rounds)),
            ("writing", lambda: speed.writing(Corpus(arrays, Path(ram), "grid"), rounds)),
        ):
            if part in only:
                name, ratio = measure()
                yield f"{name}, speed ÷ Lhotse's", f"{ratio:.1f}×"
        if "float32" in only:
            yield from exact_float32(arrays, Path(disk), rounds)


def grid_batches(corpus: Corpus, folder: Path, only: Sequence[str], rounds: int) -> Iterator[Row]:
    arrays, reader = corpus.arrays, featstore.Reader(corpus.ours)
    mapped, batches = formats.Float32Map(arrays, folder / "map"), shuffled_batches(len(arrays), 32)
    readers = {
        "lhotse": lambda batch: pad([corpus.lhotse_read(n) for n in batch]),
        "ours": lambda batch: reader.read_batch([corpus.our_keys[n] for n in batch])[0],
        "new": mapped.open(),
        "reused": mapped.open(mapped.batch_memory()),
    }

    def check(name: str, batch: Sequence[int], got: Array) -> None:
        wanted = pad([arrays[n] for n in batch])
        if name == "lhotse":
            assert got.shape == wanted.shape and np.abs(got - wanted).max() <= STEP / 2 + 1e-4
        else:
            assert_same(got, on_grid(wanted) if name == "ours" else wanted)

    for part, title, contenders in (
        ("batches", "Shuffled padded batches of 32", readers),
        (
            "consumer",
            "With a consumer that reads each batch once",
            {name: partial(consumed, read) for name, read in readers.items()},
        ),
    ):
        if part in only:
            seconds = alternate(contenders, batches, check, rounds)
            ratios = {name: f"{seconds['lhotse'] / time:.1f}×" for name, time in seconds.items()}
            yield f"{title}, speed ÷ Lhotse's", ratios["ours"]
            yield "The same, in ns a value", nanoseconds(seconds["ours"], arrays, batches)
            yield "The same from a float32 memory map, into a new batch", ratios["new"]
            yield "The same from a float32 memory map, into a reused batch", ratios["reused"]


def consumed(read: formats.Read, batch: Sequence[int]) -> Array:
    """The cheapest pass over a batch, so that its time shows where the reader left the bytes."""
    values = read(batch)
    values.max()
    return values


def exact_float32(arrays: Sequence[Array], folder: Path, rounds: int) -> Iterator[Row]:
    ours = formats.FeatstoreLossless(arrays, folder / "exact")
    contenders = {"hdf5": formats.Hdf5(arrays, folder / "hdf5").open(), "ours": ours.open()}
    batches = shuffled_batches(len(arrays), 32)
    seconds = alternate(
        contenders, batches, lambda _, b, got: assert_same(got, pad([arrays[n] for n in b])), rounds
    )
    yield "Exact float32: bits a value", bits(ours)
    yield "Its size ÷ that of zstd on byte planes", f"{ours.size() / zstd_planes_size(arrays):.3f}"
    yield "Its batches, speed ÷ plain HDF5's", f"{seconds['hdf5'] / seconds['ours']:.2f}×"
    yield "The same, in ns a value", nanoseconds(seconds["ours"], arrays, batches)


def relative(originals: Sequence[Array], folder: Path, rounds: int) -> Iterator[Row]:
    arrays, count = repeated(originals), len(originals)
    ours = FeatstoreRelative(arrays, folder / "ours")
    halves = [array.astype(bfloat16) for array in originals]
    theirs = formats.Safetensors(repeated(halves), folder / "theirs")
    reader = featstore.Reader(f"{ours.path}.lca")
    decoded = [reader.read(key) for key in ours.keys[:count]]
    errors = np.concatenate(list(map(frame_errors, decoded, originals)))
    assert errors.max() <= ERROR
    rounded = [array.astype(bfloat16) for array in decoded]

    def check(name: str, batch: Sequence[int], got: Array) -> None:
        wanted = rounded if name == "ours" else halves
        assert_same(got, pad([wanted[n % count] for n in batch], bfloat16))

    contenders = {
        "lazy": theirs.open_lazily(),
        "new": theirs.open(),
        "reused": theirs.open(theirs.batch_memory()),
        "ours": ours.open(dtype="bfloat16"),
    }
    batches = shuffled_batches(len(arrays), 32, 6)[:6]
    seconds = alternate(contenders, batches, check, rounds)
    yield "Bits a value", bits(ours)
    yield "A frame's error: mean, largest", f"{errors.mean():.2%}, {errors.max():.2%}"
    for name, title in (
        ("new", "bfloat16 batches of 32, speed ÷ safetensors', with its tensors kept mapped"),
        ("lazy", "The same, if it calls `get_tensor` for each read"),
        ("reused", "The same, if it keeps them mapped and reuses its batch"),
    ):
        yield title, f"{seconds[name] / seconds['ours']:.2f}×"
    yield "The same, in ns a value", nanoseconds(seconds["ours"], arrays, batches)


def exact_bfloat16(originals: Sequence[Array], folder: Path, rounds: int) -> Iterator[Row]:
    """We read a file and pad a batch. ZipNN only decodes from memory, and counts no index."""
    arrays = repeated([array.astype(bfloat16) for array in originals])
    ours = formats.FeatstoreLossless(arrays, folder / "ours")
    codec = zipnn.ZipNN(bytearray_dtype="bfloat16", threads=1)

    def joined(numbers: Sequence[int]) -> bytes:
        return b"".join(arrays[n].tobytes() for n in numbers)

    def compress(numbers: Sequence[int]) -> bytes:
        return bytes(codec.compress(bytearray(joined(numbers))))  # It overwrites its input.

    def check(name: str, batch: Sequence[int], got: Any) -> None:
        if name == "ours":
            assert_same(got, pad([arrays[n] for n in batch], bfloat16))
        else:
            assert b"".join(got) == joined(batch)

    batches = list(map(tuple, shuffled_batches(len(arrays), 32, 6)[:6]))
    apart, together = [compress([n]) for n in range(len(arrays))], {b: compress(b) for b in batches}
    contenders: dict[str, Callable[[Any], Any]] = {
        "apart": lambda batch: [codec.decompress(apart[n]) for n in batch],
        "together": lambda batch: [codec.decompress(together[batch])],
        "ours": ours.open(),
    }
    seconds = alternate(contenders, batches, check, rounds)
    yield "Bits a value", bits(ours)
    yield "Size ÷ ZipNN's", f"{ours.size() / sum(map(len, apart)):.3f}"
    yield "Batches of 32, speed ÷ ZipNN's decoding", f"{seconds['apart'] / seconds['ours']:.2f}×"
    yield (
        "The same, if ZipNN has each batch as one buffer",
        f"{seconds['together'] / seconds['ours']:.2f}×",
    )
    yield "The same, in ns a value", nanoseconds(seconds["ours"], arrays, batches)


def repeated(arrays: Sequence[Array]) -> list[Array]:
    """At least 40 million values, which is 80 MB as bfloat16."""
    return list(arrays) * -(-40_000_000 // sum(array.size for array in arrays))


def assert_same(got: Array, wanted: Array) -> None:
    assert got.dtype == wanted.dtype and np.array_equal(got, wanted)


def bits(stored: formats.Format) -> str:
    return f"{8 * stored.size() / stored.values:.2f}"


def nanoseconds(seconds: float, arrays: Sequence[Array], batches: Sequence[Sequence[int]]) -> str:
    return f"{1e9 * seconds / sum(arrays[n].size for batch in batches for n in batch):.2f}"
