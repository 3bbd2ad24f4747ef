"""The engine of every job that fills a store: it resumes, runs the workers, reports and indexes."""

import math
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from featstore import errors, system
from featstore.arguments import as_integer
from featstore.errors import DuplicateIdError, StorageError, UsageError, quoted, warn
from featstore.format.blocks import hash_id
from featstore.format.fields import Fields
from featstore.format.text import decode_attrs, encode_attrs, encode_id
from featstore.idset import IdSet
from featstore.jobs import changing
from featstore.jobs.claim import AdaptTerms, Claim, Shard, Terms, agreed_settings
from featstore.jobs.cluster import run_on_ray
from featstore.jobs.history import History, has_journal, hash_of
from featstore.jobs.output import DEFAULT_ARCHIVE_BYTES, Destination
from featstore.jobs.pool import run_locally
from featstore.jobs.registry import Registry
from featstore.jobs.report import Failure, JobProgress, Report, job_progress, log, report_warning
from featstore.jobs.sources import CHANGED, ChangedItems, Sources, VersionLog
from featstore.jobs.worker import Item, Task, Work, ids_of_items
from featstore.storage.access import backend_of, is_folder, remove_folder, walk
from featstore.storage.location import Location
from featstore.storage.settings import read_settings, store_lock, write_settings
from featstore.store.losses import refuse_losses
from featstore.store.members import SHARDS_FOLDER, SUFFIX, ShardRun, forget_shards, stored_index
from featstore.versions import UNKNOWN

_ITEMS_AHEAD = 256  # Their sources are kept in memory.


