"""Tables of embeddings, beside a float16 memory map and Lance."""

import gc
import itertools
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np

import featstore
from benchmarks.measure import (
    alternate,
    in_fresh_process,
    peak_megabytes,
    pinned,
    print_machine,
    print_table,
    timed,
)
from featstore.format.layout import Array
from featstore.store.store import view_of

BATCH, BLOCK, ERROR = 4096, 50_000, 0.01
WIDE = 19_357
CODECS = {"relative_error=0.01": {"relative_error": ERROR}, "exact": {"codec": "lossless"}}


@click.group()
def main() -> None:
    """Packed rows."""
    print_machine()


@main.command()
@click.argument("features", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--rows", default=5_000_000, show_default=True)
def embeddings(features: Path, rows: int) -> None:
    """Size and speed on one core, for rows made from FEATURES/embeddings.npy with noise."""
    with tempfile.TemporaryDirectory() as name, pinned():
        table = make_table(features / "embeddings.npy", rows, Path(name) / "table.bin")
        bench = Embeddings(table, Path(name))
        columns = [bench.measure(settings) for settings in CODECS.values()]
        print_table(("What", *CODECS), ((name, *(c[name] for c in columns)) for name in columns[0]))


@main.command()
@click.option("--rows", default=1_000_000, show_default=True)
def column(rows: int) -> None:
    """`store.column` of labels beside pyarrow reading that column of a parquet file."""
    import pyarrow as pa
    from pyarrow import parquet

    random = np.random.default_rng(0)
    labels = random.integers(0, 1000, rows)
    vectors = random.normal(size=(rows, 32)).astype(np.float16)
    others = {"text": [f"the text of row {n}" for n in range(rows)], "embedding": vectors}

    def check(name: str, _: None, got: Array) -> None:
        assert np.array_equal(got, labels)

    def compare(name: str, fields: dict[str, Any], folder: Path) -> tuple[str, ...]:
        with featstore.Writer(folder / f"{name}.lca") as writer:
            writer.write_many(range(rows), fields)
        columns = dict(fields)
        if "embedding" in fields:
            columns["embedding"] = pa.FixedSizeListArray.from_arrays(vectors.reshape(-1), 32)
        parquet.write_table(pa.table(columns), path := folder / f"{name}.parquet")
        store = featstore.open(writer.path)
        calls: dict[str, Callable[[None], Any]] = {
            "ours": lambda _: store.column("label"),
            "pyarrow": lambda _: parquet.read_table(path, columns=["label"])["label"].to_numpy(),
        }
        ours, theirs = alternate(calls, [None], check, rounds=3).values()
        return name, f"{1e3 * ours:.0f}", f"{1e3 * theirs:.1f}", f"{theirs / ours:.2f}×"

    cases = {"Nothing": {"label": labels}, "A text and 32 float16": {"label": labels, **others}}
    with tempfile.TemporaryDirectory() as folder, pinned():
        figures = (compare(*case, Path(folder)) for case in cases.items())
        print_table(("Beside the label", "`column`, ms", "pyarrow, ms", "Speed"), figures)


def make_table(path: Path, rows: int, to: Path) -> Array:
    real, random = np.load(path).astype(np.float32), np.random.default_rng(0)
    noise = random.normal(0, 0.1 * real.std(), (BLOCK + 1, real.shape[1])).astype(np.float32)
    with to.open("wb") as file:
        for start in range(0, rows, BLOCK):
            count = min(BLOCK, rows - start)
            block = real[random.integers(0, len(real), count)]
            block += noise[random.integers(0, len(noise), count)]
            file.write(block.astype(np.float16).data)
    return np.asarray(np.memmap(to, np.float16, "r", shape=(rows, real.shape[1])))


class Embeddings:
    def __init__(self, table: Array, folder: Path) -> None:
        self.table, self.folder = table, folder
        self.ids = [f"doc-{n:08d}" for n in range(len(table))]
        self.labels = np.random.default_rng(1).integers(0, 1000, len(table))

    def measure(self, settings: dict[str, Any]) -> dict[str, str]:
        import lance

        for name in ("plain", "labelled", "lance"):
            shutil.rmtree(self.folder / name, ignore_errors=True)
        count, figures = len(self.table), {}
        theirs, ours = timed(self.write_lance), timed(lambda: self.write("plain", settings))
        figures["Writing ÷ Lance's"] = f"{theirs / ours:.2f}× ({1e6 * ours / count:.1f} µs a row)"
        self.write("labelled", settings)
        plain, labelled = (self.opened(name) for name in ("plain", "labelled"))
        size = sum(file.stat().st_size for file in (self.folder / "plain").iterdir()) / count
        coded = coded_bytes(plain) / count
        figures["Bits a value, coded"] = f"{8 * coded / self.table.shape[1]:.2f}"
        figures["Size ÷ the float16 table, ids included"] = f"{size / self.table[0].nbytes:.3f}"
        figures["Bytes a row beyond its values and id"] = f"{size - coded - len(self.ids[0]):.1f}"

        dataset, random = lance.dataset(self.folder / "lance"), np.random.default_rng(2)

        def take_lance(positions: Array) -> Array:
            column = dataset.take(positions, ["embedding"])["embedding"].combine_chunks()
            return column.values.to_numpy().reshape(len(positions), -1).astype(np.float32)

        readers: dict[str, Callable[[Any], Array]] = {
            "ours": lambda at: plain.take(at, dtype="float32").features,
            "map": lambda at: self.table[at].astype(np.float32),
            "lance": take_lance,
            "label": lambda at: self.take_labelled(labelled, at),
        }
        batches = [random.choice(count, BATCH, replace=False) for _ in range(20)]
        took = alternate(readers, batches, self.check)
        ours = took["ours"]
        figures["4,096 random rows ÷ the memory map"] = (
            f"{took['map'] / ours:.2f}× ({1e3 * ours / 20:.1f} ms)"
        )
        figures["The same ÷ Lance's take"] = f"{took['lance'] / ours:.1f}×"
        figures["The same with a label ÷ without"] = f"{ours / took['label']:.2f}×"
        scanners: dict[str, Callable[[Any], Array]] = {
            "ours": readers["ours"],
            "map": lambda at: self.table[at[0] : at[-1] + 1].astype(np.float32),
        }
        batches = list(np.arange(min(count // BATCH, 100) * BATCH).reshape(-1, BATCH))
        took = alternate(scanners, batches, self.check)
        figures["A scan ÷ the memory map"] = (
            f"{took['map'] / took['ours']:.2f}× ({1e3 * took['ours'] / len(batches):.1f} ms)"
        )
        return figures

    def write(self, name: str, settings: dict[str, Any]) -> None:
        options = settings if name == "plain" else {"fields": {"embedding": settings}}
        with featstore.Writer(self.folder / name / "0", **options) as writer:
            for start in range(0, len(self.table), BLOCK):
                part = slice(start, start + BLOCK)
                columns = {"embedding": self.table[part], "label": self.labels[part]}
                writer.write_many(self.ids[part], self.table[part] if name == "plain" else columns)

    def write_lance(self) -> None:
        import lance
        import pyarrow as pa

        def blocks() -> Iterator[Any]:
            for start in range(0, len(self.table), BLOCK):
                rows = self.table[start : start + BLOCK]
                column = pa.FixedSizeListArray.from_arrays(rows.reshape(-1), rows.shape[1])
                yield pa.record_batch({"id": self.ids[start : start + BLOCK], "embedding": column})

        lance.write_dataset(blocks(), self.folder / "lance", next(blocks()).schema)

    def opened(self, name: str) -> featstore.Store:
        featstore.index(self.folder / name)
        return featstore.open(self.folder / name)

    def take_labelled(self, store: featstore.Store, positions: Array) -> Array:
        batch = store.take(positions, dtype={"embedding": "float32"}, ids=False)
        assert batch["label"][-1] == self.labels[positions[-1]]
        return batch["embedding"]

    def check(self, name: str, positions: Array, got: Array) -> None:
        expected = self.table[positions].astype(np.float32)
        errors = np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)
        assert got.dtype == np.float32 and errors.max() <= ERROR


def coded_bytes(store: featstore.Store) -> int:
    view, total = view_of(store), 0
    for start in range(0, len(store), BLOCK):
        rows = view.by_position(np.arange(start, min(start + BLOCK, len(store)))).rows
        assert rows
        total += int((np.diff(rows.bounds, axis=1) - 4).sum())
    return total


@main.command()
@click.option("--rows", default=100_000_000, show_default=True)
def narrow(rows: int) -> None:
    """Time and memory for many numbered rows of 8 float16 values, each step in a new process."""
    with tempfile.TemporaryDirectory() as name:
        steps = {
            "Write": write_narrow,
            "Index": index_narrow,
            "Open": open_narrow,
            "Start an epoch": start_epoch,
        }
        results = (
            (what, in_fresh_process(measured, step, Path(name), rows))
            for what, step in steps.items()
        )
        print_table(
            ("Step", "Seconds", "Peak MB"),
            ((what, f"{s:.2f}", f"{mb:.0f}") for what, (s, mb) in results),
        )
        for file in sorted(Path(name).iterdir()):
            print(f"{file.name}: {file.stat().st_size / rows:.1f} bytes a row")


def measured(step: Callable[[Path, int], None], folder: Path, rows: int) -> tuple[float, float]:
    return timed(lambda: step(folder, rows)), peak_megabytes()


def narrow_block() -> Array:
    return np.random.default_rng(0).normal(size=(10**6, 8)).astype(np.float16)


def write_narrow(folder: Path, rows: int) -> None:
    block = narrow_block()
    with featstore.Writer(folder / "0", codec="lossless") as writer:
        for start in range(0, rows, len(block)):
            ids = range(start, min(start + len(block), rows))
            writer.write_many(ids, block[: len(ids)])


def index_narrow(folder: Path, rows: int) -> None:
    assert featstore.index(folder).arrays == rows


def open_narrow(folder: Path, rows: int) -> None:
    assert featstore.open(folder)[str(rows - 1)].shape == (8,)


def start_epoch(folder: Path, rows: int) -> None:
    store = featstore.open(folder)
    batch = next(store.batches(featstore.BatchSampler(store.lengths, batch_size=BATCH)))
    assert np.array_equal(batch.features, narrow_block()[np.array(batch.ids, int) % 10**6])


@main.command()
@click.option("--rows", default=4 * BATCH, show_default=True)
def wide(rows: int) -> None:
    """Shuffled batches of 4,096 exact rows of 19,357 float32 with a label, beside parquet."""
    header = (
        "Rows",
        "Format",
        "Bits a value",
        "Seconds a batch",
        "Peak MB",
        "Growth after batch 3, MB",
    )
    print_table(header, wide_rows(rows))


def wide_rows(rows: int) -> Iterator[tuple[str, ...]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    for kind, zeros in (("dense", 0.0), ("92% zeros", 0.92)):
        with tempfile.TemporaryDirectory() as name, pinned():
            ours, theirs, random = (
                Path(name) / "0.lca",
                Path(name) / "0.parquet",
                np.random.default_rng(0),
            )
            schema = pa.schema({"x": pa.list_(pa.float32(), WIDE), "label": pa.int64()})
            with (
                featstore.Writer(ours) as writer,
                pq.ParquetWriter(theirs, schema, compression="zstd") as parquet,
            ):
                for start in range(0, rows, 1024):
                    labels = np.arange(start, min(start + 1024, rows))
                    values = np.log1p(random.standard_exponential((len(labels), WIDE), np.float32))
                    values[random.random(values.shape, np.float32) < zeros] = 0
                    values[:, 0] = labels
                    writer.write_many(
                        range(start, start + len(labels)), {"x": values, "label": labels}
                    )
                    column = pa.FixedSizeListArray.from_arrays(values.reshape(-1), WIDE)
                    parquet.write_table(pa.table([column, labels], schema=schema))
            for format, path in (("featstore", ours), ("parquet with zstd, in order", theirs)):
                seconds, peak, growth = in_fresh_process(load_wide, path)
                bits = 8 * path.stat().st_size / rows / WIDE
                yield kind, format, f"{bits:.2f}", f"{seconds:.2f}", f"{peak:.0f}", f"{growth:.0f}"


def load_wide(path: Path) -> tuple[float, float, float]:
    """Parquet has no quick way to random rows, so it is read in order."""

    def epoch(number: int) -> Iterator[tuple[Array, Array]]:
        if path.suffix == ".lca":
            store = featstore.open(path)
            sampler = featstore.BatchSampler(store.lengths, batch_size=BATCH, seed=number)
            return ((batch["x"], batch["label"]) for batch in store.batches(sampler))
        import pyarrow.parquet as pq

        parts = pq.ParquetFile(path).iter_batches(BATCH)
        return (
            (part["x"].values.to_numpy().reshape(-1, WIDE), part["label"].to_numpy())
            for part in parts
        )

    gc.disable()
    start, sizes = time.perf_counter(), []
    for values, labels in itertools.islice(
        itertools.chain.from_iterable(map(epoch, itertools.count())), 12
    ):
        assert np.array_equal(values[:, 0], labels)
        sizes.append(peak_megabytes())
    return (time.perf_counter() - start) / len(sizes), sizes[-1], sizes[-1] - sizes[2]
