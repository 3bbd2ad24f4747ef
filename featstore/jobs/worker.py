"""What runs in a worker process."""

import gc
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from featstore.errors import FeatstoreError, FeatstoreWarning
from featstore.jobs.destination import Destination
from featstore.jobs.output import ITEM_ERRORS, DestinationError, JobWriter
from featstore.jobs.registry import Registry
from featstore.jobs.report import Failure, GatheringReport, Report
from featstore.storage.posix import die_with

Item = tuple[str, Any]
Task = list[Item]

_THREAD_VARIABLES = ("OMP", "OPENBLAS", "MKL", "NUMEXPR", "RAYON")


class Work:
    """What a job does with its items. Workers inherit it through a fork."""

    uses_thread_pools = True  # of BLAS or OpenMP, which take a while to find and to limit
    is_unforeseen = False  # Whether ids and fields are known only once an item has run.

    def load(self) -> None:
        """Runs once on each machine, before its workers start."""

    def shard_id(self, id: str, source: Any) -> str:
        """Items that give the same one fall to the same shard."""
        return id

    def tasks(self, items: Iterator[Item]) -> Iterator[Task]:
        """Groups items for the workers. Runs in their parent."""
        return ([item] for item in items)

    def start(self) -> None:
        """Runs once in each worker."""

    def run(self, task: Task, output: JobWriter) -> None:
        """Writes each item, or notes its failure in the output's report."""
        raise NotImplementedError

    @property
    def postponed(self) -> list[str]:
        """The ids of items that this worker keeps, since their fate depends on what others give.

        If there are any, its last task is an empty one, after all the other workers' tasks.
        """
        return []

    @property
    def gathered(self) -> Sequence[str]:
        """The ids of results that wait to be written with later ones, oldest first."""
        return ()

    def flush(self, output: JobWriter) -> None:
        """Writes all that is gathered."""


class Message(NamedTuple):
    """From a worker to its parent."""

    report: Report | None = None  # of the task that it held
    is_ready: bool = True  # for another
    error: FeatstoreError | None = None  # which ends the job
    postponed: Sequence[str] = ()
    gathered: int = 0  # results that wait in the worker
    latest: Sequence[str] = ()  # the ids of the last of those: at least all from this task


@contextmanager
def costing_only(id: str, output: JobWriter) -> Iterator[None]:
    try:
        yield
    except ITEM_ERRORS as error:
        output.report.failed.append(Failure.of(id, error))


def run_task(work: Work, task: Task, output: JobWriter, flush: bool = False) -> Report:
    """Our own warnings travel in the report, since a worker's would not reach the caller."""
    show = warnings.showwarning

    def note(message: Any, category: type[Warning], *place: Any, **rest: Any) -> None:
        if issubclass(category, FeatstoreWarning):
            output.report.warnings.setdefault(category.__name__, str(message))
        else:
            show(message, category, *place, **rest)

    filters = warnings.filters
    warnings.showwarning = note
    warnings.filters = [("always", None, FeatstoreWarning, None, 0), *filters]
    try:
        work.run(task, output)
        if flush:
            work.flush(output)
    finally:
        warnings.showwarning, warnings.filters = show, filters
    report = output.take_report()
    return GatheringReport(**vars(report)) if work.gathered else report


def serve(
    pipe: Connection,
    work: Work,
    destination: Destination,
    registry: Registry,
    number: int,
    parent: int,
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C means.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    die_with(parent)
    gc.freeze()  # A collection would write to, and so copy, every inherited object's page.
    gc.enable()
    if work.uses_thread_pools:
        _use_one_thread()
    try:
        work.start()
    except Exception as error:
        cause = Failure.of("", error).cause
        pipe.send(Message(error=FeatstoreError(f"a worker's set-up failed: {cause}")))
        return
    output = JobWriter(destination, registry, number)
    pipe.send(Message())
    try:
        while (order := pipe.recv()) is not None:
            task, flush = order
            report = run_task(work, task, output, flush)
            waiting = work.postponed, len(work.gathered), work.gathered[-len(task) :]
            pipe.send(Message(report, not output.finished, None, *waiting))
            if output.finished:  # An upload does not count toward the next item's timeout.
                output.publish()
                pipe.send(Message(postponed=work.postponed))
        if work.postponed or work.gathered:
            pipe.send(Message(run_task(work, [], output, flush=True), is_ready=False))
        output.close()
    except DestinationError as error:
        pipe.send(Message(error=error.args[0]))


def _use_one_thread() -> None:
    """Workers fill the cores already, and an OpenMP pool that the parent has used hangs here."""
    from threadpoolctl import threadpool_limits

    os.environ.update({f"{name}_NUM_THREADS": "1" for name in _THREAD_VARIABLES})
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    threadpool_limits(1)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
