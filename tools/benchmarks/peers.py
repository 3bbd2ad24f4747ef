"""Shuffled padded batches of 32 from every format: warm, at ten times the data, and cold."""

import math
import os
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import click
import numpy as np

from benchmarks.corpus import audio_argument, pad, shuffled_batches, speech
from benchmarks.formats import FORMATS, Format, LilcomChunky, Read
from benchmarks.measure import alternate, pinned, print_machine, print_table
from featstore.format.layout import Array

# Points below each number of bits have their labels in one column, in the space beside them.
_LABEL_PLACES = {7.8: 5.8, 12: 10.3, 27.5: 15, math.inf: 33.3}


@click.command()
@audio_argument
@click.option("--plot", type=click.Path(), default="peers.png", show_default=True)
@click.option("--quick", is_flag=True, help="Only the first column of speeds.")
def main(audio: Path, plot: str, quick: bool) -> None:
    """Size and speed against other formats."""
    print_machine()
    arrays, columns, errors = speech(audio), [], {}
    for copies in (1,) if quick else (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            data = arrays * copies
            formats = {kind.name: kind(data, Path(folder) / kind.__name__) for kind in FORMATS}
            if copies == 1:
                bits = {name: 8 * f.size() / f.values for name, f in formats.items()}
            os.sync()
            with pinned():
                for is_cold in (False, True)[: 1 + (copies > 1)]:
                    columns.append(speeds(formats, data, is_cold, errors))
    header = "Storage", "Bits a value", "Largest error", "Warm", "Warm, ten times the data", "Cold"
    rows = (
        (name, f"{bits[name]:.1f}", f"{errors[name]:.2g}", *(f"{c[name]:.1f}×" for c in columns))
        for name in bits
    )
    print_table(header[: 3 + len(columns)], rows)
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
            readers[name] = formats[name].open_cold() if is_cold else formats[name].open()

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
    from matplotlib.ticker import LogLocator, StrMethodFormatter

    figure = Figure(figsize=(9, 5.4), layout="constrained")
    axes = figure.subplots()
    for column, names in label_columns(bits, speed).items():
        heights = spread([speed[name] for name in names], max(speed.values()) / min(speed.values()))
        for name, height in zip(names, heights, strict=True):
            is_ours, point = name.startswith("featstore"), (bits[name], speed[name])
            axes.scatter(*point, 70 if is_ours else 30, "C3" if is_ours else "0.4", zorder=3)
            is_right = column > bits[name]
            axes.annotate(
                name.replace("`", ""),
                point,
                (column, height),
                size=9,
                weight="bold" if is_ours else None,
                ha="left" if is_right else "right",
                va="center",
                arrowprops={"arrowstyle": "-", "color": "0.75", "relpos": (1 - is_right, 0.5)},
            )
    axes.set(xlabel="Bits a value (smaller is better)", ylabel="Speed ÷ Lhotse's lilcom_chunky")
    axes.set(title="Shuffled padded batches of speech, one core, warm cache", yscale="log")
    axes.set(
        xlim=(-2.5, 48),
        xticks=range(0, 33, 4),
        ylim=(min(speed.values()) / 1.5, max(speed.values()) * 1.5),
    )
    axes.yaxis.set(
        major_locator=LogLocator(subs=(1, 2, 5)), major_formatter=StrMethodFormatter("{x:g}×")
    )
    axes.tick_params(which="minor", labelleft=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def label_columns(bits: dict[str, float], speed: dict[str, float]) -> dict[float, list[str]]:
    """The names to print at each place on the axis of bits, from the slowest up."""
    columns = defaultdict(list)
    for name in sorted(speed, key=speed.__getitem__):
        column = next(place for most, place in _LABEL_PLACES.items() if bits[name] < most)
        columns[column].append(name)
    return columns


def spread(speeds: list[float], span: float) -> list[float]:
    """Heights for labels near these rising speeds, a line apart on an axis that covers `span`."""
    line = span ** (1 / 22)
    return list(accumulate(speeds, lambda below, speed: max(speed, below * line)))
