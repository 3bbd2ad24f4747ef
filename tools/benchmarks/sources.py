"""Grouped HDF5, tables and tensor files as sources: memory, and windows beside h5py's."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet

import featstore
from benchmarks.measure import (
    alternate,
    in_fresh_process,
    pinned,
    print_machine,
    print_table,
    run_command,
)
from featstore.format.layout import Array

WIDTH, STEPS, WINDOW, BATCH = 768, 150, 10, 32
FIELDS = ("actions", "obs/joints", "obs/image")


@click.group()
def main() -> None:
    """Sources that have several fields."""
    print_machine()


@main.command()
@click.option("--megabytes", default=1000, show_default=True)
def memory(megabytes: int) -> None:
    """The peak of all the command's processes (PSS), with each library's default settings."""

    def rows() -> Iterator[tuple[str, str, str]]:
        for kind, (_, flags) in WRITERS.items():
            with tempfile.TemporaryDirectory() as name:
                source, store = Path(name) / "source", Path(name) / "store"
                last = in_fresh_process(write, kind, source, megabytes)
                seconds, peak = run_command("convert", source, "-o", store, *flags)
                found = featstore.open(store)
                found = found.field("x") if found.fields else found
                assert np.array_equal(np.atleast_2d(found[found.ids[-1]])[-1], last)
                shutil.rmtree(store)
            yield kind, f"{seconds:.0f}", f"{peak:.0f}"

    print_table(("Source", "Seconds", "Peak, MB"), rows())


def write(kind: str, path: Path, megabytes: int) -> Array:
    matrix = np.random.default_rng(0).random((megabytes * 10**6 // (4 * WIDTH), WIDTH), np.float32)
    WRITERS[kind][0](matrix, path)
    return matrix[-1]


def as_table(matrix: Array) -> Any:
    return pa.table(
        {"x": pa.FixedSizeListArray.from_arrays(matrix.ravel(), WIDTH), "n": np.arange(len(matrix))}
    )


def write_groups(matrix: Array, path: Path) -> None:
    with h5py.File(path, "w") as file:
        for number, part in enumerate(np.array_split(matrix, 500)):
            file[f"data/{number:03d}/x"], file[f"data/{number:03d}/n"] = part, number


def write_stream(matrix: Array, path: Path) -> None:
    with pa.ipc.new_stream(str(path), (table := as_table(matrix)).schema) as writer:
        writer.write_table(table)


def write_safetensors(matrix: Array, path: Path) -> None:
    from safetensors.numpy import save_file

    save_file({"x": matrix}, path)


def write_pt(matrix: Array, path: Path) -> None:
    import torch

    torch.save(torch.from_numpy(matrix), path)


WRITERS: dict[str, tuple[Callable[[Array, Path], None], list[str]]] = {
    "Grouped HDF5": (write_groups, ["--samples", "data/*"]),
    "Parquet, one row group": (lambda m, at: pyarrow.parquet.write_table(as_table(m), at), []),
    "Arrow, one batch": (write_stream, []),
    "Feather, compressed in batches of 65,536": (
        lambda m, at: pyarrow.feather.write_feather(as_table(m), at),
        [],
    ),
    "safetensors": (write_safetensors, []),
    "PyTorch, which is mapped": (write_pt, ["--trust-pt"]),
}


@main.command()
def windows() -> None:
    """Aligned windows of 10 frames over three fields, in batches of 32, on one core."""
    header = "The source", "h5py, ms", "featstore, ms", "Speed", "Size"
    with tempfile.TemporaryDirectory() as name, pinned():
        print_table(header, (compare(Path(name) / str(how), how) for how in (None, "gzip")))


def write_demos(path: Path, compression: str | None) -> None:
    """As robomimic lays them out. The camera pans over a photograph at 84 by 84, with noise."""
    from matplotlib import cbook, image

    photo, random = (
        image.imread(cbook.get_sample_data("grace_hopper.jpg"))[::2, ::2],
        np.random.default_rng(0),
    )
    with h5py.File(path, "w") as file:
        for number in range(100):
            demo = file.create_group(f"data/demo_{number}")
            corners = np.linspace(*random.integers(0, 170, (2, 2)), STEPS).astype(int)
            frames = np.stack([photo[y : y + 84, x : x + 84] for y, x in corners])
            frames = np.clip(frames + random.normal(0, 1, frames.shape), 0, 255).astype(np.uint8)
            demo.create_dataset("obs/image", data=frames, compression=compression)
            for field in ("actions", "obs/joints", "states"):
                demo[field] = random.normal(0, 0.01, (STEPS, 7)).cumsum(axis=0)
            demo.attrs["num_samples"] = STEPS


def compare(folder: Path, compression: str | None) -> tuple[str, ...]:
    folder.mkdir()
    write_demos(source := folder / "demos.hdf5", compression)
    report = featstore.convert(source, folder / "store", samples="data/*")
    store, random = featstore.open(folder / "store"), np.random.default_rng(0)
    ids, crop = list(store.ids), dict.fromkeys(FIELDS, WINDOW)
    plans = [
        (seed, random.integers(0, len(ids), BATCH)) for seed in range(3 if compression else 30)
    ]
    with h5py.File(source) as file:

        def ours(plan: Any) -> Any:
            return store.take(plan[1], fields=FIELDS, crop=crop, seed=plan[0])

        def place_of(id: str, actions: Array) -> int:
            return int(np.flatnonzero((file[id]["actions"][()] == actions[0]).all(axis=1))[0])

        places = {p[0]: list(map(place_of, ours(p)["ids"], ours(p)["actions"])) for p in plans}

        def theirs(plan: Any) -> Any:
            """As robomimic's loader reads them, but only the window's frames."""
            pairs = [(ids[n], at) for n, at in zip(plan[1], places[plan[0]], strict=True)]
            return {
                f: np.stack([file[f"{id}/{f}"][at : at + WINDOW] for id, at in pairs])
                for f in FIELDS
            }

        def check(name: str, plan: Any, batch: Any) -> None:
            assert all(np.array_equal(batch[f], values) for f, values in theirs(plan).items())

        took = alternate({"h5py": theirs, "ours": ours}, plans, check)
    times = (f"{1e3 * seconds / len(plans):.1f}" for seconds in took.values())
    size = f"{report.stored_bytes / source.stat().st_size:.2f}"
    return compression or "Uncompressed", *times, f"{took['h5py'] / took['ours']:.2f}×", size
