"""What a folder says about its parquet and Arrow tables.

Hugging Face's manifests say which of them count. Folders such as `label=0/` give their rows a
column, as in `pyarrow.dataset`. And embedding dumps keep numbered `.npy` files beside them.
"""

import json
import re
from contextlib import suppress
from pathlib import PurePath
from typing import Any
from urllib.parse import unquote

from featstore.errors import CorruptError, MissingFileError, WrongKindError
from featstore.groups import LeftOut
from featstore.lazy import require
from featstore.sources.context import Context, SourceFile
from featstore.sources.files import open_text
from featstore.sources.foreign import refused
from featstore.storage.access import exists
from featstore.storage.location import Location

_HIDDEN = re.compile(r"(?:^|/)[_.][^/=]*(?:/|$)")  # such as `_metadata` and `_temporary/`
# These formats keep the files of deleted rows, and only their log tells which files count.
_LOG = re.compile(r"(|.*?/)(?:_delta_log/|\.hoodie/|metadata/[^/]*\.metadata\.json$)")


def dataset_files(state: Location) -> list[str] | None:
    """Returns the files that a `state.json` lists, or None if it is not Hugging Face's."""
    return _data_files(state) if exists(state.parent.join("dataset_info.json")) else None


def dataset_dict_files(manifest: Location) -> list[str]:
    """Returns the files of the splits that a `dataset_dict.json` lists."""
    return [
        f"{split}/{name}"
        for split in _names(manifest, _read(manifest).get("splits"))
        for name in _data_files(manifest.parent.join(f"{split}/state.json"))
    ]


def _data_files(state: Location) -> list[str]:
    content = _read(state)
    if content.get("_indices_data_files"):
        raise CorruptError(
            f"{state}: the dataset is a selection from its files. Call flatten_indices() on it, "
            "and save it again."
        )
    files = content.get("_data_files")
    if isinstance(files, list):
        files = [file.get("filename") if isinstance(file, dict) else None for file in files]
    names = _names(state, files)
    if missing := [name for name in names if not exists(state.parent.join(name))]:
        raise MissingFileError(
            f"{state}: it lists {missing[0]!r}, which is missing. Check that the copy finished."
        )
    return names


def _read(manifest: Location) -> dict[str, Any]:
    with open_text(manifest) as text:
        try:
            content = json.load(text)
        except (json.JSONDecodeError, RecursionError) as error:
            raise CorruptError(f"{manifest}: it is not valid JSON: {error}.") from None
    return content if isinstance(content, dict) else {}


def _names(manifest: Location, names: object) -> list[str]:
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise CorruptError(f"{manifest}: it does not list names, as save_to_disk writes them.")
    for name in names:
        if name in ("", ".", "..") or set(name) & set("/\\\0"):
            raise CorruptError(f"{manifest}: it lists {name!r}, which is no name in its folder.")
    return names


class Datasets:
    """Which tables of one scan are converted, and the columns that their folders give them."""

    def __init__(self, context: Context) -> None:
        logs = ((file.source, _LOG.match(file.name)) for file in context.files)
        self._logged = {(source, log[1]) for source, log in logs if log}
        infos = (file.location for file in context.files)
        self._caches = {at.parent.key for at in infos if at.basename == "dataset_info.json"}
        tables = [file for file in context.files if file.kind in ("parquet", "arrow")]
        tables = [file for file in tables if not self.refusal(file)]
        paths = {file.location.key: file.name for file in tables}
        # The folder that was named is no partition, unless several were, as by `table/label=*`.
        if len({file.source for file in tables}) > 1:
            paths = {
                f.location.key: f.source if f.is_named else f"{f.source}/{f.name}" for f in tables
            }
        columns = _partition_columns(list(paths.values())).items()
        # For the key of each table, an Arrow scalar for each of those columns.
        self.partitions = {
            key: {name: column[row] for name, column in columns} for row, key in enumerate(paths)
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
            return refused(origin, kind, "Export the table to plain parquet")
        if file.location.basename.startswith("cache-") and file.location.parent.key in self._caches:
            kind = "the cached result of a Hugging Face `map` or `filter`, which repeats rows"
            return refused(origin, kind, "Write the dataset that you want with save_to_disk")
        return None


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


class Pairing:
    """Decides which numbered `.npy` files go with which parquet file."""

    def __init__(self, context: Context) -> None:
        self._tables: dict[int | None, list[SourceFile]] = {}
        for file in context.files:
            if file.kind == "parquet":
                self._tables.setdefault(_number_in(file.stem), []).append(file)
        files, choices = context.files if self._tables else (), context.choices
        self.matrices = [file for file in files if file.kind == "npy" and context.takes(file)]
        # For the key of each table, the matrices that become fields of its samples, by name.
        self.fields = {} if choices.rows else self._as_fields()
        if choices.id_column and not choices.columns and len(self.fields) == len(self.matrices):
            self.fields = {}  # Each table only names the rows of its one matrix.
        self.gave_ids: set[str] = set()  # the keys of the tables that did so

    def table_of(self, matrix: SourceFile) -> SourceFile:
        """Returns the parquet file with the same number whose path is most like the matrix's."""
        folders = set(PurePath(matrix.location.path).parents)
        ranked: dict[tuple[int, bool], list[SourceFile]] = {}
        for table in self._tables.get(_number_in(matrix.stem), ()):
            shared = folders & set(PurePath(table.location.path).parents)
            ranked.setdefault((len(shared), table.stem == matrix.stem), []).append(table)
        if len(tables := ranked[max(ranked)] if ranked else []) != 1:
            raise WrongKindError(
                f"{matrix.location}: {len(tables)} parquet files have its number, and it needs one."
            )
        return tables[0]

    def _as_fields(self) -> dict[str, dict[str, SourceFile]]:
        """Returns nothing unless each matrix has exactly one table, and a name of its own there."""
        fields: dict[str, dict[str, SourceFile]] = {}
        with suppress(WrongKindError):
            for matrix in self.matrices:
                # The name is `img_emb` for `img_emb_0007.npy`, and for `img_emb/7.npy`.
                name = re.sub(r"[-_.]*\d+(?:[-_]of[-_]\d+)?$", "", matrix.stem.rpartition("/")[2])
                own = fields.setdefault(self.table_of(matrix).location.key, {})
                own[name or matrix.location.parent.basename] = matrix
        return fields if sum(map(len, fields.values())) == len(self.matrices) else {}


def _number_in(stem: str) -> int | None:
    """Returns the number that pairs `img_emb_0007` with `metadata_7`. For `part-3-of-9` it is 3."""
    numbers = re.findall(r"\d+", re.sub(r"[-_]of[-_]\d+", "", stem.rpartition("/")[2]))
    return int(numbers[-1]) if numbers else None
