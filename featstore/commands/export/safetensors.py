"""Exports to a safetensors file."""

import json
import math
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import lru_cache
from typing import IO, Any

from featstore import system
from featstore.commands.contents import layouts_of
from featstore.commands.export.targets import Export, Item, Table, as_bytes, write_in_c_order
from featstore.errors import FeatstoreError, UnsupportedError, UsageError, quoted
from featstore.format.dtypes import DType
from featstore.format.fields import Field, FieldKind, joined_name
from featstore.format.row_ids import Strings, texts_of
from featstore.groups import PIECE_BYTES, Group
from featstore.jobs.interrupts import raise_if_interrupted
from featstore.runs import PAGE_BYTES
from featstore.sources.safetensors import DTYPE_NAMES, MAX_HEADER_BYTES, METADATA

_DTYPES = {name: kind for kind, name in DTYPE_NAMES.items()}
_SIZE_BYTES = 8  # before the header, whose size is a multiple of this so that values are aligned
_DISK_ALIGNMENT = 4096  # Large tensors then usually go to the disk without a copy.
_SHORTEST_ENTRY = 50  # bytes of the header, for one tensor

_Forms = dict[str, tuple[tuple[int, ...], DType]]  # each tensor's shape and dtype, in file order
_Places = dict[str, range]  # each tensor's bytes, counted from the end of the header


def write_safetensors(export: Export) -> None:
    """Writes the tensors `ID` or `ID/FIELD`.

    A first scan gives each tensor its place, so its values are written once. The format allows no
    gaps, so if items fail after all, the tensors behind them are moved up at the end.
    """
    _check_room(export, _SHORTEST_ENTRY * len(export.store) * len(export.fields))
    forms, metadata = _plan(export), export.store_attrs_as_texts()
    header, places = _lay_out(forms, metadata)
    _check_room(export, len(header) - _SIZE_BYTES)
    file, written = export.open(export.dest), set[str]()
    output = _WriteBehind(file, export)
    altered = ["text_as_bytes"] if FieldKind.TEXT in (one.kind for one in export.fields) else []

    def add(item: Item) -> str:
        names = [_name_of(item.id, value.field) for value in item.values]
        for name, value in zip(names, item.values, strict=True):
            if forms.get(name) != (value.shape, value.dtype):
                if value.dtype.name not in _DTYPES:
                    raise UnsupportedError(f"safetensors has no {value.dtype}. Export it to hdf5.")
                raise FeatstoreError("it could not be read when the export began. Export it again.")
            output.seek(len(header) + places[name].start)
            write_in_c_order(output, value)
        written.update(names)
        item.altered.update(altered)
        return item.id if item.values[0].field.name else names[0]

    def add_table(table: Table) -> bool:
        """Writes each column at once, if the places of its rows follow one another."""
        columns = []
        for field, matrix in table.columns.items():
            names = [_name_of(id, field) for id in table.ids]
            data = matrix.data if isinstance(matrix, Strings) else as_bytes(matrix).data
            if METADATA in table.ids or not all(map(places.__contains__, names)):
                return False
            if places[names[-1]].stop - places[names[0]].start != len(data):
                return False
            columns.append((names, data))
        for names, data in columns:
            output.seek(len(header) + places[names[0]].start)
            output.write(data)
            written.update(names)
        table.altered.update(altered)
        return True

    export.write_all(add, add_table)
    output.wait()
    if len(written) < len(forms):
        old_start, old_places = len(header), places
        header, places = _lay_out({n: form for n, form in forms.items() if n in written}, metadata)
        for name, place in places.items():
            _move(file, old_start + old_places[name].start, len(header) + place.start, len(place))
        file.truncate(len(header) + sum(map(len, places.values())))
    file.seek(0)
    file.write(header)


def _check_room(export: Export, header_bytes: int) -> None:
    if header_bytes > MAX_HEADER_BYTES:
        raise UsageError(
            f"{export.dest}: safetensors has room to describe about a million tensors, and the "
            "store has more. Export it to parquet."
        )


