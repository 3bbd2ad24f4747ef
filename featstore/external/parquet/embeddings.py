"""Embedding dumps: numbered `.npy` files beside `.parquet` files with a row for each vector."""

import io
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from featstore.errors import CorruptError, FeatstoreError, MissingExtraError, UsageError, quoted
from featstore.external.choices import Choices
from featstore.external.foreign import cannot_read
from featstore.external.items import LeftOut, SourceItem
from featstore.external.parquet.values import column_values, holds_numbers_in_lists, json_value
from featstore.external.parts import Dense, part_item
from featstore.extras import require
from featstore.storage.access import open_source
from featstore.storage.location import Location
from featstore.storage.source import Cursor

_ROWS_AT_ONCE, _BYTES_AT_ONCE = 4096, 2**20  # that become Python objects


def number_in(stem: str) -> int | None:
    """What pairs `img_emb_0007` with `metadata_7`. In `part-3-of-9`, it is the 3."""
    numbers = re.findall(r"\d+", re.sub(r"[-_]of[-_]\d+", "", stem.rpartition("/")[2]))
    return int(numbers[-1]) if numbers else None


def column_names(metadata: Location) -> list[str]:
    with _parquet(metadata) as file:
        return list(file.schema_arrow.names)


def embedding_items(
    dense: Dense, metadata: Location, choices: Choices
) -> Iterator[SourceItem | LeftOut]:
    columns = list(dict.fromkeys([choices.id_column, *choices.attr_columns]))
    dense = dense.transposed() if choices.transpose else dense
    with _parquet(metadata) as file:
        if unknown := [name for name in columns if name not in file.schema_arrow.names]:
            raise UsageError(
                f"{metadata}: it has no column {quoted(unknown[0])}, only "
                f"{', '.join(file.schema_arrow.names)}."
            )
        if dense.shape[:1] != (file.metadata.num_rows,):
            raise CorruptError(
                f"{dense.place} has shape {dense.shape}, but {metadata} has "
                f"{file.metadata.num_rows:,} rows. They must have one row for each vector."
            )
        for number, row in enumerate(_rows(file, columns)):
            id = row[choices.id_column]
            if error := next((v for v in row.values() if isinstance(v, Exception)), None):
                cause = f"a value cannot be read: {error}"
            elif not isinstance(id, str | int) or id == "":
                cause = f"{quoted(id)} is not an id"
            else:
                attrs = {name: json_value(row[name]) for name in choices.attr_columns}
                yield part_item(str(id), dense, choices, number, attrs)
                continue
            place = f"{metadata}, row {number}"
            yield LeftOut(place, f"{place}: {cause}.", is_failure=True)
    if dense.rest:
        yield dense.rest


def unused(table: Location, choices: Choices, gave_ids: bool) -> Iterator[LeftOut]:
    """Arrays in a parquet file's own columns are not read, and must not pass for metadata."""
    try:
        with _parquet(table) as file:
            lists = [f.name for f in file.schema_arrow if holds_numbers_in_lists(f.type)]
    except MissingExtraError as error:
        yield LeftOut(str(table), f"a parquet file, which was not opened: {error}")
        return
    for name in lists:
        place = f"{table}: column {quoted(name)}"
        if not gave_ids:
            yield LeftOut(place, cannot_read(place, "a parquet list column"), is_failure=True)
        elif name not in choices.attr_columns:
            yield LeftOut(place, "a parquet list column, which --attr-column keeps")
    if not gave_ids and not lists:
        yield LeftOut(str(table), "a parquet file that gives no .npy file its ids; see --id-column")


def _rows(file: Any, columns: list[str | None]) -> Iterator[dict[Any, Any]]:
    """By whole row groups: a reader that is asked for other pieces keeps far more in memory."""
    for group in range(file.num_row_groups):
        table = file.read_row_group(group, columns, use_threads=False)
        for page in _pages(table):
            values = map(column_values, page.columns)
            names = page.column_names
            yield from (dict(zip(names, row, strict=True)) for row in zip(*values, strict=True))
        table = page = None


def _pages(table: Any) -> Iterator[Any]:
    if len(table) > _ROWS_AT_ONCE or (len(table) > 1 and table.nbytes > _BYTES_AT_ONCE):
        yield from _pages(table.slice(0, len(table) // 2))
        yield from _pages(table.slice(len(table) // 2))
    else:
        yield table


@contextmanager
def _parquet(location: Location) -> Iterator[Any]:
    arrow, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
    with closing(open_source(location)) as source:
        try:
            yield parquet.ParquetFile(io.BufferedReader(Cursor(source)), pre_buffer=False)
        except FeatstoreError:
            raise
        except (arrow.ArrowException, OSError) as error:
            raise CorruptError(f"{location}: the parquet file is damaged: {error}") from None
        finally:
            arrow.default_memory_pool().release_unused()
