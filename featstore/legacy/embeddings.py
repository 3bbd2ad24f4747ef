"""Embedding dumps: numbered `.npy` files beside `.parquet` files with a row for each vector."""

import io
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from featstore.errors import CorruptError, UsageError, quoted
from featstore.extras import require
from featstore.legacy.choices import Choices
from featstore.legacy.items import Item, LeftOut
from featstore.legacy.parts import Dense, part_item
from featstore.storage.location import Location
from featstore.storage.source import Cursor, open_source

_ROWS_AT_ONCE = 4096  # that become Python objects


def number_in(stem: str) -> int | None:
    """What pairs `img_emb_0007` with `metadata_7`. In `part-3-of-9`, it is the 3."""
    numbers = re.findall(r"\d+", re.sub(r"[-_]of[-_]\d+", "", stem.rpartition("/")[2]))
    return int(numbers[-1]) if numbers else None


def column_names(metadata: Location) -> list[str]:
    with _parquet(metadata) as file:
        return list(file.schema_arrow.names)


def embedding_items(dense: Dense, metadata: Location, choices: Choices) -> Iterator[Item | LeftOut]:
    columns = list(dict.fromkeys([choices.id_column, *choices.attr_columns]))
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
            if isinstance(id, str | int) and id != "":
                attrs = {name: _plain(row[name]) for name in choices.attr_columns}
                yield part_item(str(id), dense, choices, number, attrs)
            else:
                place = f"{metadata}, row {number}"
                yield LeftOut(place, f"{place}: {quoted(id)} is not an id.", is_failure=True)


def _rows(file: Any, columns: list[str | None]) -> Iterator[dict[Any, Any]]:
    """By whole row groups: a reader that is asked for other pieces keeps far more in memory."""
    for group in range(file.num_row_groups):
        table = file.read_row_group(group, columns, use_threads=False)
        for start in range(0, len(table), _ROWS_AT_ONCE):
            yield from table.slice(start, _ROWS_AT_ONCE).to_pylist()
        del table


def _plain(value: Any) -> Any:
    """Dates, decimals and bytes become text."""
    if isinstance(value, dict):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, bytes):
        return value.hex()
    return value if value is None or isinstance(value, str | int | float) else str(value)


@contextmanager
def _parquet(location: Location) -> Iterator[Any]:
    arrow, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
    with closing(open_source(location)) as source:
        try:
            yield parquet.ParquetFile(io.BufferedReader(Cursor(source)), pre_buffer=False)
        except arrow.ArrowException as error:
            raise CorruptError(f"{location}: the parquet file is damaged: {error}") from None
        finally:
            arrow.default_memory_pool().release_unused()
