"""Runs a job on Ray, which places and retries the tasks. Each task runs its items as a local job.

Every attempt writes into its own hidden folder. Only the archives of an attempt whose result
arrived are moved into the store, so a retried task can never add an id twice. A task does not know
the store's ids, so the ids that a function chose are checked before that move.
"""

import os
import pickle
import tempfile
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, count
from typing import Any

from featstore.errors import DuplicateIdError, FeatstoreError, MissingFileError, StorageError
from featstore.groups import Group
from featstore.jobs.claim import drop_ids
from featstore.jobs.history import Attempt, History, hash_of, move_archive, read_journal
from featstore.jobs.output import Destination
from featstore.jobs.pool import run_locally
from featstore.jobs.registry import Registry
from featstore.jobs.report import Failure, Report, log
from featstore.jobs.worker import Item, Task, Work, ids_of_items, size_of
from featstore.lazy import require
from featstore.storage.access import exists, remove_folder, walk, whole_file
from featstore.storage.durability import make_folder
from featstore.storage.location import Location

_SMALLEST_GROUP, _LARGEST_GROUP = 8, 4096  # in items, for each core of a task
_GROUP_BYTES = 2**25  # of pickled items, for each core of a task
_RETRIES = 3
_PROBE_FILE = "run"
_loaded: dict[str, Work] = {}  # in a Ray worker: its latest job's work, which holds the model