@dataclass
class Job:
    """One run of some work on a store. It adds to `report` as it goes."""

    store: Location
    terms: Terms
    work: Work
    report: Report
    jobs: int = 1
    archive_bytes: int = DEFAULT_ARCHIVE_BYTES
    timeout: float | None = None
    shard: Shard = field(default_factory=Shard)
    give_up_after: int | None = None
    ray: str | None = None
    progress: JobProgress = None
    replace: bool = False
    sync: bool = False
    prune: bool = False
    adapt_terms: AdaptTerms = field(default=lambda settings, terms: terms)

    def __post_init__(self) -> None:
        as_integer("jobs", self.jobs, 0)
        as_integer("archive_bytes", self.archive_bytes, 1)
        if self.ray and system.RAY_PROBLEM:
            raise UsageError(f"{system.RAY_PROBLEM}. Use jobs= here, and shard= across machines.")
        if not backend_of(self.store).is_shared:
            self.jobs = 0  # A worker's files would exist only in the worker's memory.
        if self.replace and self.shard.total > 1:
            raise UsageError("--replace changes the store in one step, so it takes no --shard.")
        if self.prune and self.shard.total > 1:
            raise UsageError("--prune needs to see all the sources, so it takes no --shard.")
        if self.prune:
            changing.check_is_local(self.store)
        if self.timeout is not None and not (self.timeout > 0 and self.jobs):
            raise UsageError("a timeout is a positive number of seconds, and needs jobs above 0.")
        self.terms = self.terms._replace(attrs=decode_attrs(encode_attrs(self.terms.attrs)))
        self._stale = 0  # the number of items that failed because their sources have changed

    def run(self, items: Iterable[Item]) -> None:
        """Runs the job. If `items` raises, started work ends first."""
        store, report = self.store, self.report
        self._changed = ChangedItems(may_spill=isinstance(items, Iterator))
        with job_progress(self.progress) as self._on_progress, closing(self._changed):
            items = _check_for_losses(store, map(_checked_pair, items))
            if self.replace and is_folder(store) and next(walk(store, SUFFIX), None):
                sources = self._replace(items)
            else:
                sources = self._add(store, self.shard, items)
                if self._changed and not report.stopped_early:
                    self._replace(self._changed)
            if not sources or not sources.hashes or report.stopped_early or self.shard.total > 1:
                sources = None  # It is not known which ids have no source.
            if self.prune:
                self._prune(sources)
            elif sources:
                sources.report_orphans(report, History.of(store) if report.replaced else None)

    def _add(
        self, store: Location, shard: Shard, items: Iterable[Item], fields: Fields | None = None
    ) -> Sources | None:
        """Computes the items that a store lacks. If `fields` are given, all must have those."""
        work, report, sources, problems = self.work, self.report, None, list[Exception]()
        with ExitStack() as stack:
            claim = stack.enter_context(closing(Claim(store, shard, self.terms, self.adapt_terms)))
            self._shard_run = ShardRun(store, *shard) if shard.total > 1 else None
            history = claim.history()
            history.fields = fields or history.fields
            if work.copies_groups:
                missing = self._missing_groups(claim.announcing(items), history)
            else:
                sources = Sources(work, history, stack.enter_context(closing(VersionLog(store))))
                missing = self._missing(claim.announcing(items), sources)
            folder, fields_file = store, None
            if not store.is_local:
                folder = Location(stack.enter_context(tempfile.TemporaryDirectory()))
            if shard.total > 1 and work.chooses_ids:
                fields_file = store.join(SHARDS_FOLDER).join("fields.json")
            registry = stack.enter_context(closing(Registry(history, fields_file)))
            target = Destination(folder, store, claim.prefix, self.archive_bytes, claim.continued)
            tasks = self._tasks(_until_error(missing, problems), sources)
            least = history.count - report.written
            execute = partial(run_on_ray, self.ray) if self.ray else run_locally
            with closing(execute(work, tasks, target, registry, self.jobs, self.timeout)) as parts:
                for part in parts:
                    while sources and part._versions:
                        sources.log.add(*part._versions.pop())
                    self._note(part)
            if not (problems or report.stopped_early):
                if self._shard_run:
                    self._shard_run.note_finished()
                elif report.skipped or not history.count:  # It is the same job, run without shards.
                    forget_shards(store)
            stored = self._index(claim)
        # With shards the count proves nothing, since another shard may truncate a counted record.
        if stored is not None and shard.total == 1 and stored < least + report.written:
            raise StorageError(
                f"{store}: {least + report.written - stored:,} arrays went missing during the job: "
                "another program moved or deleted archives. Run the job again to write them anew."
            )
        for name, message in report.warnings.items():
            warn(message, getattr(errors, name, errors.FeatstoreWarning))
        if problems:
            raise problems.pop()
        return sources

    def _replace(self, items: Iterable[Item]) -> Sources | None:
        """Runs the job into a hidden store, and then moves its archives into this one."""
        store, own, staging = self.store, self.terms, self.store.join(changing.STAGING)
        patience = math.inf if self.shard.total > 1 else 0  # for the other shards
        with changing.changing(store, may_refill=True, patience=patience):
            settings = read_settings(store)
            terms = self.adapt_terms(settings, own)
            # Where `extract` has recorded how it stores values, it must go on in that way.
            only_adds = "conversion" in own.attrs or "codec" not in settings.get("attrs", {})
            settings = agreed_settings(store, settings, Terms(terms.attrs, {}, only_adds))
            # Keep what a killed run left only if it is known to come from the same sources.
            expected = {"attrs": own.attrs, "sources": own.sources}
            if not own.sources or read_settings(staging) != expected:
                remove_folder(staging)
            items = _check_for_losses(staging, items)
            sources = self._add(staging, Shard(), items, History.of(store).fields)
            change = changing.change_of_storage(staging, store)
            moving = _moving_versions(staging, store) if sources else nullcontext()
            self.report.replaced = changing.replace_from(staging, store, moving)
            if not self.report.failed:  # Otherwise a rerun would take the old values for the new.
                settings["sources"] |= terms.sources
            with store_lock(store):
                write_settings(store, settings)
            remove_folder(staging)
        if change:
            report_warning(self.report, change)
        return sources

    def _prune(self, sources: Sources | None) -> None:
        """Removes the ids that no source gave."""
        store, report = self.store, self.report
        if not sources or sources.has_unlisted:
            cause = "not every source could be listed" if report.failed else "there are no sources"
            raise UsageError(f"{store}: nothing was pruned, since {cause}.")
        sources.report_orphans(report, History.of(store))
        if report.orphaned:
            with changing.changing(store):
                report.pruned = changing.remove_ids(store, list(sources.orphans(History.of(store))))

    def _index(self, claim: Claim) -> int | None:
        """Indexes the store. Returns its number of arrays, or None if that is not yet certain."""
        with store_lock(store := claim.store):
            if claim.owner.total > 1 and (losses := changing.refused_losses(store)):
                # Other shards may refill the losses. The last one to run indexes the store.
                self.report.warnings.setdefault(errors.FeatstoreWarning.__name__, losses[0].message)
                return None
            try:
                return changing.commit_index(store)
            except DuplicateIdError:
                if (failed := claim.drop_repeats()) is None:
                    raise
            # Other shards drop their own repeated ids, and the last to do so indexes the store.
            with suppress(DuplicateIdError):
                changing.commit_index(store)
        self._note(Report(written=-min(len(failed), self.report.written), failed=failed))
        return None

    def _tasks(self, items: Iterator[Item], sources: Sources | None) -> Iterator[Task]:
        """Yields each task once its versions are safe from a kill. Ray's nodes make their own."""
        for task in ([item] for item in items) if self.ray else self.work.tasks(items):
            if sources:
                sources.log.flush()
            yield task

    def _missing_groups(self, items: Iterable[Item], history: History) -> Iterator[Item]:
        """Yields what the store lacks of each group. Repeated ids have been refused already."""
        for _, group in items:
            missing = group.select(history.lacks(group.ids))
            if len(missing) < len(group):
                self._note(Report(skipped=len(group) - len(missing)))
            if missing:
                yield missing.id(0), missing

    def _missing(self, items: Iterable[Item], sources: Sources) -> Iterator[Item]:
        """Yields the items of this shard that the store lacks, and reports the rest."""
        seen, report = IdSet(), self.report
        for id, source in items:
            if report.failed and self._has_only_failed():
                report.stopped_early = True
                log.error("Stopping early: all %d items so far have failed.", len(report.failed))
                return
            try:
                encode_id(id)
            except UsageError as error:
                sources.has_unlisted = True
                self._note(Report(failed=[Failure.of(id, error)]))
                continue
            if self._shard_run and not self._is_ours(id, source, sources.history):
                report.other_shards += 1
            elif not seen.add(id):
                self._note(Report(failed=[Failure(id, "an earlier item has the same id.")]))
            elif (outcome := sources.to_compute(id, source)) is None:
                report.skipped += 1
                self._on_progress(report)
            elif not isinstance(outcome, Failure):
                yield outcome
            elif outcome.cause is CHANGED and self.sync:
                self._changed.append((id, source))
            else:
                self._stale += outcome.cause is CHANGED
                self._note(Report(failed=[outcome]))

    def _is_ours(self, id: str, source: Any, history: History) -> bool:
        """Returns whether an item belongs to this shard, and counts it in the record of shards."""
        assert self._shard_run
        owner = hash_id(self.work.shard_id(id, source).encode(errors="replace")) % self.shard.total
        self._shard_run.note_item(owner, hash_of(id), partial(history.is_finished, id))
        return owner == self.shard.number

    def _has_only_failed(self) -> bool:
        report, limit = self.report, self.give_up_after
        if limit is None or report.written or report.no_output or report._has_held_results:
            return False
        # A resumed job meets its earlier failures first, and they are no reason to stop.
        return len(report.failed) - self._stale >= max(limit, report.skipped)

    def _note(self, part: Report) -> None:
        self.report.add(part)
        for failure in part.failed:
            log.warning("%s failed: %s", quoted(failure.id), failure.cause)
        self._on_progress(self.report)


