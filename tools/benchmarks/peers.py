"""Shuffled padded batches of 32 from every format: warm, at ten times the data, and cold."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np

from benchmarks.corpus import audio_argument, pad, shuffled_batches, speech
from benchmarks.formats import FORMATS, Featstore, Format, LilcomChunky, Read
from benchmarks.measure import alternate, pinned, print_machine, print_table
from featstore.format.layout import Array

# Where each label goes, in points, so that neighbours do not collide.
_LABEL_SHIFTS = {
    "float16 memory map": (8, 4),
    "One `.npy` for each array": (-8, -7),
    "Plain HDF5": (-8, -8),
    "Lance": (8, -3),
    "Zarr 3": (-8, -5),
}


@click.command()
@audio_argument
@click.option("--plot", type=click.Path(), default="peers.png", show_default=True)
def main(audio: Path, plot: str) -> None:
    """Size and speed against other formats."""
    print_machine()
    arrays, columns, errors = speech(audio), [], {}
    for copies in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            data = arrays * copies
            formats = {kind.name: kind(data, Path(folder) / kind.__name__) for kind in FORMATS}
            values = sum(array.size for array in data)
            if copies == 1:
                bits = {
                    n: 8 * sum(p.stat().st_size for p in f.files()) / values
                    for n, f in formats.items()
                }
            os.sync()
            with pinned():
                for is_cold in (False, True)[: 1 + (copies > 1)]:
                    columns.append(speeds(formats, data, is_cold, errors))
    header = "Storage", "Bits a value", "Largest error", "Warm", "Warm, ten times the data", "Cold"
    rows = (
        (name, f"{bits[name]:.1f}", f"{errors[name]:.2g}", *(f"{c[name]:.1f}×" for c in columns))
        for name in bits
    )
    print_table(header, rows)
    draw(bits, columns[0], plot)


def speeds(
    formats: dict[str, Format], arrays: Sequence[Array], is_cold: bool, errors: dict[str, float]
) -> dict[str, float]:
    """Each format's speed over Lhotse's. A cold round reads no array twice."""
    readers: dict[str, Read] = {}

    def prepare(name: str) -> None:
        if is_cold:
            readers.pop(name, None)  # A mapped page cannot be dropped.
            for path in formats[name].files():
                with open(path, "rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if name not in readers:
            readers[name] = formats[name].open()

    def check(name: str, batch: Sequence[int], got: Array) -> None:
        error = float(np.abs(got - pad([arrays[n] for n in batch])).max())
        assert error <= formats[name].tolerance and got.dtype == np.float32
        errors[name] = max(errors.get(name, 0), error)

    contenders = {name: lambda batch, name=name: readers[name](batch) for name in formats}
    batches = shuffled_batches(len(arrays), 32)[: 12 if is_cold else None]
    seconds = alternate(contenders, batches, check, 3 if len(batches) > 12 else 5, prepare)
    return {name: seconds[LilcomChunky.name] / time for name, time in seconds.items()}


def draw(bits: dict[str, float], speed: dict[str, float], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for name in bits:
        is_ours = name == Featstore.name
        point, shift = (
            (bits[name], speed[name]),
            _LABEL_SHIFTS.get(name, (8 if bits[name] < 25 else -8, -3)),
        )
        axes.scatter(*point, 70 if is_ours else 30, "C3" if is_ours else "0.4")
        style = {"weight": "bold" if is_ours else None, "ha": "left" if shift[0] > 0 else "right"}
        axes.annotate(
            name.replace("`", ""), point, shift, textcoords="offset points", size=9, **style
        )
    axes.set(xlabel="Bits a value (smaller is better)", ylabel="Speed ÷ Lhotse's lilcom_chunky")
    axes.set(
        title="Shuffled padded batches of speech, one core, warm cache", xlim=(0, 37), yscale="log"
    )
    axes.set_yticks([1, 2, 5, 10, 20], ["1×", "2×", "5×", "10×", "20×"])
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
