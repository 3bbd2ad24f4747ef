"""What every format of `export` shares: the loop over the items, the files, and the report."""

import json
import math
import os
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import repeat
from typing import IO, Any, NamedTuple

import numpy as np

from featstore.commands.contents import FieldValue, read_items
from featstore.errors import FeatstoreError, raise_if_out_of_resources
from featstore.format.blocks import crc32c
from featstore.format.dtypes import FLOAT32, DType, is_ml_dtype
from featstore.format.fields import Field, FieldKind, Fields
from featstore.format.layout import Array
from featstore.format.row_ids import Strings, texts_of
from featstore.groups import Group, LeftOut, Scan
from featstore.jobs.interrupts import holding_interrupts, raise_if_interrupted
from featstore.jobs.report import Failure
from featstore.progress_bars import Advance
from featstore.reading.read import without_errors
from featstore.storage.durability import Draft, start_draft
from featstore.storage.location import Location
from featstore.store.scan import scan
from featstore.store.store import Store
from featstore.system import start_writeback, sync_file, sync_folder, unlink

_WRITEBACK_SECONDS = 0.1  # Asking more often would write many half-filled pages twice.
MAX_STRING_BYTES = 2**23


@dataclass
class ExportReport:
    path: str
    written: int = 0
    failed: list[Failure] = field(default_factory=list)
    # How many items the format has altered in each way:
    other_time_axis: int = 0  # It cannot record their time axis.
    other_dtype: int = 0  # It holds their values in the nearest type that it has.
    dropped_attrs: int = 0  # It has no place for their attributes.
    json_attrs: int = 0  # It has no type for an attribute, and so holds JSON text.
    renamed_attrs: int = 0  # It holds an attribute under another name.
    # Which of the last three happened to the store's own attributes, such as its settings.
    store_attrs: list[str] = field(default_factory=list)
    renamed: dict[str, str] = field(default_factory=dict)  # ids that the format cannot hold
    renamed_list: str | None = None  # the file that lists them
    need_featstore: int = 0  # cuts that Lhotse loads only after `import featstore.lhotse`


@dataclass
class SampleExportReport(ExportReport):
    fields: list[str] = field(default_factory=list)
    left_out_fields: list[str] = field(default_factory=list)
    renamed_fields: dict[str, str] = field(default_factory=dict)
    text_as_bytes: int = 0  # samples with text that has a NUL or is very long, kept as its UTF-8


class Item(NamedTuple):
    """A sample, or a plain array, whose one field has an empty name."""

    id: str
    attrs: dict[str, Any]
    values: list[FieldValue]
    altered: set[str]  # the names of the report's counts that it will add to, once it is written

    def widened(self, value: FieldValue) -> FieldValue:
        """Casts bfloat16 and float8, which most formats hold as raw bytes, exactly to float32."""
        if not is_ml_dtype(value.dtype):
            return value
        self.altered.add("other_dtype")
        pieces = ((frames, values.astype(FLOAT32)) for frames, values in value.pieces)
        return value._replace(dtype=FLOAT32, pieces=pieces)

    def for_numpy(self, value: FieldValue, text_dtype: DType) -> FieldValue:
        """Returns a value as HDF5 and NumPy hold it: widened, and with text as one string."""
        if value.field.kind is not FieldKind.TEXT:
            return self.widened(value)
        # A string must be whole in memory, and neither format keeps every NUL in one.
        if value.shape[0] <= MAX_STRING_BYTES:
            value = value.holding(data := value.whole())
            if data.all():
                return value.holding(np.array(value.text(), text_dtype))
        self.altered.add("text_as_bytes")
        return value


class Table(NamedTuple):
    """Packed rows, for a format that can take them with little or no Python for each."""

    ids: list[str]
    columns: dict[Field, Array | Strings]
    altered: set[str]  # as for an item, but of every row


# Writes an item, and returns the name that it got. A failure must leave no part of it behind.
AddItem = Callable[[Item], str]
# Writes a table. If it returns False or raises, it wrote nothing, and gets the rows as items.
AddTable = Callable[[Table], bool]