@contextmanager
def _moving_versions(staging: Location, store: Location) -> Iterator[None]:
    """Gives the store the staged versions, while the block gives it the staged values."""
    staged, log = VersionLog(staging), VersionLog(store)
    affected, finished = History.of(staging).sources()
    # A kill may leave either value, so these count as changed until the block has ended.
    log.add_all((source, UNKNOWN) for source in affected.tolist())
    yield
    log.add_all((source, staged.get(source) or UNKNOWN) for source in finished.tolist())


def _checked_pair(item: Item) -> Item:
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise UsageError(f"an item is an (id, source) pair, not {quoted(item)}.")
    return item


def _until_error(items: Iterator[Item], problems: list[Exception]) -> Iterator[Item]:
    try:
        yield from items
    except Exception as error:
        problems.append(error)


def _check_for_losses(store: Location, items: Iterable[Item]) -> Iterable[Item]:
    """Refuses a store with losses, unless this job may write them again. Returns the same items.

    It may if an item has a lost id. In a long job, any id of the store among the first items is
    enough. If a loss remains after the job, the index is kept as it is.
    """
    found = changing.losses_before_change(store) if is_folder(store) else []
    losses = [loss for loss in found if loss.name]  # This job may be one of the unfinished shards.
    refused = [loss for loss in losses if loss.is_refused]
    if not refused or not all(one.is_refillable and one.root.key == store.key for one in refused):
        refuse_losses(losses)
        return items
    if any(has_journal(loss.place.basename) for loss in refused):
        return items  # The lost ids are those of `Output`s, which the items do not show.
    index, lost = stored_index(store), np.concatenate([loss.positions for loss in refused])
    rest, ahead, has_known_id = iter(items), [], False
    for item in rest:
        ahead.append(item)
        positions = np.array(index.find(ids_of_items([item])) if index else [])
        if np.isin(positions, lost).any():
            return chain(ahead, rest)
        has_known_id |= bool((positions >= 0).any())
        if len(ahead) == _ITEMS_AHEAD:
            break
    # If no id was lost, an archive only needs closing.
    if not (has_known_id and (len(ahead) == _ITEMS_AHEAD or not len(lost))):
        refuse_losses(refused)
    return chain(ahead, rest)
