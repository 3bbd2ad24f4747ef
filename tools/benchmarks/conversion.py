"""Conversion: every layout, a very large dataset, many embeddings, and speed against Lhotse."""

import shlex
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click
import h5py
import lhotse
import numpy as np
import pyarrow.parquet

import featstore
from benchmarks.corpus import audio_argument
from benchmarks.measure import alternate, pinned, print_machine, print_table, run_command
from benchmarks.recipes import lhotse_cuts
from featstore.format.layout import Array
from trials.layouts import LAYOUTS
from trials.oracles import read_with_its_own_library

Row = tuple[str, str]
WIDTH = 64


@click.command()
@audio_argument
@click.option(
    "--samples", type=click.Path(exists=True, path_type=Path), help="A folder of real files."
)
@click.option("--embeddings", default=5_000_000, show_default=True)
def main(audio: Path, samples: Path | None, embeddings: int) -> None:
    """Values, memory and speed of `featstore convert`."""
    print_machine()

    def rows() -> Iterator[Row]:
        for part in (
            lambda folder: layouts(folder, samples),
            lambda folder: against_copy_feats(folder, audio),
            large_dataset,
            lambda folder: many_embeddings(folder, embeddings),
        ):
            with tempfile.TemporaryDirectory() as folder:
                yield part(Path(folder))

    print_table(("What", "Result"), rows())


def assert_holds(path: Path, expected: dict[str, Array]) -> None:
    store = featstore.open(path)
    assert set(store) == set(expected)
    for id, array in expected.items():
        np.testing.assert_array_equal(store[id], array, strict=True)


def layouts(folder: Path, samples: Path | None) -> Row:
    for name, make in LAYOUTS.items():
        (folder / name).mkdir()
        case = make(folder / name)
        run_command("convert", *case.sources, *shlex.split(case.options), "-o", folder / name / "s")
        assert_holds(folder / name / "s", case.expected)
    files = sorted(samples.iterdir()) if samples else []
    for path in files:
        featstore.convert(path, folder / path.name)
        assert_holds(folder / path.name, read_with_its_own_library(path))
    return f"{len(LAYOUTS)} generated layouts and {len(files)} real files", "all values equal"


def against_copy_feats(folder: Path, audio: Path) -> Row:
    cuts = lhotse_cuts(audio, folder / "old", lhotse.ChunkedLilcomHdf5Writer)
    expected = {cut.features.storage_key: cut.load_features() for cut in cuts}

    def copy_feats(_: None) -> lhotse.CutSet:
        with lhotse.LilcomChunkyWriter(folder / "copy") as writer:
            return cuts.copy_feats(writer)

    def check(name: str, _: None, result: lhotse.CutSet) -> None:
        if name == "ours":
            assert_holds(folder / "store", expected)
        else:
            for cut, array in zip(result, expected.values(), strict=True):
                assert np.abs(cut.load_features() - array).max() < 0.016

    contenders = {
        "lhotse": copy_feats,
        "ours": lambda _: featstore.convert(folder / "old.h5", folder / "store"),
    }
    with pinned():
        seconds = alternate(
            contenders, [None], check, 15, lambda _: shutil.rmtree(folder / "store", True)
        )
    ratio = seconds["lhotse"] / seconds["ours"]
    return (
        "`chunked_lilcom_hdf5`, read-back included, one core",
        f"{ratio:.1f}× Lhotse's `copy_feats`",
    )


def large_dataset(folder: Path) -> Row:
    block, peaks = np.random.default_rng(0).standard_normal((31_250, 80), np.float32), []
    for blocks in (100, 10):
        with h5py.File(folder / "large.h5", "w") as file:
            dataset = file.create_dataset("x", (blocks * len(block), 80), np.float32)
            for number in range(blocks):
                dataset[number * len(block) : (number + 1) * len(block)] = block + number
        peaks.append(run_command("convert", folder / "large.h5", "-o", folder / str(blocks))[1])
        store = featstore.open(folder / str(blocks))
        for number in range(blocks):
            got = store.read("x", number * len(block), (number + 1) * len(block))
            assert np.array_equal(got, block + number)
    return "One 1 GB dataset", f"peak {peaks[0]:.0f} MB; {peaks[1]:.0f} MB at a tenth of the size"


def many_embeddings(folder: Path, count: int) -> Row:
    (folder / "dump").mkdir()
    each = count // 5

    def vectors(part: int) -> Array:
        return np.random.default_rng(part).standard_normal((each, WIDTH), np.float32).astype("f2")

    for part in range(5):
        ids = [f"{number:012d}" for number in range(part * each, (part + 1) * each)]
        table = pyarrow.table(
            {"key": ids, "width": np.arange(each), "caption": [id * 9 for id in ids]}
        )
        pyarrow.parquet.write_table(table, folder / "dump" / f"metadata_{part}.parquet")
        np.save(folder / "dump" / f"emb_{part}.npy", vectors(part))
    options = "--id-column", "key", "--attr-column", "width", "-j", 2
    seconds, peak = run_command("convert", folder / "dump", "-o", folder / "store", *options)
    store, rows = featstore.open(folder / "store"), np.arange(0, each, 97)
    assert len(store) == 5 * each
    for part in range(5):
        ids = [f"{number:012d}" for number in rows + part * each]
        assert np.array_equal(store.read_batch(ids)[0], vectors(part)[rows])
        assert store.info(ids[-1]).attrs == {"width": rows[-1]}
    return (
        f"{count:,} embeddings with parquet metadata, two jobs",
        f"peak {peak:.0f} MB, {seconds:.0f} s",
    )
