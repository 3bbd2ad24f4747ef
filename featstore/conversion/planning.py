"""`featstore.convert`: other formats, Lhotse manifests and other stores to a store."""

import fnmatch
import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any, TypeVar

from featstore.codecs.samples import FieldSettings
from featstore.conversion.backlog import Backlog
from featstore.conversion.copying import Conversion
from featstore.conversion.field_recoding import FieldRecoding
from featstore.conversion.manifests import Migration
from featstore.conversion.merging import Merge
from featstore.conversion.recoding import Recoding
from featstore.conversion.row_copying import RowConversion
from featstore.conversion.sample_copying import SampleConversion
from featstore.conversion.shared_fields import SharedFields
from featstore.conversion.source_changes import NAMED_FILES, look_again
from featstore.conversion.source_files import SourceFile, find_files, fingerprint
from featstore.conversion.source_items import Sources
from featstore.errors import (
    DuplicateIdError,
    FeatstoreError,
    FeatstoreWarning,
    UnsupportedError,
    UsageError,
)
from featstore.external.choices import Choices, as_texts, check_text
from featstore.external.handles import close_all
from featstore.external.items import (
    Convertible,
    LeftOut,
    Listed,
    SourceItem,
    SourceRows,
    SourceSample,
)
from featstore.external.parquet.embeddings import column_names
from featstore.external.references import References
from featstore.format.checksum import hash_id
from featstore.format.row_ids import texts_of
from featstore.jobs.clashes import Named, refuse_clashes
from featstore.jobs.job import Job
from featstore.jobs.output import DEFAULT_ARCHIVE_BYTES
from featstore.jobs.packs import array_values
from featstore.jobs.report import ConversionReport, Failure, Report, log
from featstore.jobs.worker import Item
from featstore.storage.changes import ChangedError
from featstore.storage.location import Location, Options, PathLike
from featstore.storage.settings import read_settings
from featstore.store.members import is_store
from featstore.store.store import Store
from featstore.store.store import open as open_store

T = TypeVar("T", bound=Listed)
_CLASH_ADVICE = "Tell them apart with --id-from stem/path, or choose some with --datasets."
_PACKING_ADVICE = (
    "Each row is a lilcom record, which Lhotse can read. --codec grid packs the rows, with the "
    "same values, which is smaller and much faster."
)
_MAX_PLANNED = 10_000


