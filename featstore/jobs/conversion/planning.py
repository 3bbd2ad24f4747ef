"""`featstore.convert`: other formats, Lhotse manifests and other stores to a store."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from featstore.arguments import as_integer
from featstore.codecs.samples import FieldSettings
from featstore.errors import (
    DuplicateIdError,
    FeatstoreWarning,
    UnsupportedError,
    UsageError,
)
from featstore.jobs.claim import Terms
from featstore.jobs.conversion.accounting import fail, taken
from featstore.jobs.conversion.adding import NAMED_FILES, name_of_input, negotiate
from featstore.jobs.conversion.advice import refuse_repeats
from featstore.jobs.conversion.backlog import Backlog
from featstore.jobs.conversion.copying import Conversion
from featstore.jobs.conversion.dry_run import plan
from featstore.jobs.conversion.field_recoding import FieldRecoding
from featstore.jobs.conversion.manifests import Migration
from featstore.jobs.conversion.merging import Merge
from featstore.jobs.conversion.open_stores import archives_of, items_of, view_settings
from featstore.jobs.conversion.recoding import Recoding
from featstore.jobs.conversion.row_copying import RowConversion
from featstore.jobs.conversion.sample_copying import SampleConversion
from featstore.jobs.conversion.selecting import Subset
from featstore.jobs.conversion.shared_fields import SharedFields
from featstore.jobs.conversion.source_changes import look_again
from featstore.jobs.conversion.source_files import find_files
from featstore.jobs.conversion.source_items import Sources
from featstore.jobs.job import Job
from featstore.jobs.output import DEFAULT_ARCHIVE_BYTES
from featstore.jobs.report import ConversionReport, Failure, Report, log
from featstore.jobs.worker import Item
from featstore.sources.choices import Choices
from featstore.sources.context import SourceFile
from featstore.sources.discovery import fingerprint, refuse_overlap
from featstore.sources.handles import close_all
from featstore.sources.id_lists import read_renames
from featstore.sources.items import (
    LeftOut,
    Listed,
    SourceRows,
)
from featstore.sources.parquet.embeddings import column_names
from featstore.sources.references import References
from featstore.storage.changes import ChangedError
from featstore.storage.location import Location, Options, PathLike
from featstore.storage.settings import read_settings
from featstore.store.members import is_store
from featstore.store.store import Store, view_of
from featstore.store.store import open as open_store

_PACKING_ADVICE = (
    "Each row is a lilcom record, which Lhotse can read. --codec grid packs the rows, with the "
    "same values, which is smaller and much faster."
)


def convert(
    sources: PathLike | Iterable[PathLike] | Store,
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
    exclude: Iterable[str] = (),
    rename: Mapping[str, str] | PathLike | None = None,
    replace: bool = False,
    trust_pt: bool = False,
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
    `ids`, the pattern `select` and the patterns `exclude` take a subset, and `rename` gives new
    ids. With `replace`, new values take the place of ids that `dest` has. `sources` may be an open
    store or a view.
    `layout` holds the command's options for ids and splitting, under their Python names:
    `datasets`, `id_from`, `names`, `rows`, `lengths`, `length_column`, `bounds`, `ends`,
    `inclusive_ends`, `time_axis`, `transpose`, `id_column`, `attr_columns`, `samples` and
    `columns`.
    """
    if dest is None and not dry_run:
        raise UsageError("a conversion needs a destination: give -o STORE.")
    store = Location(dest or "STORE", storage_options)
    choices = Choices.of(layout)
    recoding = Recoding(codec, tick_power, relative_error, chunk_frames)
    by_field = FieldRecoding(recoding, fields)
    if isinstance(rename, str | os.PathLike):
        rename = read_renames(Location(rename, storage_options))
    subset = Subset(ids, select, exclude, rename)
    if progress is not None and not callable(progress):
        raise UnsupportedError("progress is a function, which is called with the report.")
    opened = sources if isinstance(sources, Store) else None
    locations = _locations(sources, None if dest is None else store, storage_options)
    files = find_files(locations, None if dest is None else store)
    manifests = [f for f in files if f.kind == "manifest" and f.is_named and not f.refusal]
    if manifests and (subset or choices != Choices()):
        raise UsageError("a manifest is converted whole, so it takes no options for ids or layout.")

    report, references = (
        ConversionReport(largest_relative_error=0.0),
        References(map_prefix, storage_options),
    )
    with ExitStack() as stack:
        stack.callback(close_all)
        names = [manifest.location for manifest in manifests]
        migration = stack.enter_context(closing(Migration(names, store, references)))
        listed = Sources(files, choices, references, migration, trust_pt)
        if listed.needs_id_column and not dry_run:
            advice = _parquet_advice(files)
            raise UsageError(
                f"the sources have parquet files, so say where ids come from: {advice}."
            )

        def listing(other: Choices, own: Sources | None = None) -> Iterable[Listed | LeftOut]:
            found = (own or Sources(files, other, references, None, trust_pt)).with_samples()
            return found if opened is None else items_of(opened, found, other)

        subset.settle_blanks(lambda: listing(choices))
        merge, shared = Merge(locations, files), SharedFields()
        chosen = merge.watch(shared.watch(taken(subset.of(listing(choices, listed)), report)))
        items = stack.enter_context(closing(Backlog(chosen)))
        report.total = len(items)
        report.source_bytes = references.size + sum(file.size for file in files)
        if not items and not report.failed:
            _explain_nothing(locations, files, choices, subset, report)
        if items:
            by_field.check(shared.fields, choices.time_axis)
        if not dry_run:
            shared.check_destination(store)
        try:
            if len(manifests) < len(files):  # A migration gives no id twice.
                refuse_repeats(items, files if opened is None else [], choices)
        except DuplicateIdError as error:
            if not dry_run:
                raise
            report.failed.append(Failure("ids", str(error)))
        close_all()
        if mixture := merge.warning():
            warnings.warn(mixture, FeatstoreWarning, stacklevel=2)
        if dry_run:
            plan(items, report)
            report.suggestions = _suggestions(files, choices, listed)
        else:
            inherited = merge.shared_attrs() if opened is None else opened.attrs
            attrs = recoding.store_attrs(inherited | listed.store_attrs())
            attrs = by_field.store_attrs(attrs) if shared.fields else attrs
            given = choices.given() | recoding.settings() | subset.settings() | by_field.settings()
            attrs["conversion"] = given | ({} if opened is None else view_settings(opened))
            stamps = {NAMED_FILES: fingerprint(files), **references.stamps}
            # Several workers would each write their own archives, and so mix a table's rows.
            jobs = min(as_integer("jobs", jobs, 0), 1) if shared.has_tables else jobs
            job = Job(store, attrs, stamps, jobs, archive_bytes, ray=ray, progress=progress)
            job.replace, job.negotiate = (
                replace,
                partial(negotiate, store, None if replace else items),
            )
            singles = SampleConversion(by_field) if shared.fields else Conversion(recoding)
            work = RowConversion(singles, recoding, by_field)
            job.run(work, _for_the_job(items, work, report), report)
            _rewrite(manifests, migration, store, report)
            look_again(files, references, items, store, name_of_input(Terms(attrs, stamps)), report)
        if mixture:
            report.warnings.setdefault(FeatstoreWarning.__name__, mixture)
    return report


