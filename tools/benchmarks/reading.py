"""The headline reads: hidden states against a memory map, speech, and exact bfloat16."""

import os
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click
import numpy as np
import openzl.ext as zl
import zipnn
from ml_dtypes import bfloat16

import featstore
from benchmarks.corpus import STEP, Corpus, audio_argument, on_grid, pad, shuffled_batches, speech
from benchmarks.measure import alternate, pinned, print_machine, print_table
from benchmarks.models import features_argument, frame_errors, hidden_states
from featstore.format.layout import Array

ERROR, TOKENS = 0.025, 8192
PARTS = "states", "speech", "exact"
Row = tuple[str, str]


@click.command()
@audio_argument
@features_argument
@click.option("--only", multiple=True, type=click.Choice(PARTS), default=PARTS)
@click.option("--gigabytes", default=1.0, show_default=True, help="Of each model's bfloat16.")
@click.option("--rounds", default=5, show_default=True)
def main(audio: Path, features: Path, only: Sequence[str], gigabytes: float, rounds: int) -> None:
    """Reading against a memory map, Lhotse, ZipNN and OpenZL.

    FEATURES is a folder with llm.safetensors. The temporary folder must be on a disk.
    """
    print_machine()
    sources = hidden_states(audio, features)
    models = {name: [a.astype(bfloat16) for a in sources[name]()] for name in ("SmolLM2", "GPT-2")}

    def print_columns(title: str, measure: Callable[[list[Array], Path], Iterator[Row]]) -> None:
        columns = []
        for arrays in models.values():
            with tempfile.TemporaryDirectory() as folder:
                columns.append(dict(measure(arrays, Path(folder))))
        print_table((title, *models), ((row, *(c[row] for c in columns)) for row in columns[0]))

    if "states" in only:
        print_columns(
            f"Hidden states at `relative_error={ERROR}`",
            lambda arrays, folder: state_rows(arrays, folder, gigabytes, rounds),
        )
    if "exact" in only:
        print_columns("Exact bfloat16", lambda arrays, folder: exact_rows(arrays, folder, rounds))
    if "speech" in only:
        with tempfile.TemporaryDirectory() as folder:
            print_table(("Speech", "Result"), speech_rows(speech(audio), Path(folder), rounds))


class MemoryMap:
    """Uncompressed states in one file, which are copied into a batch that is reused."""

    def __init__(self, arrays: Sequence[Array], path: Path) -> None:
        np.save(path, np.concatenate(arrays).view(np.uint16))
        ends = np.cumsum(list(map(len, arrays))).tolist()
        self.path, self.spans = path, list(map(slice, [0, *ends], ends))
        self.memory = [np.empty(TOKENS * arrays[0].shape[1], np.uint16) for _ in range(2)]
        self.frames: Array | None = None  # mapped from the first read until `evict`

    def evict(self) -> None:
        self.frames = None
        evict(self.path)

    def read(self, batches: Sequence[Sequence[int]], thread: int = 0) -> Array:
        """Returns the last batch."""
        if self.frames is None:
            self.frames = np.asarray(np.load(self.path, mmap_mode="r"))
        for batch in batches:
            values = pad(
                [self.frames[self.spans[n]] for n in batch], np.uint16, self.memory[thread]
            )
        return values.view(bfloat16)

    def read_on_two_threads(self, batches: Sequence[Sequence[int]]) -> Array:
        half = len(batches) // 2
        with ThreadPoolExecutor(1) as pool:
            first = pool.submit(self.read, batches[:half], 1)
            last = self.read(batches[half:])
            first.result()
        return last


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def state_rows(
    originals: list[Array], folder: Path, gigabytes: float, rounds: int
) -> Iterator[Row]:
    arrays = originals * round(gigabytes * 1e9 / sum(array.nbytes for array in originals))
    path, values = folder / "ours.lca", sum(array.size for array in arrays)
    with featstore.Writer(path, relative_error=ERROR) as writer:
        for number, array in enumerate(arrays):
            writer.write(f"{number:08d}", array)
    store, mapped = featstore.open(path), MemoryMap(arrays, folder / "map.npy")
    batches = list(featstore.BatchSampler(store.lengths, max_frames=TOKENS))
    decoded = [store[id] for id in store.ids[: len(originals)]]
    assert np.concatenate(list(map(frame_errors, decoded, originals))).max() <= ERROR
    wanted = {
        name: pad([source[n % len(source)].astype(bfloat16) for n in batches[-1]], bfloat16)
        for name, source in (("ours", decoded), ("map", originals))
    }

    def ours(**options: Any) -> Array:
        last: Array = deque(store.batches(batches, dtype="bfloat16", **options), 1)[0].features
        return last

    def check(name: str, _: None, got: Array) -> None:
        assert np.array_equal(got, wanted[name.split()[0]])

    def forget(name: str) -> None:
        evict(path) if name.startswith("ours") else mapped.evict()

    contenders: dict[str, Callable[[Any], Array]] = {
        "ours": lambda _: ours(),
        "ours on one thread": lambda _: ours(threads=1),
        "map": lambda _: mapped.read(batches),
        "map on two threads": lambda _: mapped.read_on_two_threads(batches),
    }
    yield "Bits a value", f"{8 * path.stat().st_size / values:.2f}"
    # Linux caches what was just written in larger pieces, which are quicker to copy from.
    for title, before in (
        ("From the page cache, just after writing", None),
        ("From disk", forget),
        ("From the page cache, in a later epoch", None),
    ):
        with pinned(2):
            seconds = alternate(contenders, [None], check, rounds, before)
        ratios = (seconds[name] / seconds["ours"] for name in ("map", "map on two threads"))
        yield f"{title}: speed ÷ the map's, and ÷ its two threads'", times(*ratios)
        each = ", ".join(f"{1e9 * time / values:.2f}" for time in seconds.values())
        yield f"{title}, in ns a value: ours; `threads=1`; the map; its two threads", each