def convert(
    sources: PathLike | Iterable[PathLike],
    dest: PathLike | None,
    jobs: int = 1,
    *,
    codec: str = "auto",
    tick_power: int | None = None,
    relative_error: float | None = None,
    chunk_frames: int | None = None,
    fields: FieldSettings | None = None,
    dry_run: bool = False,
    ids: Iterable[str] | None = None,
    select: str | None = None,
    map_prefix: Mapping[str, str] | None = None,
    archive_bytes: int = DEFAULT_ARCHIVE_BYTES,
    ray: str | None = None,
    storage_options: Options = None,
    progress: Callable[[Report], None] | None = None,
    **layout: Any,
) -> ConversionReport:
    """Converts every array that `dest` does not hold yet, and reads each back.

    No value changes unless `tick_power`, `relative_error`, or the `codec` "lilcom" or "grid" is
    given. With only a codec, an array keeps the step that it has, or gets the default one.
    Samples stay samples, and `fields` gives single ones of their fields such settings, as in
    `{"hidden": {"relative_error": 0.025}}`.
    `ids` or the pattern `select` takes a subset.
    `layout` holds the command's options for ids and splitting, under their Python names:
    `datasets`, `id_from`, `names`, `rows`, `lengths`, `length_column`, `bounds`, `ends`,
    `inclusive_ends`, `time_axis`, `transpose`, `id_column` and `attr_columns`.
    """
    if dest is None and not dry_run:
        raise UsageError("a conversion needs a destination: give -o STORE.")
    store = Location(dest or "STORE", storage_options)
    choices = Choices.of(layout)
    recoding = Recoding(codec, tick_power, relative_error, chunk_frames)
    by_field = FieldRecoding(recoding, fields)
    check_text("select", select)
    if progress is not None and not callable(progress):
        raise UnsupportedError("progress is a function, which is called with the report.")
    if isinstance(sources, Store):  # Its ids would be taken for paths.
        raise UnsupportedError(
            "convert takes a store's path, not the open store. For a subset, give ids= or select=."
        )
    is_one = isinstance(sources, str | bytes | os.PathLike) or not isinstance(sources, Iterable)
    paths: Any = [sources] if is_one else sources
    locations = [Location(path, storage_options) for path in paths]
    files = find_files(locations, None if dest is None else store)
    manifests = [f for f in files if f.kind == "manifest" and f.is_named and not f.refusal]
    wanted = None if ids is None else dict.fromkeys(as_texts("ids", ids), False)
    if manifests and (wanted is not None or select or choices != Choices()):
        raise UsageError("a manifest is converted whole, so it takes no options for ids or layout.")
    if not dry_run and (advice := _parquet_advice(files, choices)):
        raise UsageError(f"the sources have parquet files, so say where ids come from: {advice}.")

    report, references = ConversionReport(), References(map_prefix, storage_options)
    with ExitStack() as stack:
        stack.callback(close_all)
        names = [manifest.location for manifest in manifests]
        migration = stack.enter_context(closing(Migration(names, store, references)))
        merge, shared = Merge(locations, files), SharedFields()
        found = _arrays(Sources(files, choices, references, migration).with_samples(), report)
        chosen = merge.watch(shared.watch(_subset(found, wanted, select, report)))
        items = stack.enter_context(closing(Backlog(chosen)))
        close_all()
        report.total = len(items)
        report.source_bytes = references.size + sum(file.size for file in files)
        if not items and not report.failed:
            _explain_nothing(locations, files, choices, wanted, report)
        if items:
            by_field.check(shared.fields, choices.time_axis)
        if not dry_run:
            shared.check_destination(store)
            if len(manifests) < len(files):  # A migration gives no id twice.
                refuse_clashes(lambda: map(_named, items), _CLASH_ADVICE)
        if mixture := merge.warning():
            warnings.warn(mixture, FeatstoreWarning, stacklevel=2)
        if dry_run:
            _plan(items, files, choices, report)
        else:
            attrs = recoding.store_attrs(merge.shared_attrs())
            attrs = by_field.store_attrs(attrs) if shared.fields else attrs
            attrs["conversion"] = _settings(choices, recoding, wanted, select) | by_field.settings()
            stamps = {NAMED_FILES: fingerprint(files), **references.stamps}
            job = Job(store, attrs, stamps, jobs, archive_bytes, ray=ray, progress=progress)
            singles = SampleConversion(by_field) if shared.fields else Conversion(recoding)
            work = RowConversion(singles, recoding, by_field)
            job.run(work, _for_the_job(items, work, report), report)
            _rewrite(manifests, migration, store, report)
            look_again(files, references, items, store, report)
        if mixture:
            report.warnings.setdefault(FeatstoreWarning.__name__, mixture)
    return report


def _named(item: Listed) -> Named:
    return item if isinstance(item, SourceRows) else (item.id, item.origin)


def _for_the_job(items: Backlog, work: RowConversion, report: ConversionReport) -> Iterator[Item]:
    """A block whose rows will not be packed gives way to those rows."""
    settings: dict[str, Any] = work.recoding.settings() | {"codec": "grid"}
    on_grid = Recoding(**settings)
    for item in items:
        if not isinstance(item, SourceRows) or work.packs(item):
            yield item.id, item
            continue
        if not report.suggestions and work.packs(item, on_grid):
            report.suggestions.append(_PACKING_ADVICE)
        yield from ((row.id, row) for row in _arrays(item.each(), report))


def _explain_nothing(
    sources: Sequence[Location],
    files: Sequence[SourceFile],
    choices: Choices,
    wanted: Mapping[str, bool] | None,
    report: Report,
) -> None:
    """An empty list, or an empty store, is only a warning. Input of no use is a failure."""
    names = ", ".join(map(str, sources[:3])) + ", ..." * (len(sources) > 3)
    if wanted == {}:
        log.warning("The list of ids is empty, so there is no array to convert.")
    elif choices.datasets:
        _fail(report, names, f"{names}: no array matches --datasets. See `featstore ls`.")
    elif (files and not report.left_out) or all(is_store(s) and read_settings(s) for s in sources):
        log.warning("The sources hold no array to convert.")
    else:
        advice = "See what was left out." if files else "There are no files, but for hidden ones."
        _fail(report, names, f"{names}: there is no array to convert. {advice}")


def _arrays(found: Iterable[T | LeftOut], report: ConversionReport) -> Iterator[T]:
    for item in found:
        if not isinstance(item, LeftOut):
            yield item
        elif item.is_failure:
            _fail(report, item.origin, item.reason)
        else:
            cause = f"{item.reason}. {item.advice}." if item.advice else item.reason
            report.left_out.append(Failure(item.origin, cause))


def _fail(report: Report, id: str, cause: str) -> None:
    log.warning("%s", cause)
    report.failed.append(Failure(id, cause))


