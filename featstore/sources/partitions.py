"""Folders of tables, read as `pyarrow.dataset` reads them: `label=0/` gives its rows a column."""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from featstore.errors import CorruptError
from featstore.groups import LeftOut
from featstore.lazy import require
from featstore.sources.arrow import TableFile
from featstore.sources.context import Context, SourceFile
from featstore.sources.foreign import cannot_read

# The name, the Arrow type and the value of each column that a file's folders give it.
Partition = tuple[tuple[str, str, int | str | None], ...]

_HIDDEN = re.compile(r"(?:^|/)[_.][^/=]*(?:/|$)")  # such as `_metadata` and `_temporary/`
# These formats keep the files of deleted rows, and only their log tells which files count.
_LOG = re.compile(r"(|.*?/)(?:_delta_log/|\.hoodie/|metadata/[^/]*\.metadata\.json$)")


class Datasets:
    """What the folders around the tables of one scan say about them."""

    def __init__(self, context: Context) -> None:
        logs = ((file.source, _LOG.match(file.name)) for file in context.files)
        self._logged = {(source, log[1]) for source, log in logs if log}
        infos = (file.location for file in context.files)
        self._caches = {at.parent.key for at in infos if at.basename == "dataset_info.json"}
        tables = [file for file in context.files if file.kind in ("parquet", "arrow")]
        tables = [file for file in tables if not self.refusal(file)]
        # The folder that was named is no partition, unless several were, as by `table/label=*`.
        is_several = len({file.source for file in tables}) > 1
        paths = [_path(file) if is_several else file.name for file in tables]
        columns = _partition_columns(paths).items()
        self._partitions = {
            file.location.key: tuple((name, str(c.type), c[n].as_py()) for name, c in columns)
            for n, file in enumerate(tables)
        }

    def refusal(self, file: SourceFile) -> LeftOut | None:
        """Returns why a table that was found in a folder is not converted, if it is not."""
        origin = str(file.location)
        if file.is_named:
            return None
        if _HIDDEN.search(file.name):
            return LeftOut(origin, "a dataset's readers skip names that start with _ or a dot")
        if any(file.source == at and file.name.startswith(root) for at, root in self._logged):
            kind = "part of a Delta Lake, Hudi or Iceberg table, and may hold deleted rows"
            cause = cannot_read(origin, kind, "Export the table to plain parquet")
            return LeftOut(origin, cause, is_failure=True)
        if file.location.basename.startswith("cache-") and file.location.parent.key in self._caches:
            kind = "the cached result of a Hugging Face `map` or `filter`, which repeats rows"
            cause = cannot_read(origin, kind, "Write the dataset that you want with save_to_disk")
            return LeftOut(origin, cause, is_failure=True)
        return None

    def partition(self, file: SourceFile) -> Partition:
        return self._partitions.get(file.location.key, ())


def schema_of(file: TableFile, partition: Partition) -> Any:
    """Returns a file's schema, with the partition's columns that the file does not hold itself."""
    arrow, own = require("pyarrow", "parquet"), file.schema.names
    added = [arrow.field(name, kind) for name, kind, _ in partition if name not in own]
    return arrow.schema([*file.schema, *added])


def rows_of(file: TableFile, partition: Partition, columns: list[str], rows: range) -> Any:
    """Returns a range of rows as an Arrow table. `columns` are among those of `schema_of`."""
    arrow, known = require("pyarrow", "parquet"), set(file.schema.names)
    own = [name for name in columns if name in known]
    table: Any = file.rows(own, rows.start, rows.stop) if own else None
    for name, kind, value in partition:
        if name in columns and name not in known:
            column = arrow.repeat(arrow.scalar(value, arrow.type_for_alias(kind)), len(rows))
            is_first = table is None
            table = arrow.table({name: column}) if is_first else table.append_column(name, column)
    return table


def _path(file: SourceFile) -> str:
    return file.source if file.is_named else f"{file.source}/{file.name}"


def _partition_columns(paths: list[str]) -> dict[str, Any]:
    """Returns an Arrow array for each key in the paths' folders: of integers if all of it is."""
    folders = (folder for path in paths for folder in path.split("/")[:-1])
    keys = dict.fromkeys(unquote(name.partition("=")[0]) for name in folders if "=" in name)
    if not keys:
        return {}
    arrow, dataset = require("pyarrow", "parquet"), require("pyarrow.dataset", "parquet")
    hive = dataset.HivePartitioning(arrow.schema(dict.fromkeys(keys, arrow.string())))
    try:
        found = [dataset.get_partition_keys(hive.parse(f"/{path}")) for path in paths]
    except (arrow.ArrowException, UnicodeError) as error:
        raise CorruptError(f"The names of the partitions' folders are invalid: {error}") from None
    columns = {key: arrow.array([own.get(key) for own in found], arrow.string()) for key in keys}
    for key, text in columns.items():
        for kind in ("int64", "int32") if text.null_count < len(text) else ():
            with suppress(arrow.ArrowInvalid):
                columns[key] = text.cast(kind)
    return columns
