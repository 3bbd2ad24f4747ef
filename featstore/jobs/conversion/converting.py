"""`featstore.convert`: copies other formats, Lhotse manifests and other stores into a store.

A conversion scans its sources into a `Plan`, checks the plan, and runs a job that hands each group
to a `JobWriter`, which encodes it, appends it and reads it back.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING

import numpy as np

from featstore.arguments import as_integer
from featstore.encoding.packing import would_pack
from featstore.encoding.settings import Settings
from featstore.errors import DuplicateIdError, FeatstoreWarning, UsageError, warn
from featstore.format.fields import PLAIN
from featstore.groups import PIECE_BYTES, Group
from featstore.jobs.claim import Terms
from featstore.jobs.clashes import may_clash, refuse_clashes
from featstore.jobs.conversion import reruns
from featstore.jobs.conversion.inputs import Inputs, Merge, Selection
from featstore.jobs.conversion.migration import Migration
from featstore.jobs.conversion.plan import Plan
from featstore.jobs.job import Job
from featstore.jobs.output import DEFAULT_ARCHIVE_BYTES, JobWriter
from featstore.jobs.report import (
    ConversionReport,
    Failure,
    JobProgress,
    Report,
    check_job_progress,
    log,
    report_failure,
)
from featstore.jobs.worker import Item, Task, Work
from featstore.runs import bounded_runs
from featstore.sources.choices import Choices, read_renames
from featstore.sources.files import close_all
from featstore.sources.references import References
from featstore.storage.location import Location, Options, PathLike
from featstore.storage.settings import read_settings
from featstore.store.members import is_store
from featstore.store.store import Store
from featstore.types import Codec, FieldSettings, LayoutOptions

TASK_ITEMS = 256  # Smaller groups are sent to a worker together, up to this many items.
_ATTRS_COPIES = 8  # Attributes take about this many times the size of their JSON in memory.
_PACKING_ADVICE = (
    "Each row is a lilcom record, which Lhotse can read. --codec grid packs the rows, with the "
    "same values, which is smaller and much faster."
)

if TYPE_CHECKING:
    from typing_extensions import Unpack


def convert(
    sources: PathLike | Iterable[PathLike] | Store,
    dest: PathLike | None,
    jobs: int = 1,
    *,
    codec: Codec = "auto",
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
    progress: JobProgress = None,
    **layout: "Unpack[LayoutOptions]",
) -> ConversionReport:
    """Converts every item that `dest` does not hold yet, and reads each back.

    `sources` are files, folders or URLs, or an open store or view. No value changes unless
    `tick_power`, `relative_error`, or the `codec` "lilcom" or "grid" is given. With only a codec,
    an array keeps the step that it has, or gets the default one. Samples stay samples, and `fields`
    gives such settings to single fields, as in `{"hidden": {"relative_error": 0.025}}`.

    `ids`, the pattern `select` and the patterns `exclude` take a subset, and `rename` gives new
    ids. With `replace`, new values take the place of those that `dest` has under the same ids.

    `layout` holds the command's options for ids and splitting, under their Python names:
    `datasets`, `id_from`, `names`, `rows`, `lengths`, `length_column`, `bounds`, `ends`,
    `inclusive_ends`, `time_axis`, `transpose`, `id_column`, `attr_columns`, `samples` and
    `columns`.
    """
    if dest is None and not dry_run:
        raise UsageError("a conversion needs a destination: give -o STORE.")
    check_job_progress(progress)
    store = Location(dest or "STORE", storage_options)
    choices = Choices.of(layout)
    settings = Settings(
        codec,
        tick_power,
        chunk_frames,
        relative_error,
        time_axis=choices.time_axis,
        fields=fields,
        is_conversion=True,
    )
    if isinstance(rename, str | os.PathLike):
        rename = read_renames(Location(rename, storage_options))
    selection = Selection(ids, select, exclude, rename)
    references = References(map_prefix, storage_options)
    inputs = Inputs(sources, None if dest is None else store, choices, references, storage_options)
    if inputs.manifests and (selection or choices != Choices()):
        raise UsageError("a manifest is converted whole, so it takes no options for ids or layout.")
    if not dry_run:
        inputs.check_id_column()

    report = ConversionReport(largest_relative_error=0.0)
    with ExitStack() as stack:
        stack.callback(close_all)
        migration = stack.enter_context(closing(Migration(inputs.manifests, store, references)))
        merge = Merge(inputs.locations, inputs.files)
        selection.strip_ids(lambda: inputs.scan(migration, trust_pt))
        scan = merge.watch(selection.apply(inputs.scan(migration, trust_pt)))
        plan = stack.enter_context(closing(Plan(scan, report, bool(choices.samples))))
        report.total, report.source_bytes = plan.item_count, inputs.size
        if plan.item_count:
            settings.check(plan.fields, plan.example_field())
        elif not report.failed:
            _explain_empty_plan(inputs, selection, report)
        if not dry_run:
            plan.check_destination(store)
        if selection.renames or not inputs.has_unique_ids:
            _check_ids(plan, inputs, report if dry_run else None)
        close_all()  # No source may be open when the workers fork.
        if mixture := merge.warning():
            warn(mixture)

        if dry_run:
            plan.describe(report)
            report.suggestions = inputs.suggestions()
        else:
            attrs = settings.store_attrs(inputs.attrs(merge), plan.fields)
            attrs["conversion"] = inputs.recorded() | settings.recorded() | selection.recorded()
            terms = Terms(attrs, inputs.version_tags())
            if plan.is_ordered:
                # Several workers would each write their own archives, and so mix the rows.
                jobs = min(as_integer("jobs", jobs, 0), 1)
            job = Job(store, terms, _Conversion(settings), report, jobs, archive_bytes, ray=ray)
            job.progress, job.replace = progress, replace
            job.adapt_terms = partial(reruns.terms_for_store, store, None if replace else plan)
            job.run((group.id(0), group) for group in plan)
            migration.write_manifests(report)
            reruns.check_sources_after_job(store, terms, inputs.versions, plan, report)
            reruns.check_hdf5_layout_was_kept(store, terms, report)
            if _grid_would_pack(plan, settings, report):
                report.suggestions.append(_PACKING_ADVICE)
        if mixture:
            report.warnings.setdefault(FeatstoreWarning.__name__, mixture)
    return report


@dataclass
class _Conversion(Work):
    """The work of a conversion. Each item of its job is a whole group, under the first id."""

    settings: Settings
    copies_groups = True

    def tasks(self, items: Iterator[Item]) -> Iterator[Task]:
        return bounded_runs(items, lambda item: _task_share(item[1]), TASK_ITEMS, PIECE_BYTES)

    def run(self, task: Task, output: JobWriter) -> None:
        _keep_freed_memory()
        for _, group in task:
            output.add(group, self.settings)


@cache
def _keep_freed_memory() -> None:
    """Keeps the memory of one group for the next, which saves up to a fifth of the time.

    glibc keeps freed memory up to twice the largest allocation so far. This one is never touched.
    """
    np.empty(2 * PIECE_BYTES, np.uint8)


def _task_share(group: Group) -> int:
    """Returns how much of a task a group fills, by its items or by its bytes, whichever is more.

    The result is in bytes, and a task is full at `PIECE_BYTES`.
    """
    if len(group) >= TASK_ITEMS:
        return PIECE_BYTES
    attrs = group.encoded_attrs
    size = _ATTRS_COPIES * len(attrs if isinstance(attrs, bytes) else attrs.data)
    for column in group.columns.values():
        layouts = map(column.layout, range(len(group)))
        size += sum(layout.nbytes if layout else PIECE_BYTES // 16 for layout in layouts)
    return max(size, len(group) * PIECE_BYTES // TASK_ITEMS)


def _check_ids(plan: Plan, inputs: Inputs, dry_run_report: Report | None) -> None:
    """Refuses ids that occur twice. A dry run reports them instead."""
    try:
        if may_clash(plan):
            refuse_clashes(lambda: plan, "")
    except DuplicateIdError as error:
        message = f"{error}{inputs.advice_on_repeated_ids()}"
        if dry_run_report is None:
            raise DuplicateIdError(message) from None
        dry_run_report.failed.append(Failure("ids", message))


def _explain_empty_plan(inputs: Inputs, selection: Selection, report: Report) -> None:
    """Says why there is nothing to convert. That is a failure unless the sources are just empty."""
    is_just_empty = (inputs.files and not report.left_out) or all(
        is_store(location) and read_settings(location) for location in inputs.locations
    )
    if selection.ids == {} or (is_just_empty and not inputs.choices.datasets):
        log.warning("There is no array to convert: each source, or the list of ids, is empty.")
    else:
        names = ", ".join(map(str, inputs.locations[:3]))
        cause = "--datasets matches" if inputs.choices.datasets else "there is"
        report_failure(report, names, f"{names}: {cause} no array to convert. See `featstore ls`.")


def _grid_would_pack(plan: Plan, settings: Settings, report: Report) -> bool:
    """Returns whether rows were stored as records only because lilcom has no packs."""
    choice = settings.choice(PLAIN)
    has_only_a_step = choice.codec == "auto" and choice.tick_power is not None
    if report.packed or not (choice.codec == "lilcom" or has_only_a_step):
        return False
    on_grid = settings.changed(codec="grid")
    return any(would_pack(group, on_grid) for group in plan)
