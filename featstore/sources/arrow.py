"""Reads ranges of rows from parquet and Arrow files."""

import io
import mmap
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate, islice
from operator import methodcaller
from typing import Any

from featstore import system
from featstore.errors import CorruptError, FeatstoreError
from featstore.lazy import require
from featstore.runs import bounded_runs
from featstore.sources.files import leftover
from featstore.storage.access import open_source
from featstore.storage.location import Location
from featstore.storage.source import Cursor

_BUFFER_BYTES = 2**20
_BATCH_ROWS, _BATCH_BYTES = 4096, 2**23
_ROW_GROUPS_AT_ONCE = 256

Partition = Mapping[str, Any]  # an Arrow scalar for each column that a file's folders give it


class TableFile:
    """An open parquet or Arrow file, from which ranges of rows are read in bounded memory.

    Reading on from the end of the last read is cheap. Any other read starts its row group again.
    """

    def __init__(self, location: Location, prefixes: Sequence[str] = ("",)) -> None:
        """In parquet, only columns with these `prefixes` count for `row_bytes` and `nullable`."""
        self._arrow, self._source = require("pyarrow", "parquet"), open_source(location)
        self.is_current = self._source.is_current
        self._map: mmap.mmap | None = None
        self._parquet: Any = None
        self._columns: list[str] = []
        self._batches: Iterator[tuple[int, Any]] | None = None
        self._first = 0
        self._batch: Any = ()
        self.nullable: set[str] = set()  # the columns that may have nulls
        self.latest_block: tuple[Any, Any] = None, None  # a cache for the user of this file
        try:
            with self.errors():
                if self._source.start.startswith(b"PAR1"):
                    self.schema, sizes = self._survey_parquet(tuple(prefixes))
                else:
                    self.schema, sizes = self._survey_ipc()
        except BaseException:
            self.close()
            raise
        self._sizes = [rows for rows, _ in sizes]  # of each row group or record batch
        self._starts = [0, *accumulate(self._sizes)]
        self.row_bytes = max((size // max(rows, 1) for rows, size in sizes), default=0)
        self.count = self._starts[-1]

    def close(self) -> None:
        self._batches, self._batch, self._map = None, (), None
        self.latest_block = None, None
        self._source.close()

    def fields(self, partition: Partition) -> list[Any]:
        """Returns the file's Arrow fields, and those of the partition that it does not hold."""
        added = (name for name in partition if name not in self.schema.names)
        return [*self.schema, *(self._arrow.field(name, partition[name].type) for name in added)]

    def table(self, columns: Sequence[str], rows: range, partition: Partition) -> Any:
        """Returns a range of rows, which must not be empty, as an Arrow table."""
        added = {name for name in partition if name in columns and name not in self.schema.names}
        own = [name for name in columns if name not in added]
        arrays = {name: self._arrow.repeat(partition[name], len(rows)) for name in added}
        if own:
            arrays.update(zip(own, self._read(own, rows.start, rows.stop).columns, strict=True))
        return self._arrow.table(arrays)

    def _read(self, columns: list[str], start: int, stop: int) -> Any:
        group, end = bisect_right(self._starts, start) - 1, self._first + len(self._batch)
        with self.errors():
            is_near = self._first <= start and end >= self._starts[group]
            if self._batches is None or self._columns != columns or not is_near:
                self._columns, self._batches = columns, self._from_group(group, columns)
                self._first, self._batch = next(self._batches)
            self._release()
            parts: list[Any] = []
            while True:
                if self._first + len(self._batch) > start:
                    skipped = max(start - self._first, 0)
                    parts.append(self._batch.slice(skipped, stop - self._first - skipped))
                if self._first + len(self._batch) >= stop:
                    return self._arrow.Table.from_batches(parts)
                # A view would keep all of a large batch while the next is unpacked.
                parts[-1:] = map(self._copied, parts[-1:])
                self._batch = ()
                self._release()
                self._first, self._batch = next(self._batches)

    def _survey_parquet(self, prefixes: tuple[str, ...]) -> tuple[Any, list[tuple[int, int]]]:
        """Returns the schema, and the rows and the approximate bytes of each row group."""
        parquet, stream = require("pyarrow.parquet", "parquet"), Cursor(self._source)
        file = self._parquet = parquet.ParquetFile(
            io.BufferedReader(stream),
            pre_buffer=False,
            buffer_size=_BUFFER_BYTES,
            page_checksum_verification=True,
        )
        groups, sizes = list(map(file.metadata.row_group, range(file.num_row_groups))), []
        # `file.schema` has these paths too, but would keep the metadata in a reference cycle.
        paths = (g.column(n).path_in_schema for g in groups[:1] for n in range(g.num_columns))
        leaves = [n for n, path in enumerate(paths) if path.startswith(prefixes)]
        for group in groups:
            size = 0
            for leaf in map(group.column, leaves):
                size += 4 * leaf.num_values + leaf.total_uncompressed_size
                if leaf.statistics is None or leaf.statistics.null_count != 0:
                    parts = leaf.path_in_schema.split(".")  # A name may hold dots too.
                    self.nullable.update(accumulate(parts, "{}.{}".format))
            sizes.append((group.num_rows, size // 2))
        return file.schema_arrow, sizes

    def _survey_ipc(self) -> tuple[Any, list[tuple[int, int]]]:
        """Returns the schema, and the rows and the bytes of each record batch."""
        if self._source.fd >= 0:  # A record batch is then a view, however large it is.
            self._map = mmap.mmap(self._source.fd, 0, access=mmap.ACCESS_READ)
        data = self._ipc_bytes()
        reader = self._ipc_reader(data)
        schema, sizes = reader.schema, []
        for batch in _record_batches(reader, 0):
            sizes.append((len(batch), batch.get_total_buffer_size()))
            columns = zip(schema.names, batch.columns, strict=True)
            self.nullable.update(name for name, array in columns if _has_nulls(array))
            del batch, columns
            self._release()
        if not hasattr(reader, "get_batch"):  # A stream's reader stops at the end of the first.
            source = self._source
            rest = leftover(str(source.location), source.read, data.tell(), source.size, "table")
            if rest and rest.is_failure:
                raise CorruptError(
                    f"{source.location}: there is more after its Arrow stream. If several were "
                    "saved into this file, give each a file of its own."
                )
        return schema, sizes

    def _from_group(self, first: int, columns: list[str]) -> Iterator[tuple[int, Any]]:
        if self._parquet:
            batches = self._parquet_batches(first, columns)
        else:
            whole = _record_batches(self._ipc_reader(self._ipc_bytes()), first)
            batches = map(methodcaller("select", columns), whole)
        at = self._starts[first]
        for batch in batches:
            yield at, batch
            at += len(batch)
            del batch
        raise CorruptError(f"{self._source.location}: it has fewer rows than it declares.")

    def _parquet_batches(self, first: int, columns: list[str]) -> Iterator[Any]:
        size = block_rows(self.row_bytes)
        # Only small groups are read together: a reader that is given several keeps all in memory.
        numbers = range(first, len(self._sizes))
        for groups in bounded_runs(numbers, self._sizes.__getitem__, _ROW_GROUPS_AT_ONCE, size):
            for batch in self._parquet.iter_batches(size, groups, columns, use_threads=False):
                yield batch.select(columns)

    def _ipc_bytes(self) -> Any:
        if self._map:
            return self._arrow.BufferReader(self._arrow.py_buffer(self._map))
        return io.BufferedReader(Cursor(self._source))

    def _ipc_reader(self, data: Any) -> Any:
        ipc = require("pyarrow.ipc", "parquet")
        is_file = self._source.start.startswith(b"ARROW1")
        open_reader = ipc.open_file if is_file else ipc.open_stream
        return open_reader(data, options=ipc.IpcReadOptions(use_threads=False))

    def _copied(self, batch: Any) -> Any:
        columns = [self._arrow.concat_arrays([column]) for column in batch.columns]
        return self._arrow.RecordBatch.from_arrays(columns, schema=batch.schema)

    def _release(self) -> None:
        self._arrow.default_memory_pool().release_unused()
        if self._map:
            with suppress(OSError):
                system.drop_pages(self._map)

    @contextmanager
    def errors(self) -> Iterator[None]:
        """Turns Arrow's errors into ours."""
        try:
            yield
        except (FeatstoreError, self._arrow.ArrowException, OSError) as error:
            self._batches = None
            if isinstance(error, FeatstoreError):
                raise
            is_unknown = isinstance(error, NotImplementedError)
            cause = "pyarrow cannot read the table" if is_unknown else "the table is damaged"
            raise CorruptError(f"{self._source.location}: {cause}: {error}") from None


def _record_batches(reader: Any, first: int) -> Iterator[Any]:
    if hasattr(reader, "get_batch"):
        return map(reader.get_batch, range(first, reader.num_record_batches))
    return islice(reader, first, None)


def _has_nulls(array: Any) -> bool:
    """Returns whether an Arrow array may have a null, at any depth."""
    array = getattr(array, "storage", array)
    if array.null_count:
        return True
    if hasattr(array, "dictionary"):
        return _has_nulls(array.dictionary)
    if require("pyarrow", "parquet").types.is_struct(array.type):
        return any(map(_has_nulls, array.flatten()))
    if hasattr(array, "values"):
        return _has_nulls(array.values)
    return bool(array.type.num_fields)  # A union keeps its nulls in its parts.


def block_rows(row_bytes: int) -> int:
    """Returns how many rows of this size are read at once."""
    return min(max(_BATCH_BYTES // max(row_bytes, 1), 1), _BATCH_ROWS)
