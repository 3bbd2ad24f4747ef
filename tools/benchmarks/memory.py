"""Private memory against batches, with the garbage collector off."""

import gc
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import click
import h5py
import numpy as np

import featstore
from benchmarks.measure import (
    alternate,
    in_fresh_process,
    peak_megabytes,
    pinned,
    print_machine,
    print_table,
    private_megabytes,
    reset_peak,
)
from featstore.loading.prefetch import DEFAULT_PREFETCH_BYTES

WIDE, WIDE_BATCH = 19_357, 4096
FILES, DATASETS = 30, 2400
Curve = list[tuple[int, float]]  # batches, and megabytes grown


@click.command()
@click.argument("audio", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--plot", type=click.Path(), default="memory.png", show_default=True)
def main(audio: Path, plot: str) -> None:
    """Memory while loading speech, wide rows and HDF5 files."""
    print_machine()
    curves: dict[str, Curve] = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print_table(("Loading", "Result"), loaders(audio, folder, curves))
        header = (
            "Reader",
            "HDF5: growth",
            "HDF5: µs a read",
            "Archives: growth",
            "Archives: µs a read",
        )
        print_table(header, reopening(folder, curves))
        ratio = in_fresh_process(hdf5_in_alternation, folder)
        print(f"HDF5, in alternation on one core: {ratio:.2f}× Lhotse's speed")
    draw(curves, plot)


def endless(sampler: featstore.BatchSampler, count: int) -> Iterator[list[int]]:
    while True:
        for batch in sampler:
            yield batch
            if (count := count - 1) == 0:
                return
        sampler.set_epoch(sampler.epoch + 1)


def load_speech(path: Path, workers: int | None) -> Curve:
    """With `workers`, through torch, counting their memory too."""
    store = featstore.open(path)
    sums = {id: array[-1].sum() for id, array in store.items()}
    sampler = endless(featstore.BatchSampler(store.lengths, max_frames=40_000), 5500)
    if workers is None:
        batches = store.batches(sampler)
    else:
        from featstore.torch import loader

        batches = loader(store, sampler, workers, multiprocessing_context="fork")
    import psutil

    gc.disable()
    curve = []
    for number, batch in enumerate(batches, -500):  # The first 500 warm up.
        assert np.asarray(batch.features[0, batch.lengths[0] - 1]).sum() == sums[batch.ids[0]]
        if 0 <= number < 4990 and number % 10 == 0:
            pids = ["self", *(child.pid for child in psutil.Process().children())]
            curve.append((number, sum(map(private_megabytes, pids))))
    return [(number, megabytes - curve[0][1]) for number, megabytes in curve]


def load_wide(path: Path) -> tuple[float, float]:
    store = featstore.open(path)
    sampler = endless(featstore.BatchSampler(store.lengths, batch_size=WIDE_BATCH), 60)
    gc.disable()
    reset_peak()
    before, peaks = peak_megabytes(), []
    for batch in store.batches(sampler):
        assert batch.features[:, 0].tolist() == list(map(int, batch.ids))
        time.sleep(0.2)  # a training step, during which prefetch runs as far as it may
        peaks.append(peak_megabytes() - before)
    return peaks[-1], peaks[-1] - peaks[9]


def loaders(audio: Path, folder: Path, curves: dict[str, Curve]) -> Iterator[tuple[str, str]]:
    from benchmarks.corpus import speech

    with featstore.Writer(folder / "speech", tick_power=-5) as writer:
        for number, array in enumerate(speech(audio) * 5):
            writer.write(str(number), array)
    for name, workers in (("store.batches", None), ("torch loader, two workers", 2)):
        curves[name] = curve = in_fresh_process(load_speech, writer.path, workers)
        yield f"{name}: 5,000 batches of speech", f"grows {max(grown for _, grown in curve):.1f} MB"

    random = np.random.default_rng(0)
    with featstore.Writer(folder / "wide", tick_power=-5) as writer:
        for number in range(2 * WIDE_BATCH):
            writer.write(str(number), np.r_[number, random.standard_normal(WIDE - 1)])
    peak, late = in_fresh_process(load_wide, writer.path)
    allowed = (DEFAULT_PREFETCH_BYTES + 3 * 4 * WIDE * WIDE_BATCH) / 1e6
    yield (
        f"60 batches of {WIDE_BATCH:,} rows of {WIDE:,} float32",
        f"peak {peak:,.0f} MB, {late:.0f} MB of it after batch 10; "
        f"the prefetch bound plus three batches is {allowed:,.0f} MB",
    )


def hdf5_reader(
    folder: Path, handles: featstore.HandleCache | None
) -> Callable[[list[int]], np.ndarray]:
    """Without `handles`, Lhotse's."""
    if handles is None:
        from lhotse import NumpyHdf5Reader

    def read(numbers: list[int]) -> np.ndarray:
        items = [(str(folder / f"{n // DATASETS}.h5"), f"utterance-{n:08d}") for n in numbers]
        if handles is None:
            return np.stack([NumpyHdf5Reader(path).read(key) for path, key in items])
        return featstore.read_batch(items, handles=handles)[0]

    return read


def hdf5_in_alternation(folder: Path) -> float:
    def check(name: str, numbers: list[int], batch: np.ndarray) -> None:
        assert (batch[:, 0, 0] == numbers).all()

    readers = {
        "lhotse": hdf5_reader(folder, None),
        "ours": hdf5_reader(folder, featstore.HandleCache()),
    }
    batches = np.random.default_rng(0).permutation(FILES * DATASETS).reshape(-1, 32)[:200].tolist()
    with pinned():
        seconds = alternate(readers, batches, check, 9)
    return seconds["lhotse"] / seconds["ours"]


def read_epochs(folder: Path, kind: str, reopen_every: int | None) -> tuple[Curve, float]:
    """Shuffled epochs in batches of 32. Gives the curve and the seconds for a read."""
    epochs = 5 if kind == "lhotse" or reopen_every == 100 else 1
    handles = featstore.HandleCache(reopen_every=reopen_every)
    read_hdf5 = hdf5_reader(folder, None if kind == "lhotse" else handles)
    store = featstore.open(folder / "small", handles=handles)

    def read(numbers: list[int]) -> np.ndarray:
        return store.read_batch(map(str, numbers))[0] if kind == "archives" else read_hdf5(numbers)

    gc.disable()
    order = np.concatenate(
        [np.random.default_rng(n).permutation(FILES * DATASETS) for n in range(epochs)]
    )
    before, curve, seconds = private_megabytes(), [], 0.0
    for number, numbers in enumerate(order.reshape(-1, 32)):
        start = time.perf_counter()
        batch = read(numbers.tolist())
        seconds += time.perf_counter() - start
        assert (batch[:, 0, 0] == numbers).all()
        if number % 7 == 0:
            curve.append((number, private_megabytes() - before))
    return curve, seconds / len(order)


def reopening(folder: Path, curves: dict[str, Curve]) -> Iterator[tuple[str, ...]]:
    for file in range(FILES):
        with (
            h5py.File(folder / f"{file}.h5", "w") as hdf5,
            featstore.Writer(folder / "small" / str(file), tick_power=-5) as writer,
        ):
            for number in range(file * DATASETS, (file + 1) * DATASETS):
                hdf5[f"utterance-{number:08d}"] = array = np.full((10, 80), number, np.float32)
                writer.write(str(number), array)

    def cells(name: str | None, kind: str, reopen_every: int | None) -> tuple[str, str]:
        curve, seconds = in_fresh_process(read_epochs, folder, kind, reopen_every)
        if name:
            curves[name] = curve
        return f"{max(megabytes for _, megabytes in curve):.1f} MB", f"{1e6 * seconds:.0f}"

    yield "Lhotse", *cells("HDF5, Lhotse's reader", "lhotse", None), "", ""
    for every in (1, 10, 100, None):
        name = "HDF5, featstore's reader" if every == 100 else None
        yield (
            f"`reopen_every={every}`",
            *cells(name, "hdf5", every),
            *cells(None, "archives", every),
        )


def draw(curves: dict[str, Curve], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    left.set(title="72,000 HDF5 datasets in 30 files", ylabel="Growth of private memory (MB)")
    right.set(title="Speech from a store, after warm-up")
    for name, curve in curves.items():
        (left if "HDF5" in name else right).plot(*np.transpose(curve), label=name, linewidth=1)
    for axes in (left, right):
        axes.set(xlabel="Batches")
        axes.legend(loc="center right")
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