def run_on_ray(
    address: str,
    work: Work,
    tasks: Iterator[Task],
    destination: Destination,
    registry: Registry,
    jobs: int,
    timeout: float | None,
) -> Generator[Report, None, None]:
    """Yields each Ray task's report once its archives are in the store. It regroups `tasks`."""
    ray, items, cores = require("ray", "ray"), chain.from_iterable(tasks), max(jobs, 1)
    drafts = destination.store.join(f".drafts-{destination.prefix}")
    running: dict[Any, list[Item]] = {}
    with ExitStack() as stack:
        if not ray.is_initialized():
            try:
                ray.init(address, logging_level="warning")
            except (ConnectionError, ValueError, RuntimeError) as error:
                raise StorageError(f"cannot reach Ray at {address}: {error}") from None
            stack.callback(ray.shutdown)
        stack.callback(remove_folder, drafts)
        stack.callback(lambda: [ray.cancel(task, force=True) for task in running])
        with whole_file(drafts.join(_PROBE_FILE)) as probe:
            probe.write(b"Archives wait here until their task has reported. Safe to delete.\n")
        if not any(one["Alive"] and one["Resources"].get("CPU", 0) >= cores for one in ray.nodes()):
            log.warning("No node has %d cores yet. Waiting for one; or lower jobs.", cores)
        known = registry.history.without_ids(), registry.fields_file or drafts.join("fields.json")
        remote = ray.remote(num_cpus=cores, max_retries=_RETRIES)(_run_group).remote
        submit = partial(remote, os.urandom(8).hex(), ray.put([work]), *known, cores, timeout)
        numbers, submitted = count(), 0
        while True:
            slots = max(int(ray.cluster_resources().get("CPU", 0)) // cores, 1)
            # Groups grow with the job: a small one is spread out, and a large one has few archives.
            size = max(submitted // (4 * slots), _SMALLEST_GROUP * cores)
            size = min(size, _LARGEST_GROUP * cores)
            if len(running) < 2 * slots and (group := next_group(ray, items, size, cores)):
                prefix = f"{destination.prefix}-{next(numbers):06d}"
                target = replace(destination, store=drafts, prefix=prefix, continued=None)
                # Only the ids are kept, since the sources may be large.
                kept = [(id, one if isinstance(one, Group) else None) for id, one in group]
                running[submit(group, target)] = kept
                submitted += sum(map(_weight, group))
            elif not running:
                return
            else:
                for task in ray.wait(list(running), timeout=5)[0]:
                    ids = ids_of_items(running.pop(task))
                    report, archives = _outcome(ray, task, ids)
                    if work.chooses_ids:
                        check_drafts(archives, ids, registry, report)
                    for archive in archives:
                        move_archive(archive, destination.store.join(archive.basename))
                    yield report


def next_group(ray: Any, items: Iterator[Item], count: int, cores: int) -> list[Item]:
    """Takes up to `count` items: fewer if they are large, but at least one for each core."""
    group, counter, weight = [], _ByteCounter(), 0
    # Use one pickler for all the items, as Ray will, so that objects they share count once.
    pickler = ray.cloudpickle.CloudPickler(counter, pickle.HIGHEST_PROTOCOL)
    for item in items:
        group.append(item)
        weight += _weight(item)
        with suppress(Exception):  # Ray reports the cause when it gets the group.
            pickler.dump(item)
        # The first item may carry a large object that all the others share, so it does not count.
        if len(group) == 1:
            counter.size = 0
        if weight >= count or (counter.size >= _GROUP_BYTES * cores and len(group) >= cores):
            break
    return group


def _weight(item: Item) -> int:
    """Returns how many items an item counts as. A `Group` is enough work for one core."""
    return min(size_of(item), _SMALLEST_GROUP)


class _ByteCounter:
    """A file that only counts the bytes written to it."""

    size = 0

    def write(self, data: bytes) -> None:
        self.size += memoryview(data).nbytes


def _outcome(ray: Any, task: Any, ids: Iterable[str]) -> tuple[Report, list[Location]]:
    """Returns the report and the archives of a task that has ended."""
    try:
        outcome: tuple[Report, list[Location]] | FeatstoreError = ray.get(task)
    except ray.exceptions.RayTaskError as error:
        raise FeatstoreError(f"a Ray task failed: {Failure.of('', error.cause).cause}") from None
    except ray.exceptions.RayError as error:
        cause = (
            f"its Ray task was lost, {_RETRIES} retries too ({type(error).__name__}). Running out "
            "of memory is a likely cause. Run the job again."
        )
        return Report(failed=[Failure(id, cause) for id in ids]), []
    if isinstance(outcome, FeatstoreError):
        raise outcome
    return outcome


def check_drafts(
    archives: Iterable[Location], sources: Iterable[str], registry: Registry, report: Report
) -> None:
    """Drops repeated ids from a Ray task's archives, and corrects the task's report."""
    names = {hash_of(id): id for id in sources}
    failed = {failure.id for failure in report.failed}
    for archive in archives:
        given_by = read_journal(archive).sources_by_id()

        def is_repeated(id: str, given_by: dict[int, int] = given_by) -> bool:
            source = names[given_by.get(id_hash := hash_of(id), id_hash)]
            try:
                if registry.take(id, Attempt.at(source)):
                    return False
                report.skipped += 1
            except DuplicateIdError as error:
                if source not in failed:
                    report.failed.append(Failure.of(source, error))
                failed.add(source)
            return True

        report.written -= len(drop_ids(archive, is_repeated))
    report.packed = min(report.packed, report.written)


def _run_group(
    token: str,
    work: list[Work],
    history: History,
    fields_file: Location,
    jobs: int,
    timeout: float | None,
    items: list[Item],
    destination: Destination,
) -> tuple[Report, list[Location]] | FeatstoreError:
    if token not in _loaded:
        _loaded.clear()
        _loaded[token] = work[0]
    attempt, report = destination.store.join(os.urandom(8).hex()), Report()
    try:
        if not exists(destination.store.join(_PROBE_FILE)):
            raise MissingFileError(
                f"{destination.store.parent}: a Ray node does not see this store. The destination "
                "must be a bucket, or a folder that every node has under the same path."
            )
        with tempfile.TemporaryDirectory() as spool, closing(Registry(history, fields_file)) as ids:
            folder = attempt if attempt.is_local else Location(spool)
            make_folder(folder.path)
            destination = replace(destination, folder=folder, store=attempt)
            tasks = _loaded[token].tasks(iter(items))
            for part in run_locally(_loaded[token], tasks, destination, ids, jobs, timeout):
                report.add(part)
        return report, list(map(attempt.join, sorted(walk(attempt))))
    except FeatstoreError as error:
        return error