class Export(ExitStack):
    """An export that is under way. A format is a function that opens files and calls `write_all`.

    The files get their names together, and only if `publish` is reached.
    """

    def __init__(self, store: Store, fields: Fields, dest: Location, progress: Advance) -> None:
        super().__init__()
        self.store, self.fields, self.dest, self._progress = store, fields, dest, progress
        self.report = ExportReport(str(dest))
        self.renamed_fields: dict[str, str] = {}
        if store.fields:
            names = [one.name for one in fields]
            self.report = SampleExportReport(
                str(dest),
                fields=names,
                left_out_fields=[name for name in store.fields if name not in names],
                renamed_fields=self.renamed_fields,
            )
        self.attrs_checksum = 0  # of the items so far
        self.is_published = False
        self._drafts: list[tuple[Draft, str]] = []
        self._next_writeback = 0.0

    def scan(self, with_attrs: bool = True) -> Scan:
        return scan(self.store, fields=[one.name for one in self.fields], with_attrs=with_attrs)

    def open(self, location: Location) -> IO[bytes]:
        draft = self.enter_context(start_draft(os.path.dirname(location.path)))
        self._drafts.append((draft, location.path))
        return draft.file

    def rename_fields(self, new_name: Callable[[str], str]) -> list[str]:
        """Returns the name under which each field is written, and reports those that differ."""
        names = {one.name: new_name(one.name) for one in self.fields}
        self.renamed_fields |= {name: new for name, new in names.items() if new != name}
        return list(names.values())

    def drop_store_attrs(self, attrs: dict[str, Any]) -> None:
        self.report.store_attrs = ["dropped_attrs"] if attrs else []

    def store_attrs_as_texts(self) -> dict[str, str]:
        """Returns the store's attributes as text, which is JSON for all but printable strings."""
        texts = {
            name: value if isinstance(value, str) and value.isprintable() else json.dumps(value)
            for name, value in self.store.attrs.items()
        }
        self.report.store_attrs = [] if texts == self.store.attrs else ["json_attrs"]
        return texts

    def write_all(
        self, add: AddItem, add_table: AddTable | None = None, keeps_metadata: bool = False
    ) -> None:
        """Writes every item. `keeps_metadata` says that the format has attributes and time axes."""
        altered = Counter[str]()
        try:
            for group in self.scan():
                self.attrs_checksum = add_to_checksum(self.attrs_checksum, group)
                if isinstance(group, LeftOut):
                    self.report.failed.append(Failure(group.origin, group.reason))
                    self._progress(1)
                elif not (add_table and self._write_table(group, add_table, altered)):
                    self._write_items(group, add, keeps_metadata, altered)
                self._start_writeback()
                raise_if_interrupted()
        finally:  # A stream's reader may leave early.
            vars(self.report).update(altered)

    def _write_table(self, group: Group, add: AddTable, altered: Counter[str]) -> bool:
        columns = {}
        try:
            for one in group.fields:
                if (matrix := group.column(one).matrix()) is None:
                    return False
                columns[one] = matrix
            if not add(table := Table(texts_of(group.ids), columns, set())):
                return False
        except (FeatstoreError, UnicodeDecodeError):  # Adding each row tells which are at fault.
            return False
        attrs = group.encoded_attrs
        sizes = attrs.sizes if isinstance(attrs, Strings) else np.full(len(group), len(attrs))
        altered["dropped_attrs"] += int(np.count_nonzero(sizes))
        altered.update(dict.fromkeys(table.altered, len(group)))
        self.report.written += len(group)
        self._progress(len(group))
        return True

    def _write_items(
        self, group: Group, add: AddItem, keeps_metadata: bool, altered: Counter[str]
    ) -> None:
        for position, (id, values) in enumerate(read_items(group)):
            raise_if_interrupted()
            try:
                item = Item(id, group.attrs(position), without_errors(values), set())
                name = add(item)
            except FeatstoreError as error:
                raise_if_out_of_resources(error)
                self.report.failed.append(Failure.of(id, error))
            else:
                self.report.written += 1
                for alteration in item.altered:
                    altered[alteration] += 1
                if not keeps_metadata:
                    altered["dropped_attrs"] += bool(item.attrs)
                    altered["other_time_axis"] += any(value.time_axis for value in item.values)
                if name != id:
                    self.report.renamed[id] = name
            self._progress(1)

    def _start_writeback(self) -> None:
        """Lets the disk work while the next items are read, so that `publish` hardly waits."""
        if time.monotonic() >= self._next_writeback:
            self._next_writeback = time.monotonic() + _WRITEBACK_SECONDS
            for draft, _ in self._drafts:
                start_writeback(draft.file.fileno())

    def publish(self) -> None:
        for draft, _ in self._drafts:
            draft.file.flush()
            sync_file(draft.file.fileno())
        # The first file holds the arrays. It comes last, so that it never lacks its lists.
        with holding_interrupts(), ExitStack() as undo:
            for draft, path in reversed(self._drafts):
                draft.publish(path, replace=False)
                undo.callback(unlink, path)
                sync_folder(os.path.dirname(path))
            undo.pop_all()
            self.is_published = True


def add_to_checksum(checksum: int, group: Group | LeftOut) -> int:
    """Adds a group's attributes to a checksum."""
    if isinstance(group, LeftOut):
        return checksum
    attrs = group.encoded_attrs
    for own in repeat(attrs, len(group)) if isinstance(attrs, bytes) else [attrs.data]:
        checksum = crc32c(own, checksum)
    return checksum


def as_bytes(values: Array) -> Array:
    """Returns the bytes of the values in C order, without a copy if they are in that order."""
    return values.ravel().view(np.uint8)


def write_in_c_order(
    file: Any, value: FieldValue, encode: Callable[[Array], Any] = as_bytes
) -> None:
    """Writes a value. If time is not its first axis, each piece goes to many offsets."""
    start = file.tell() if value.time_axis else 0
    for part, values in value.pieces:
        data = memoryview(encode(values))
        if not value.time_axis or values.shape == value.shape:
            file.write(data)
            continue
        frames, rows = value.shape[value.time_axis], math.prod(value.shape[: value.time_axis])
        run = len(data) // rows
        frame = run // values.shape[value.time_axis]
        for row in range(rows):
            file.seek(start + (row * frames + part.start) * frame)
            file.write(data[row * run : (row + 1) * run])