def _locations(sources: Any, dest: Location | None, options: Options) -> list[Location]:
    if isinstance(sources, Store):
        scope = view_of(sources).catalog.scope
        if scope.files is None:
            refuse_overlap(scope.root, dest)
        return archives_of(sources)
    is_one = isinstance(sources, str | bytes | os.PathLike) or not isinstance(sources, Iterable)
    return [Location(path, options) for path in ([sources] if is_one else sources)]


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
        yield from ((row.id, row) for row in taken(item.each(), report))


def _explain_nothing(
    sources: Sequence[Location],
    files: Sequence[SourceFile],
    choices: Choices,
    subset: Subset,
    report: Report,
) -> None:
    """An empty list, or an empty store, is only a warning. Input of no use is a failure."""
    names = ", ".join(map(str, sources[:3])) + ", ..." * (len(sources) > 3)
    if subset.ids == {}:
        log.warning("The list of ids is empty, so there is no array to convert.")
    elif choices.datasets:
        fail(report, names, f"{names}: no array matches --datasets. See `featstore ls`.")
    elif (files and not report.left_out) or all(is_store(s) and read_settings(s) for s in sources):
        log.warning("The sources hold no array to convert.")
    else:
        advice = "See what was left out." if files else "There are no files, but for hidden ones."
        fail(report, names, f"{names}: there is no array to convert. {advice}")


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
                fail(report, name, str(error))
                continue
            if written:
                report.manifests.append(str(written))
            else:
                fail(report, name, f"{name} was not written: some of its arrays failed.")
    report.need_featstore = migration.count_needing_featstore()


def _parquet_advice(files: Sequence[SourceFile]) -> str:
    columns = ", ".join(column_names(next(f.location for f in files if f.kind == "parquet")))
    return f"--id-column NAME: a row for each embedding, with the columns {columns}"


def _suggestions(files: Sequence[SourceFile], choices: Choices, sources: Sources) -> list[str]:
    from featstore.sources.hdf5.suggestions import suggest_options

    grouped = [file.location for file in files if file.kind == "hdf5" and choices == Choices()]
    return suggest_options(grouped) + ([_parquet_advice(files)] if sources.needs_id_column else [])
