"""A job's work and its tasks, and the loop that runs them in a worker process."""

import gc
import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from featstore.errors import FeatstoreError, StorageError, UsageError, collecting_warnings
from featstore.format.row_ids import texts_of
from featstore.groups import Group
from featstore.jobs.history import hash_of
from featstore.jobs.output import DestinationError, JobWriter
from featstore.jobs.report import Failure, Report
from featstore.system import die_with
from featstore.versions import Version

Item = tuple[str, Any]  # an id and its source, or a conversion's `Group` under its first id
Task = list[Item]

_THREAD_VARIABLES = ("OMP", "OPENBLAS", "MKL", "NUMEXPR", "RAYON")
_HELD_BYTES = 2**25  # of the pickled sources of held results, which the parent keeps meanwhile


class Unread(NamedTuple):
    """A source that names files. Its worker hashes them, so that the parent need not read any."""

    source: Any
    version: Version


class Work:
    """What a job does with its items. Workers inherit it, or get a pickled copy if spawned."""

    copies_groups = False  # Whether the items are groups, which need no versions and no BLAS.
    chooses_ids = False  # Whether ids and fields are known only once an item has run.

    def version_of(self, source: Any) -> Version:
        """Runs in the workers' parent."""
        raise NotImplementedError

    def shard_id(self, id: str, source: Any) -> str:
        """Returns the text that decides an item's shard. Items with the same text share one."""
        return id

    def tasks(self, items: Iterator[Item]) -> Iterator[Task]:
        """Groups items for the workers. Runs in their parent."""
        raise NotImplementedError

    def load(self) -> None:
        """Runs once on each machine before its workers fork, or else in each spawned worker."""

    def start(self) -> None:
        """Runs once in each worker."""

    def run(self, task: Task, output: JobWriter) -> None:
        """Writes each item, holds its result, or notes its failure in the output's report."""
        raise NotImplementedError

    def held(self) -> Sequence[str]:
        """Returns the ids of the results that wait to be written, oldest first."""
        return ()

    def flush(self, output: JobWriter, is_last: bool) -> None:
        """Writes the held results. Some may wait for the last flush, which follows all tasks."""


class Message(NamedTuple):
    """A message from a worker to its parent."""

    report: Report | None = None  # of the task that has just ended
    is_ready: bool = True  # for another task
    held: int = 0  # the number of results that wait in the worker
    latest: Sequence[str] = ()  # the ids of the newest of those, including all from this task


def run_task(work: Work, task: Task, output: JobWriter, flush: bool = False) -> Report:
    """Runs a task, or the last flush if the task is empty, and returns its report.

    Our warnings go into the report, since a worker's would not reach the caller.
    """
    with collecting_warnings() as caught:
        work.run([_with_files_hashed(item, output.report) for item in task], output)
        if flush or not task:
            work.flush(output, is_last=not task)
    report, output.report = output.report, Report()
    for warning in caught:
        report.warnings.setdefault(type(warning).__name__, str(warning))
    report._has_held_results = bool(work.held())
    return report


def _with_files_hashed(item: Item, report: Report) -> Item:
    id, source = item
    if not isinstance(source, Unread):
        return item
    with suppress(StorageError):  # The work will report a file that it needs.
        report._versions.append((hash_of(id), source.version.record()))
    return id, source.source


def serve(
    pipe: Connection, inherited: Work | None, make_output: Callable[[], JobWriter], parent: int
) -> None:
    """The main function of a worker process, which runs tasks until it is sent None.

    It sends `Message`s, or an error that ends the job. A spawned worker has inherited no work, and
    first asks for it by sending None.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C means.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    die_with(parent)
    gc.freeze()  # A collection would write to, and so copy, every inherited object's page.
    gc.enable()
    try:
        work = inherited or _load_work(pipe)
        if not work.copies_groups:  # Thread pools take a while to find.
            _use_one_thread()
        work.start()
    except Exception as error:
        pipe.send(FeatstoreError(f"a worker's set-up failed: {Failure.of('', error).cause}"))
        return
    output, held_bytes = make_output(), 0
    pipe.send(Message())
    try:
        while order := pickle.loads(pickled := pipe.recv_bytes()):
            task, flush = order
            report = run_task(work, task, output, flush or held_bytes > _HELD_BYTES)
            held = work.held()
            held_bytes = held_bytes + len(pickled) if len(held) > len(task) else 0
            pipe.send(Message(report, not output.unpublished, len(held), held[-len(task) :]))
            if output.unpublished:  # An upload does not count toward the next item's timeout.
                output.publish()
                pipe.send(Message())
        if work.held():
            pipe.send(Message(run_task(work, [], output), is_ready=False))
        output.close()
    except DestinationError as error:
        pipe.send(error.args[0])


def _load_work(pipe: Connection) -> Work:
    pipe.send(None)
    try:
        work: Work = pipe.recv()
    except Exception as error:
        raise unpicklable(error) from None
    work.load()
    return work


def unpicklable(error: Exception) -> UsageError:
    return UsageError(
        "workers are spawned on this system, so fn, model and setup must be picklable, with all "
        f"that they refer to ({Failure.of('', error).cause}). Pass jobs=0 to run them in this "
        "process, or make the object that cannot be pickled in setup."
    )


def _use_one_thread() -> None:
    """Limits libraries to one thread: workers fill the cores, and a forked OpenMP pool hangs."""
    from threadpoolctl import threadpool_limits

    os.environ.update({f"{name}_NUM_THREADS": "1" for name in _THREAD_VARIABLES})
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    threadpool_limits(1)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


def size_of(item: Item) -> int:
    """Returns the number of ids that an item stands for."""
    return len(item[1]) if isinstance(item[1], Group) else 1


def ids_of_items(items: Iterable[Item]) -> Iterator[str]:
    for id, source in items:
        yield from texts_of(source.ids) if isinstance(source, Group) else [id]
