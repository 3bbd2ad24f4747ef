"""Migrating a manifest of a million cuts."""

import gzip
import json
import tempfile
from itertools import islice
from pathlib import Path

import click
import lilcom
import numpy as np

import featstore
from benchmarks.measure import print_machine, print_table, run_command

CHUNKS = [lilcom.compress(np.full((10, 8), n, np.float32), tick_power=-5) for n in range(97)]


@click.command()
@click.option("--cuts", default=1_000_000, show_default=True)
@click.option("-j", "--jobs", default=2, show_default=True)
def main(cuts: int, jobs: int) -> None:
    """Time and memory to migrate many cuts, each with a small array of its own."""
    print_machine()
    results = {count: migrate(count, jobs) for count in (cuts // 10, cuts)}
    tenth = results[cuts // 10][0]
    rows = (
        (f"{count:,}", f"{seconds:.0f} s ({seconds / tenth:.1f}×)", f"{peak:.0f} MB")
        for count, (seconds, peak) in results.items()
    )
    print_table(("Cuts", f"Time with {jobs} jobs", "Peak memory"), rows)


def migrate(count: int, jobs: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_manifest(folder, count)
        result = run_command("convert", folder / "cuts.jsonl.gz", "-o", folder / "new", "-j", jobs)
        with gzip.open(folder / "new" / "cuts.jsonl.gz", "rt") as lines:
            checked = 0
            while page := [json.loads(line)["features"] for line in islice(lines, 970)]:
                batch, _ = featstore.read_batch((f["storage_path"], f["storage_key"]) for f in page)
                expected = np.stack(list(map(lilcom.decompress, CHUNKS)))
                assert np.array_equal(batch, expected[np.arange(len(page)) % len(CHUNKS)])
                checked += len(page)
        assert checked == count
    return result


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