def _subset(
    items: Iterable[Listed],
    wanted: dict[str, bool] | None,
    pattern: str | None,
    report: Report,
) -> Iterator[Listed]:
    def takes(id: str) -> bool:
        if wanted is not None:
            if id not in wanted:
                return False
            wanted[id] = True
        return not pattern or fnmatch.fnmatchcase(id, pattern)

    has_match = False
    for item in items:
        if isinstance(item, SourceRows) and (pattern or wanted is not None):
            item = item.where(list(map(takes, texts_of(item.ids))))
        if len(item) if isinstance(item, SourceRows) else takes(item.id):
            has_match = True
            yield item
    if pattern and not has_match:
        _fail(report, pattern, f"the sources have no array whose id matches {pattern!r}.")
    for id in (id for id, was_found in (wanted or {}).items() if not was_found):
        _fail(report, id, f"the sources have no array with the id {id!r}.")


def _settings(
    choices: Choices, recoding: Recoding, wanted: Iterable[str] | None, select: str | None
) -> dict[str, Any]:
    digest = wanted and f"{sum(hash_id(ascii(id).encode()) for id in wanted) % 2**64:016x}"
    given = choices.given() | recoding.settings() | {"ids": digest, "select": select}
    return {name: value for name, value in given.items() if value is not None}


def _rewrite(
    manifests: Sequence[SourceFile], migration: Migration, dest: Location, report: ConversionReport
) -> None:
    unread = {failure.id for failure in report.failed}
    with open_store(dest.given, storage_options=dest.options) as store:
        for manifest in manifests:
            if (name := str(manifest.location)) in unread or manifest.version is None:
                continue
            try:
                written = migration.rewrite(manifest.version, store)
            except ChangedError as error:
                _fail(report, name, str(error))
                continue
            if written:
                report.manifests.append(str(written))
            else:
                _fail(report, name, f"{name} was not written: some of its arrays failed.")
    report.need_featstore = migration.count_needing_featstore()


def _parquet_advice(files: Sequence[SourceFile], choices: Choices) -> str | None:
    tables = [file.location for file in files if file.kind == "parquet"]
    if not tables or choices.id_column or choices.rows or all(f.kind != "npy" for f in files):
        return None
    columns = ", ".join(column_names(tables[0]))
    return f"--id-column NAME: a row for each embedding, with the columns {columns}"


def _plan(
    items: Backlog, files: Sequence[SourceFile], choices: Choices, report: ConversionReport
) -> None:
    from featstore.external.hdf5.suggestions import suggest_options

    for item in _singly_while_listed(items, report):
        try:
            if isinstance(item, SourceSample):
                planned, values = _planned_sample(item)
            else:
                planned = _planned_array(item)
                values = math.prod(planned["shape"])
        except FeatstoreError as error:
            _fail(report, item.id, str(error))
            continue
        report.values += values
        if len(report.planned) < _MAX_PLANNED:
            report.planned.append({"id": item.id, **planned})
    try:
        refuse_clashes(lambda: map(_named, items), _CLASH_ADVICE)
    except DuplicateIdError as error:
        report.failed.append(Failure("ids", str(error)))
    if choices == Choices():
        report.suggestions = suggest_options([f.location for f in files if f.kind == "hdf5"])
    report.suggestions += filter(None, [_parquet_advice(files, choices)])


def _singly_while_listed(items: Backlog, report: ConversionReport) -> Iterator[Convertible]:
    """Once the plan lists no more, a block only adds its values to the report."""
    for item in items:
        if not isinstance(item, SourceRows):
            yield item
        elif len(report.planned) < _MAX_PLANNED:
            yield from _arrays(item.each(), report)
        else:
            report.values += len(item) * array_values(item.table.fields, item.table.layouts)


def _planned_array(item: SourceItem) -> dict[str, Any]:
    if item.shape is None:
        layout = item.fetch(0, None).layout
        item = item._replace(shape=layout.shape, dtype=layout.dtype)
    return {"shape": item.shape, "dtype": str(item.dtype), "bytes": item.nbytes}


def _planned_sample(sample: SourceSample) -> tuple[dict[str, Any], int]:
    """With the number of values in its arrays."""
    arrays = {name: _planned_array(item) for name, item in sample.arrays().items()}
    fields = {f.name: {"kind": f.kind.value, **arrays.get(f.name, {})} for f in sample.fields}
    planned = {"fields": fields, "bytes": sum(array["bytes"] or 0 for array in arrays.values())}
    return planned, sum(math.prod(array["shape"]) for array in arrays.values())
