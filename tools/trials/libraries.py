"""Files that other libraries wrote, against what those libraries read back. See tools/libraries."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq

import featstore

Row = Mapping[str, Any]
# A source, and either its values by id or the words that its failure must have.
Case = tuple[str, Mapping[str, Any] | str]
COUNT = 60
rng = np.random.default_rng(0)


def floats(*shape: int) -> np.ndarray:
    return rng.normal(size=shape).astype(np.float32)


def keys(count: int = COUNT) -> list[str]:
    return [f"k{number}" for number in range(count)]


def by_key(rows: Iterable[Row]) -> dict[str, Row]:
    rows = [dict(flat(row)) for row in rows]
    found = {str(row.pop("key")): row for row in rows}
    assert len(found) == len(rows) > 0
    return found


def flat(row: Row, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in row.items():
        if isinstance(value, Mapping):
            yield from flat(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def datasets_cases() -> Iterator[Case]:
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HOME": os.path.abspath("cache")}
    import datasets as hf

    hf.disable_progress_bars()
    columns = {
        "key": (hf.Value("string"), keys()),
        "frames": (hf.Array2D((None, 4), "float32"), [floats(n % 5, 4) for n in range(COUNT)]),
        "cube": (hf.Array3D((2, 3, 4), "float32"), floats(COUNT, 2, 3, 4)),
        "mask": (hf.Array2D((2, 3), "bool"), floats(COUNT, 2, 3) > 0),
        "fixed": (hf.List(hf.Value("float32"), length=5), floats(COUNT, 5)),
        "tokens": (hf.List(hf.Value("int64")), [np.arange(n % 7) for n in range(COUNT)]),
        "label": (hf.ClassLabel(names=["a", "b"]), [0, 1] * (COUNT // 2)),
        "inner": ({"m": hf.Array2D((1, 2), "float32")}, [{"m": m} for m in floats(COUNT, 1, 2)]),
    }
    features = hf.Features({name: kind for name, (kind, _) in columns.items()})
    data = hf.Dataset.from_dict({name: own for name, (_, own) in columns.items()}, features)

    def read(*parts: Any) -> dict[str, Row]:
        return by_key(row for part in parts for row in part.with_format("numpy"))

    data.save_to_disk("saved", num_shards=3)
    data.shuffle(0).select(range(50)).save_to_disk("saved", num_shards=2)
    hf.load_from_disk("saved").map(lambda row: {"label": 0})  # It leaves its cache in the folder.
    yield "saved", read(hf.load_from_disk("saved"))
    hf.DatasetDict({"stale": data}).save_to_disk("splits")
    data.train_test_split(0.25, seed=0).save_to_disk("splits")
    hf.load_from_disk("splits").filter(lambda row: row["label"] == 0)
    yield "splits", read(*hf.load_from_disk("splits").values())
    data.to_parquet("one.parquet", batch_size=7)
    yield "one.parquet", read(hf.Dataset.from_parquet("one.parquet"))


def polars_cases() -> Iterator[Case]:
    import polars as pl

    count = 9000  # More than one block of rows.
    frame = pl.DataFrame(
        {
            "key": keys(count),
            "matrix": floats(count, 2, 3),
            "tokens": [list(range(1 + n % 4)) for n in range(count)],
            "text": ["é" * (n % 30) for n in range(count)],
            "label": np.arange(count) % 3,
            "kind": pl.Series(
                ["a/b", "a long name of a kind"] * (count // 2), dtype=pl.Categorical
            ),
            "level": pl.Series(["low"] * count, dtype=pl.Enum(["high", "low"])),
        }
    ).with_columns(
        blob=pl.col("text").cast(pl.Binary),
        is_zero=pl.col("label") == 0,
        meta=pl.struct("text", "label"),
        words=pl.col("key").str.split("1"),
    )

    def read(back: Any) -> dict[str, Row]:
        return by_key(back.iter_rows(named=True))

    for compression in ("uncompressed", "lz4", "zstd"):
        frame.write_ipc(f"{compression}.arrow", compression=compression, record_batch_size=5000)
        yield f"{compression}.arrow", read(pl.read_ipc(f"{compression}.arrow"))
    frame.write_ipc_stream("stream.arrow")
    yield "stream.arrow", read(pl.read_ipc_stream("stream.arrow"))
    frame.write_parquet("one.parquet", row_group_size=2500)
    yield "one.parquet", read(pl.read_parquet("one.parquet"))
    frame.write_parquet("parts", partition_by=["label", "kind"])
    yield "parts", read(pl.read_parquet("parts"))


def ray_cases() -> Iterator[Case]:
    routes = subprocess.run(["ip", "route", "show", "default"], capture_output=True, check=True)
    assert not routes.stdout, "run this under tools/isolated"
    import ray
    import ray.data
    from ray.data._internal.tensor_extensions.arrow import FixedShapeTensorFormat

    ray.init(num_cpus=2, include_dashboard=False, object_store_memory=10**8, logging_level="error")
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    rows = [
        {
            "key": key,
            "latent": floats(5, 6),
            "mask": floats(2, 2) > 0,
            "ragged": floats(1 + n % 3, 2 + n % 2),
            "split": f"s{n % 2}",
        }
        for n, key in enumerate(keys())
    ]

    def read(folder: str) -> dict[str, Row]:
        return by_key(ray.data.read_parquet(os.path.abspath(folder)).take_all())

    for form in FixedShapeTensorFormat:
        context.arrow_fixed_shape_tensor_format = form
        data = ray.data.from_items(rows, override_num_blocks=2)
        data.write_parquet(os.path.abspath(form.value))
        yield form.value, read(form.value)
    data.write_parquet(os.path.abspath("parts"), partition_cols=["split"])
    yield "parts", read("parts")
    objects = [{"key": "k", "v": floats(2, 2), "object": Path("a")}]
    ray.data.from_items(objects).write_parquet(os.path.abspath("objects"))
    yield "objects", "pickles"
    ray.shutdown()


def lance_cases() -> Iterator[Case]:
    import lance
    from lance.arrow import BFloat16Array, FixedShapeImageTensorType, ImageURIArray

    halves = BFloat16Array.from_numpy(floats(COUNT * 4).astype(ml_dtypes.bfloat16))
    pixels = pa.FixedSizeListArray.from_arrays(rng.integers(0, 256, COUNT * 12, np.uint8), 12)
    image_type = FixedShapeImageTensorType(pa.uint8(), [2, 2, 3])
    columns = {
        "key": keys(),
        "vector": pa.FixedSizeListArray.from_arrays(floats(COUNT * 8), 8),
        "half": pa.FixedSizeListArray.from_arrays(halves, 4),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(floats(COUNT, 2, 3)),
        "image": pa.ExtensionArray.from_storage(image_type, pixels),
        "uri": ImageURIArray.from_uris([f"{key}.png" for key in keys()]),
    }
    lance.write_dataset(pa.table(columns), "t.lance", max_rows_per_file=25).delete("key = 'k3'")
    yield "t.lance", "a Lance dataset"
    table = lance.dataset("t.lance").to_table()
    back = {name: table[name].combine_chunks() for name in columns}
    values = {
        "key": back["key"].to_pylist(),
        "vector": back["vector"].flatten().to_numpy().reshape(-1, 8),
        "half": back["half"].flatten().to_numpy().reshape(-1, 4),
        "tensor": back["tensor"].to_numpy_ndarray(),
        "image": back["image"].to_numpy(),
        "uri": back["uri"].storage.to_pylist(),
    }
    rows = by_key(dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True))
    pq.write_table(table, "t.parquet")
    yield "t.parquet", rows
    pyarrow.feather.write_feather(table, "t.arrow")
    yield "t.arrow", rows


def kaldiio_cases() -> Iterator[Case]:
    import kaldiio

    matrices = {key: floats(1 + n, 13) for n, key in enumerate(keys())}
    contents = {
        "floats": (matrices, {}),
        "doubles": ({key: x.astype(np.float64) for key, x in matrices.items()}, {}),
        "vectors": ({key: x[0] for key, x in matrices.items()}, {}),
        "integers": ({key: (9 * x[0]).astype(np.int32) for key, x in matrices.items()}, {}),
        "text": (matrices, {"text": True}),
        **{f"method{n}": (matrices, {"compression_method": n}) for n in (1, 2, 3, 5)},
    }
    for name, (arrays, options) in contents.items():
        kaldiio.save_ark(f"{name}.ark", arrays, scp=f"{name}.scp", **options)
        yield f"{name}.ark", dict(kaldiio.load_ark(f"{name}.ark"))
        yield f"{name}.scp", dict(kaldiio.load_scp(f"{name}.scp"))
    with kaldiio.WriteHelper("ark:| gzip -c > packed.ark.gz") as writer:
        for key, x in matrices.items():
            writer(key, x)
    yield "packed.ark.gz", dict(kaldiio.ReadHelper("ark:gunzip -c packed.ark.gz |"))
    os.mkdir("data")
    kaldiio.save_ark("data/raw.ark", matrices, scp="data/feats.scp")
    Path("data/utt2num_frames").write_text("".join(f"{k} {len(x)}\n" for k, x in matrices.items()))
    yield "data", dict(kaldiio.load_scp("data/feats.scp"))


LIBRARIES = {
    "datasets": datasets_cases,
    "polars": polars_cases,
    "ray": ray_cases,
    "lance": lance_cases,
    "kaldiio": kaldiio_cases,
}


def is_same(ours: Any, theirs: Any, tolerance: float) -> bool:
    if isinstance(theirs, Mapping):
        return set(ours) == set(theirs) and all(is_same(ours[n], theirs[n], 0) for n in theirs)
    if isinstance(ours, str | bytes):
        return bool((json.loads(ours) if isinstance(theirs, list) else ours) == theirs)
    ours, has_dtype, theirs = np.asarray(ours), hasattr(theirs, "dtype"), np.asarray(theirs)
    if ours.shape != theirs.shape or (has_dtype and ours.dtype != theirs.dtype):
        return False
    return np.allclose(ours.astype(float), theirs.astype(float), rtol=0, atol=tolerance)


def fault_of(source: str, expected: Mapping[str, Any] | str, is_imported: bool) -> str | None:
    """Converts here, or in a process to which the library's extension types are unknown."""
    dest = f"{source}.{is_imported}.store"
    is_table = isinstance(expected, str) or isinstance(next(iter(expected.values())), Mapping)
    id_column = "key" if is_table else None
    if is_imported:
        report = featstore.convert(source, dest, id_column=id_column, codec="lossless", jobs=1)
        errors = "; ".join(failure.cause for failure in report.failed)
    else:
        options = ["--codec", "lossless", *(["--id-column", "key"] if is_table else [])]
        command = [sys.executable, "-m", "featstore", "convert", source, "-o", dest, *options]
        done = subprocess.run(command, capture_output=True, text=True)
        errors = done.stdout + done.stderr if done.returncode else ""
    if isinstance(expected, str):
        return None if expected in errors else f"it was not refused for {expected}: {errors[:300]}"
    if errors:
        return errors[:500]
    stored = dict(featstore.open(dest).items())
    if set(stored) != set(expected):
        return f"{len(stored)} ids, for {len(expected)}"
    # We unpack compressed matrices with Kaldi's own code, and kaldiio rounds in another order.
    tolerance = 2e-6 if source.startswith("method") else 0
    wrong = (id for id in expected if not is_same(stored[id], expected[id], tolerance))
    return next((f"{id} is {stored[id]}, not {expected[id]}" for id in wrong), None)


def main() -> int:
    faults = 0
    for library in sys.argv[1:] or LIBRARIES:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            for source, expected in LIBRARIES[library]():
                fault = fault_of(source, expected, True) or fault_of(source, expected, False)
                result = "refused" if isinstance(expected, str) else f"{len(expected):,} equal"
                print(f"{library:9} {source:19} {f'WRONG: {fault}' if fault else result}")
                faults += bool(fault)
            os.chdir("/")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
