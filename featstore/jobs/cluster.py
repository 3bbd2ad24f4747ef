"""Runs a job on Ray, which places and retries the tasks. Each task runs its items as a local job.

Every attempt writes into its own hidden folder. Only the archives of an attempt whose result
arrived are moved into the store, so a retried task can never add an id twice. A task does not know
the store's ids, so the ids that a function chose are checked before that move.
"""

import os
import pickle
import tempfile
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from itertools import count
from typing import Any

from featstore.errors import FeatstoreError, MissingFileError, StorageError
from featstore.jobs.destination import Destination, check_drafts, move_archive
from featstore.jobs.pool import run_locally
from featstore.jobs.registry import Registry
from featstore.jobs.report import Failure, Report, log
from featstore.jobs.worker import Item, Work, ids_of_items, size_of, without_sources
from featstore.lazy import require
from featstore.storage.access import backend_of, exists, remove_folder, walk, whole_file
from featstore.storage.durability import make_folder
from featstore.storage.location import Location

_SMALLEST_GROUP, _LARGEST_GROUP = 8, 4096
_GROUP_BYTES = 2**25  # of pickled items, for each worker of a task
_RETRIES = 3
_PROBE_FILE = "run"
_loaded: dict[str, Work] = {}  # in a Ray worker: its latest job's work, which holds the model


def run_on_ray(
    address: str,
    work: Work,
    items: Iterator[Item],
    destination: Destination,
    jobs: int,
    timeout: float | None,
) -> Generator[Report, None, None]:
    """Yields each task's report once its archives are in the store."""
    ray = require("ray", "ray")
    drafts = destination.store.join(f".drafts-{destination.prefix}")
    running: dict[Any, list[Item]] = {}
    with ExitStack() as stack:
        if not ray.is_initialized():
            _connect(ray, address)
            stack.callback(ray.shutdown)
        stack.callback(remove_folder, drafts)
        stack.callback(lambda: [ray.cancel(task, force=True) for task in running])
        with whole_file(drafts.join(_PROBE_FILE)) as probe:
            probe.write(b"Archives wait here until their task has reported. Safe to delete.\n")
        registry = None
        if work.chooses_ids:
            registry = stack.enter_context(closing(Registry(destination.history)))
        in_task = replace(
            destination,
            store=drafts,
            history=destination.history.without_ids(),
            fields_file=destination.fields_file or drafts.join("fields.json"),
        )

        cores = max(jobs, 1)
        remote = ray.remote(num_cpus=cores, max_retries=_RETRIES)(_run_group)
        shared, token, numbers, submitted = ray.put([work]), os.urandom(8).hex(), count(), 0
        if not any(
            node["Alive"] and node["Resources"].get("CPU", 0) >= cores for node in ray.nodes()
        ):
            log.warning(
                "No node has %d cores for a task yet. Waiting for one; or lower jobs.", cores
            )
        while True:
            slots = max(int(ray.cluster_resources().get("CPU", 0)) // cores, 1)
            # Groups grow with the job: a small one is spread out, and a large one has few archives.
            size = min(
                max(submitted // (4 * slots), _SMALLEST_GROUP * cores), _LARGEST_GROUP * cores
            )
            if len(running) < 2 * slots and (group := next_group(ray, items, size, cores)):
                target = replace(in_task, prefix=f"{destination.prefix}-{next(numbers):06d}")
                task = remote.remote(token, shared, group, target, cores, timeout)
                running[task] = without_sources(group)
                submitted += sum(map(_weight, group))
            elif not running:
                return
            else:
                for task in ray.wait(list(running), timeout=5)[0]:
                    yield _commit(ray, task, running.pop(task), destination.store, registry)


def next_group(ray: Any, items: Iterator[Item], count: int, cores: int) -> list[Item]:
    """Takes up to `count` items: fewer if they are large, but at least one for each core."""
    group, counter, allowed = [], _ByteCounter(), _GROUP_BYTES * cores
    # Use one pickler for all the items, as Ray will, so that objects they share count once.
    pickler = ray.cloudpickle.CloudPickler(counter, pickle.HIGHEST_PROTOCOL)
    weight = 0
    for item in items:
        group.append(item)
        weight += _weight(item)
        with suppress(Exception):  # Ray reports the cause when it gets the group.
            pickler.dump(item)
        # The first item may carry a large object that all the others share, so it does not count.
        if len(group) == 1:
            counter.size = 0
        if weight >= count or (counter.size >= allowed and len(group) >= cores):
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


def _connect(ray: Any, address: str) -> None:
    try:
        ray.init(address, logging_level="warning")
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise StorageError(f"cannot reach Ray at {address}: {error}") from None


def _commit(
    ray: Any, task: Any, items: list[Item], store: Location, registry: Registry | None
) -> Report:
    try:
        outcome = ray.get(task)
    except ray.exceptions.RayTaskError as error:
        raise FeatstoreError(f"a Ray task failed: {Failure.of('', error.cause).cause}") from None
    except ray.exceptions.RayError as error:
        cause = (
            f"its Ray task was lost, {_RETRIES} retries too ({type(error).__name__}). Running out "
            "of memory is a likely cause. Run the job again."
        )
        return Report(failed=[Failure(id, cause) for id in ids_of_items(items)])
    if isinstance(outcome, FeatstoreError):
        raise outcome
    report: Report = outcome[0]
    if registry:
        check_drafts(outcome[1], ids_of_items(items), registry, report)
    for archive in outcome[1]:
        move_archive(archive, store.join(archive.basename))
    return report


def _run_group(
    token: str,
    work: list[Work],
    items: list[Item],
    destination: Destination,
    jobs: int,
    timeout: float | None,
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
        with tempfile.TemporaryDirectory() as spool:
            folder = attempt if backend_of(attempt).is_local else Location(spool)
            make_folder(folder.path)
            destination = replace(destination, folder=folder, store=attempt)
            for part in run_locally(_loaded[token], iter(items), destination, jobs, timeout):
                report.add(part)
        return report, list(map(attempt.join, sorted(walk(attempt))))
    except FeatstoreError as error:
        return error
