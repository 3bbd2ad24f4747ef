"""Migrating a manifest of a million cuts."""

import gzip
import json
import os
import shutil
import tempfile
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import click
import lilcom
import numpy as np

import featstore
from benchmarks.measure import pinned, print_machine, print_table, run_command
from benchmarks.release_1 import release_1

CHUNKS = [lilcom.compress(np.full((10, 8), n, np.float32), tick_power=-5) for n in range(97)]


class Run(NamedTuple):
    seconds: float
    processor_seconds: float
    megabytes: float


@click.command()
@click.option("--cuts", default=1_000_000, show_default=True)
@click.option("-j", "--jobs", default=1, show_default=True, help="And as many cores.")
def main(cuts: int, jobs: int) -> None:
    """Time and memory to migrate many cuts, each with a small array, beside release 1."""
    print_machine()
    header = "Cuts", "Release 1", "Now", "Speed ÷ release 1", "The same by processor time"
    print_table(header, (compare(count, jobs) for count in (cuts // 10, cuts)))


def compare(count: int, jobs: int) -> tuple[str, ...]:
    baseline = release_1()
    with tempfile.TemporaryDirectory() as name, pinned(jobs):
        folder = Path(name)
        write_manifest(folder, count)
        old, new = (migrate(folder, jobs, package) for package in (baseline, None))
    return (
        f"{count:,}",
        *(f"{run.seconds:.1f} s, peak {run.megabytes:.0f} MB" for run in (old, new)),
        f"{old.seconds / new.seconds:.1f}×",
        f"{old.processor_seconds / new.processor_seconds:.1f}×",
    )


def migrate(folder: Path, jobs: int, package: Path | None) -> Run:
    source, store = folder / "cuts.jsonl.gz", folder / "new"
    before = sum(os.times()[2:4])
    seconds, peak = run_command("convert", source, "-o", store, "-j", jobs, package=package)
    run = Run(seconds, sum(os.times()[2:4]) - before, peak)
    check(source, store / source.name)
    shutil.rmtree(store)
    return run


def check(source: Path, migrated: Path) -> None:
    """Each cut has its values, and differs only in where they are."""
    expected = np.stack(list(map(lilcom.decompress, CHUNKS)))
    with gzip.open(source, "rt") as old, gzip.open(migrated, "rt") as new:
        pairs = zip(map(json.loads, old), map(json.loads, new), strict=True)
        while page := list(islice(pairs, 10 * len(CHUNKS))):
            places = [(take_place(before), take_place(after))[1] for before, after in page]
            assert all(before == after for before, after in page)
            assert all(Path(path).parent == migrated.parent for path in {at for at, _ in places})
            batch, _ = featstore.read_batch(places)
            assert np.array_equal(batch, expected[np.arange(len(page)) % len(CHUNKS)])


def take_place(cut: dict[str, Any]) -> tuple[str, str]:
    return cut["features"].pop("storage_path"), cut["features"].pop("storage_key")


def write_manifest(folder: Path, count: int) -> None:
    with (
        open(folder / "feats.lca", "wb") as archive,
        gzip.open(folder / "cuts.jsonl.gz", "wt", 1) as manifest,
    ):
        for number in range(count):
            id, key = (
                f"recording-{number:09d}",
                f"{archive.tell()},{archive.write(CHUNKS[number % len(CHUNKS)])}",
            )
            span = {"start": 0, "duration": 0.1}
            features = {"type": "kaldi-fbank", "num_frames": 10, "num_features": 8, **span}
            features |= {"frame_shift": 0.01, "sampling_rate": 16_000, "storage_key": key}
            features |= {"storage_type": "lilcom_chunky", "storage_path": archive.name}
            supervision = {"id": id, "recording_id": id, "text": "SOME WORDS " * 9, **span}
            cut = {"id": id, **span, "channel": 0, "supervisions": [supervision], "type": "MonoCut"}
            manifest.write(json.dumps(cut | {"features": features}) + "\n")
