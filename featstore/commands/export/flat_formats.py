"""Writes arrays or samples as one safetensors file, or as one parquet table."""

import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterable
from typing import IO, Any

import numpy as np

from featstore.commands.export import formats
from featstore.commands.export.formats import Outputs, Pieces
from featstore.commands.export.sample_formats import field_array, field_text
from featstore.commands.stored_samples import StoredSample
from featstore.errors import UnsupportedError, UsageError, quoted
from featstore.extras import require
from featstore.format.fields import FieldKind
from featstore.format.layout import Array
from featstore.sources.safetensors import DTYPE_NAMES, MAX_HEADER_BYTES, METADATA
from featstore.storage.location import Location
from featstore.store.info import ArrayInfo
from featstore.store.store import Store

_KINDS = {name: kind for kind, name in DTYPE_NAMES.items()}
_GROUP_BYTES, _GROUP_ROWS = 2**25, 2**15


class SafetensorsTarget:
    """A sample's field is the tensor `ID/FIELD`. Values wait in spools for the header."""

    def __init__(self, dest: Location, store: Store, outputs: Outputs) -> None:
        self._dest, self._file, self._outputs = dest, outputs.open(dest), outputs
        self._metadata, self.altered = _as_texts(store.attrs)
        self._spools: dict[int, IO[bytes]] = {}  # by the size of a value, so that all are aligned
        self._tensors: dict[str, tuple[ArrayInfo, int]] = {}

    def add(self, info: ArrayInfo, pieces: Pieces) -> tuple[str, set[str]]:
        name = f"%5F{info.id[1:]}" if info.id == METADATA else info.id
        self._add_all([(name, info, pieces)])
        return name, formats.dropped(info.attrs, info.time_axis)

    def add_sample(self, sample: StoredSample) -> tuple[str, set[str]]:
        tensors = [(f"{sample.id}/{f.field.name}", *field_array(sample, f)) for f in sample.fields]
        self._add_all(tensors)
        altered = formats.dropped(sample.attrs, any(info.time_axis for _, info, _ in tensors))
        has_text = any(stored.field.kind is FieldKind.TEXT for stored in sample.fields)
        return sample.id, altered | ({"text_as_bytes"} if has_text else set())

    def finish(self) -> None:
        spools, starts, end = sorted(self._spools.items(), reverse=True), {}, 0
        for size, spool in spools:
            starts[size], end = end, end + spool.tell()
        header: dict[str, Any] = {METADATA: self._metadata} if self._metadata else {}
        for name, (info, offset) in self._tensors.items():
            start, size = (
                starts[info.dtype.itemsize] + offset,
                math.prod(info.shape) * info.dtype.itemsize,
            )
            header[name] = {
                "dtype": _KINDS[info.dtype.name],
                "shape": info.shape,
                "data_offsets": [start, start + size],
            }
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._check_header(len(text))
        self._file.write(len(text).to_bytes(8, "little") + text)
        for _, spool in spools:
            spool.seek(0)
            shutil.copyfileobj(spool, self._file)

    def _add_all(self, tensors: Iterable[tuple[str, ArrayInfo, Pieces]]) -> None:
        before, added = {size: spool.tell() for size, spool in self._spools.items()}, {}
        try:
            for name, info, pieces in tensors:
                if info.dtype.name not in _KINDS:
                    raise UnsupportedError(f"safetensors has no {info.dtype}. Export it to hdf5.")
                if name in self._tensors:
                    raise UnsupportedError(f"an earlier tensor has the name {quoted(name)}.")
                spool = self._spool(info.dtype.itemsize)
                added[name] = info, spool.tell()
                formats.write_in_c_order(spool, info, pieces, np.ndarray.tobytes)
        except Exception:
            for size, spool in self._spools.items():
                spool.truncate(spool.seek(before.get(size, 0)))
            raise
        self._tensors |= added

    def _spool(self, size: int) -> IO[bytes]:
        if size not in self._spools:
            file = tempfile.TemporaryFile(dir=os.path.dirname(self._dest.path))  # noqa: SIM115
            self._spools[size] = self._outputs.enter_context(file)
        return self._spools[size]

    def _check_header(self, size: int) -> None:
        if size > MAX_HEADER_BYTES:
            raise UsageError(
                f"{self._dest}: safetensors has room to describe about a million tensors, and the "
                "store has more. Export it to parquet."
            )