def exact_rows(originals: list[Array], folder: Path, rounds: int) -> Iterator[Row]:
    """We find an array by its id, read it and check it. The others only decode from memory."""
    arrays = originals * -(-40_000_000 // sum(array.size for array in originals))
    ids = [f"{number:08d}" for number in range(len(arrays))]
    with featstore.Writer(folder / "ours.lca", codec="lossless") as writer:
        for id, array in zip(ids, arrays, strict=True):
            writer.write(id, array)
    store, copies = featstore.open(folder / "ours.lca"), len(arrays) // len(originals)
    codec, context = zipnn.ZipNN(bytearray_dtype="bfloat16", threads=1), zl.DCtx()
    zipped = [bytes(codec.compress(bytearray(array.tobytes()))) for array in originals]
    frames = list(map(openzl_frame, originals))
    zipped, frames = ([bytes(bytearray(one)) for one in each * copies] for each in (zipped, frames))
    contenders: dict[str, Callable[[Any], Any]] = {
        "ours": lambda n: store[ids[n]],
        "ZipNN": lambda n: codec.decompress(zipped[n]),
        "OpenZL": lambda n: context.decompress(frames[n])[0].content.as_nparray(),
    }

    def check(name: str, number: int, got: Any) -> None:
        assert (got.tobytes() if name == "ours" else bytes(got)) == arrays[number].tobytes()

    order = np.random.default_rng(0).permutation(len(arrays)).tolist()
    with pinned():
        seconds = alternate(contenders, order, check, rounds)
    size = (folder / "ours.lca").stat().st_size
    for name, blobs in (("ZipNN", zipped), ("OpenZL", frames)):
        yield f"Single arrays, speed ÷ {name}'s", times(seconds[name] / seconds["ours"])
        yield f"Size ÷ {name}'s", f"{size / sum(map(len, blobs)):.3f}"
    yield "Ours, in ns a value", f"{1e9 * seconds['ours'] / sum(a.size for a in arrays):.2f}"


def openzl_frame(array: Array) -> bytes:
    """OpenZL's recipe for bfloat16: signs and fractions as they are, and exponents by Huffman."""
    compressor, context = zl.Compressor(), zl.CCtx()
    graph = zl.nodes.BFloat16Deconstruct()(
        compressor, sign_frac=zl.graphs.Store(), exponent=zl.graphs.Huffman()
    )
    compressor.select_starting_graph(graph)
    context.ref_compressor(compressor)
    context.set_parameter(zl.CParam.FormatVersion, zl.MAX_FORMAT_VERSION)
    return bytes(context.compress([zl.Input(zl.Type.Numeric, array.view(np.uint16).ravel())]))


def speech_rows(arrays: Sequence[Array], folder: Path, rounds: int) -> Iterator[Row]:
    corpus = Corpus(arrays, folder, "grid")
    reader, batches = featstore.Reader(corpus.ours), shuffled_batches(len(arrays), 32)
    contenders = {
        "lhotse": lambda batch: pad([corpus.lhotse_read(n) for n in batch]),
        "ours": lambda batch: reader.read_batch([corpus.our_keys[n] for n in batch])[0],
    }

    def check(name: str, batch: Sequence[int], got: Array) -> None:
        wanted = pad([arrays[n] for n in batch])
        assert np.abs(got - wanted).max() <= STEP / 2 + 1e-4
        assert name != "ours" or np.array_equal(got, on_grid(wanted))

    with pinned():
        seconds = alternate(contenders, batches, check, rounds)
    values = sum(arrays[n].size for batch in batches for n in batch)
    yield "Grid's batches of 32, speed ÷ Lhotse's", times(seconds["lhotse"] / seconds["ours"])
    yield "Ours, in ns a value", f"{1e9 * seconds['ours'] / values:.2f}"


def times(*ratios: float) -> str:
    return ", ".join(f"{ratio:.2f}×" for ratio in ratios)