def _name_of(id: str, field: Field) -> str:
    name = joined_name(id, field.name)
    return f"%5F{name[1:]}" if name == METADATA else name


def _plan(export: Export) -> _Forms:
    """Returns the tensors that can be written. The widest dtypes come first, to align them all."""
    forms: _Forms = {}
    for group in (one for one in export.scan(with_attrs=False) if isinstance(one, Group)):
        raise_if_interrupted()
        for field in group.fields:
            for id, layout in zip(
                texts_of(group.ids), layouts_of(group.column(field)), strict=True
            ):
                if (name := _name_of(id, field)) in forms:
                    raise UsageError(f"two tensors would be named {quoted(name)}. Export to hdf5.")
                if not isinstance(layout, FeatstoreError) and _entry(layout[:2]):
                    forms[name] = layout[:2]
    return dict(sorted(forms.items(), key=lambda one: -one[1][1].itemsize))


@lru_cache(4096)
def _entry(form: tuple[tuple[int, ...], DType]) -> str:
    """Returns the start of a tensor's entry in the header, or "" if the format lacks its dtype."""
    kind, sizes = _DTYPES.get(form[1].name), ",".join(map(str, form[0]))
    return f'{{"dtype":"{kind}","shape":[{sizes}],"data_offsets":' if kind else ""


def _lay_out(forms: _Forms, metadata: dict[str, str]) -> tuple[bytes, _Places]:
    """Puts the tensors end to end. Returns all that comes before them, and their places."""
    entries = [f'"{METADATA}":{json.dumps(metadata)}'] if metadata else []
    places, end = {}, 0
    for name, form in forms.items():
        start, end = end, end + math.prod(form[0]) * form[1].itemsize
        places[name] = range(start, end)
        entries.append(f"{json.dumps(name)}:{_entry(form)}[{start},{end}]}}")
    header = f"{{{','.join(entries)}}}".encode()
    alignment = _DISK_ALIGNMENT if end >= PAGE_BYTES else _SIZE_BYTES
    header += b" " * (-(_SIZE_BYTES + len(header)) % alignment)
    return len(header).to_bytes(_SIZE_BYTES, "little") + header, places


def _move(file: IO[bytes], source: int, target: int, size: int) -> None:
    for at in range(0, size, PAGE_BYTES):
        raise_if_interrupted()
        file.seek(source + at)
        data = file.read(min(PAGE_BYTES, size - at))
        file.seek(target + at)
        file.write(data)


class _WriteBehind:
    """The `seek`, `tell` and `write` of a new file, in which no byte is written twice.

    Large pieces are written on a thread, and past the page cache where the system allows it:
    filling the cache would take three times as long as decoding them. Call `wait` before using the
    file in any other way.
    """

    def __init__(self, file: IO[bytes], cleanup: ExitStack) -> None:
        self._file = file
        self._write_uncached = cleanup.enter_context(system.uncached_writer(file.fileno()))
        self._thread = cleanup.enter_context(ThreadPoolExecutor(1))
        self._pending: deque[tuple[Future[None], int]] = deque()  # with the size of each piece
        self._position = self._cursor = 0  # The file's own cursor moves only when it must.

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        self._position = position

    def write(self, data: Any) -> None:
        if self._write_uncached and len(data) >= PAGE_BYTES:
            self.wait(2 * PIECE_BYTES)
            future = self._thread.submit(self._write_uncached, self._position, data)
            self._pending.append((future, len(data)))
        else:
            if self._cursor != self._position:
                self._file.seek(self._position)
            self._cursor = self._position + self._file.write(data)
        self._position += len(data)

    def wait(self, most_bytes: int = 0) -> None:
        """Waits until at most this much is unwritten, and raises the error of any write."""
        while sum(size for _, size in self._pending) > most_bytes:
            self._pending.popleft()[0].result()