class ParquetTarget:
    """A row for each id. An array is a list, or lists of lists. The first row decides the types."""

    def __init__(self, dest: Location, store: Store, outputs: Outputs) -> None:
        self._arrow, self._parquet = (
            require("pyarrow", "parquet"),
            require("pyarrow.parquet", "parquet"),
        )
        self._file, self._outputs = outputs.open(dest), outputs
        self._metadata, self.altered = _as_texts(store.attrs)
        self._id_column = "featstore_id" if "id" in store.fields else "id"
        self._writer: Any = None
        self._forms: dict[str, object] = {}
        self._rows: list[dict[str, Any]] = []
        self._bytes = 0

    def add(self, info: ArrayInfo, pieces: Pieces) -> tuple[str, set[str]]:
        array, altered = _whole(info, pieces)
        self._add_row({self._id_column: info.id, "array": array})
        return info.id, altered | formats.dropped(info.attrs, info.time_axis)

    def add_sample(self, sample: StoredSample) -> tuple[str, set[str]]:
        row: dict[str, Any] = {self._id_column: sample.id}
        altered = formats.dropped(sample.attrs)
        for stored in sample.fields:
            if stored.field.is_string:
                data, is_text = stored.read(), stored.field.kind is FieldKind.TEXT
                row[stored.field.name] = field_text(data, stored) if is_text else data.tobytes()
            else:
                row[stored.field.name], retyped = _whole(*field_array(sample, stored))
                altered |= retyped | formats.dropped({}, stored.layout.time_axis)
        self._add_row(row)
        return sample.id, altered

    def finish(self) -> None:
        self._flush()
        self._writer.close()

    def _add_row(self, row: dict[str, Any]) -> None:
        arrays = {name: value for name, value in row.items() if isinstance(value, np.ndarray)}
        forms: dict[str, object] = {n: f"{a.dtype} with {a.ndim} axes" for n, a in arrays.items()}
        for name, form in forms.items():
            if arrays[name].dtype.kind == "c" or self._forms.get(name, form) != form:
                other = self._forms.get(name, "real numbers")
                raise UnsupportedError(
                    f"it has {form}, and the column {quoted(name)} holds {other}. "
                    "Export it to hdf5."
                )
        self._forms = forms
        self._rows.append(row)
        self._bytes += sum(v.nbytes if isinstance(v, np.ndarray) else len(v) for v in row.values())
        if self._bytes >= _GROUP_BYTES or len(self._rows) >= _GROUP_ROWS:
            self._flush()

    def _flush(self) -> None:
        names = self._rows[0] if self._rows else {}
        columns = {name: self._column([row[name] for row in self._rows]) for name in names}
        table = self._arrow.table(columns or {self._id_column: self._arrow.array([], "string")})
        if self._writer is None:
            self._writer = self._parquet.ParquetWriter(
                self._file, table.schema.with_metadata(self._metadata), compression="zstd"
            )
            self._outputs.callback(self._writer.close)
        if self._rows:
            self._writer.write_table(table)
        self._rows, self._bytes = [], 0

    def _column(self, values: list[Any]) -> Any:
        if not isinstance(values[0], np.ndarray):
            return self._arrow.array(values)
        column = self._arrow.array(np.concatenate([array.reshape(-1) for array in values]))
        shapes = np.array([array.shape for array in values], np.int64)
        for axis in reversed(range(shapes.shape[1])):
            lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
            column = self._arrow.LargeListArray.from_arrays(
                np.concatenate([[0], lengths.cumsum()]), column
            )
        return column


def _whole(info: ArrayInfo, pieces: Pieces) -> tuple[Array, set[str]]:
    info, pieces, altered = formats.widened(info, pieces)
    parts = [values for _, values in pieces]
    array = np.concatenate(parts, info.time_axis) if len(parts) > 1 else next(iter(parts), None)
    return np.empty(info.shape, info.dtype) if array is None else np.asarray(array), altered


def _as_texts(attrs: dict[str, Any]) -> tuple[dict[str, str], set[str]]:
    texts = {
        n: v if isinstance(v, str) and v.isprintable() else json.dumps(v) for n, v in attrs.items()
    }
    return texts, set() if texts == attrs else {"json_attrs"}
