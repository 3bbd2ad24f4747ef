"""Runs tasks in worker processes, and replaces those that die or take too long.

The standard library's pools cannot tell which task a dead worker held: one hangs, and the other
fails every task.
"""

import gc
import math
import multiprocessing
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Container, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import count
from multiprocessing.connection import wait
from multiprocessing.reduction import ForkingPickler
from types import ModuleType
from typing import Any

from featstore import system
from featstore.errors import FeatstoreError
from featstore.format.row_ids import texts_of
from featstore.groups import Group
from featstore.jobs.output import Destination, DestinationError, JobWriter
from featstore.jobs.registry import Registry
from featstore.jobs.report import Failure, Report
from featstore.jobs.worker import Task, Work, ids_of_items, run_task, serve, size_of, unpicklable
from featstore.lazy import cached_property, load

_POLL_SECONDS = 0.5
_spawning = threading.Lock()


def run_locally(
    work: Work,
    tasks: Iterator[Task],
    destination: Destination,
    registry: Registry,
    jobs: int,
    timeout: float | None,
) -> Generator[Report, None, None]:
    """Yields each task's report as it ends. If `jobs` is 0, the work runs in this process."""
    if jobs:
        jobs = min(jobs, system.MAX_WAITS)
        with closing(_Pool(work, destination, registry, jobs, timeout or math.inf)) as pool:
            yield from pool.run(tasks)
        return
    output = JobWriter(destination, registry, 0)
    try:
        for number, task in enumerate(tasks):
            if number == 0:
                work.load()
                work.start()
            yield run_task(work, task, output)
            output.publish()
        if work.held():
            yield run_task(work, [], output)
        output.close()
    except DestinationError as error:
        raise error.args[0] from None
    finally:
        output.abandon()


class _Worker:
    """A worker process. Having one task at a time bounds memory, and shows which crashed it."""

    def __init__(
        self, inherited: Work | None, output: Callable[[], JobWriter], number: int
    ) -> None:
        """Forks a worker, or spawns one if it is to inherit no work."""
        context: Any = multiprocessing.get_context("fork" if inherited else "spawn")
        self.number = number
        self.pipe, theirs = context.Pipe()
        arguments = theirs, inherited, output, multiprocessing.current_process().pid
        self.process = context.Process(target=serve, args=arguments, name="featstore-worker")
        with _no_collection() if inherited else _no_main_module():
            self.process.start()
        theirs.close()
        self.task: Task = []
        self.held: Task = []  # the items of earlier tasks whose results wait in the worker
        self.deadline = math.inf
        self.has_started = self.is_ready = self.is_stopping = False

    def send(self, message: bytes) -> None:
        self.is_ready = False
        with suppress(OSError):  # The worker has died, which the pool will notice.
            self.pipe.send_bytes(message)

    def receive(self, is_dead: bool) -> list[Any]:
        """Returns the message that is known to wait, or all the last ones of a dead worker."""
        messages: list[Any] = []
        with suppress(EOFError, OSError):
            while self.pipe.poll() if is_dead else not messages:
                messages.append(self.pipe.recv())
        return messages

    def end(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()

    def cause_of_death(self) -> str:
        how = f"exited with status {self.process.exitcode}"
        with suppress(ValueError):
            how = f"was killed by {signal.Signals(-self.process.exitcode).name}"
        return f"its worker {how}. Running out of memory is a likely cause: try fewer jobs."


class _Pool:
    """The workers of one run, and the tasks that wait for them."""

    def __init__(
        self, work: Work, destination: Destination, registry: Registry, jobs: int, timeout: float
    ) -> None:
        self._work, self._destination, self._registry = work, destination, registry
        self._jobs, self._timeout = jobs, timeout
        self._workers: list[_Worker] = []
        self._numbers = count()
        self._waiting: deque[tuple[Task, bytes]] = deque()  # each with its pickle, or b""

    def run(self, tasks: Iterator[Task]) -> Iterator[Report]:
        is_exhausted = False
        while not is_exhausted or self._workers or self._waiting:
            for worker in self._workers:
                while worker.is_ready and self._waiting and not self._waiting[0][1]:
                    yield from self._queue(self._waiting.popleft()[0], is_retry=True)
                if worker.is_ready:
                    self._assign(worker, may_stop=is_exhausted)
            # Tasks are fetched ahead, while the workers are busy.
            seconds = _POLL_SECONDS
            if len(self._waiting) < self._jobs and not is_exhausted:
                if task := next(tasks, None):
                    yield from self._queue(task, is_retry=False)
                else:
                    is_exhausted = True
                if len(self._waiting) < self._jobs or any(one.is_ready for one in self._workers):
                    seconds = 0
            self._start_workers()
            yield from self._listen(seconds)

    def close(self) -> None:
        while self._workers:
            self._workers.pop().end()

    def _assign(self, worker: _Worker, may_stop: bool) -> None:
        if self._waiting:
            worker.task, order = self._waiting.popleft()
            worker.send(order)
            worker.deadline = time.monotonic() + self._timeout * len(worker.task)
        # Held results may depend on those of other workers, so they are written last.
        elif may_stop and not (worker.held and any(other.task for other in self._workers)):
            worker.is_stopping = True
            worker.send(_pickled(None))

    def _queue(self, task: Task, is_retry: bool) -> Iterator[Report]:
        """Pickles a task at once, since the caller may reuse a source's memory for the next.

        A retry's results are not held, so that another crash cannot lose them.
        """
        add = self._waiting.appendleft if is_retry else self._waiting.append
        try:
            add((task, _pickled((task, is_retry))))
        except Exception as error:
            cause = f"it cannot be sent to a worker: {Failure.of('', error).cause}"
            yield self._fail_or_split(task, cause, is_certain=_is_single(task))

    def _start_workers(self) -> None:
        free = sum(not (worker.task or worker.is_stopping) for worker in self._workers)
        for _ in range(min(self._jobs - len(self._workers), len(self._waiting) - free)):
            number, inherited = next(self._numbers), None if self._pickled_work else self._work
            output = partial(JobWriter, self._destination, self._registry, number)
            self._workers.append(_Worker(inherited, output, number))

    @cached_property
    def _pickled_work(self) -> bytes:
        """Returns the work for spawned workers, or else loads it for forked ones to inherit."""
        if system.START_METHOD == "fork":
            self._work.load()
            return b""
        try:
            return bytes(_pickled(self._work))
        except Exception as error:
            raise unpicklable(error) from None

    def _listen(self, seconds: float) -> Iterator[Report]:
        soonest = min((worker.deadline for worker in self._workers), default=0.0)
        pipes = [worker.pipe for worker in self._workers]
        sentinels = [worker.process.sentinel for worker in self._workers]
        watched = [*pipes, *sentinels][: system.MAX_WAITS]
        ready = wait(watched, max(min(seconds, soonest - time.monotonic()), 0))
        now = time.monotonic()
        for worker in list(self._workers):
            # Test this first, so that its last messages are still read.
            is_dead = not worker.process.is_alive()
            for message in worker.receive(is_dead) if is_dead or worker.pipe in ready else ():
                if isinstance(message, FeatstoreError):
                    raise message
                if message is None:  # Sent unasked, it could block us on a worker that hangs.
                    worker.send(self._pickled_work)
                    continue
                worker.has_started, worker.is_ready = True, message.is_ready
                if message.report:
                    latest = set(message.latest)
                    worker.held += [item for item in worker.task if item[0] in latest]
                    del worker.held[: len(worker.held) - message.held]
                    worker.task, worker.deadline = [], math.inf
                    yield message.report
            if is_dead:
                yield from self._recover(worker, worker.cause_of_death())
            elif now > worker.deadline:
                yield from self._recover(worker, f"it ran past the timeout of {self._timeout:g} s.")

    def _recover(self, worker: _Worker, cause: str) -> Iterator[Report]:
        """Saves what a dead or killed worker wrote, and queues its unfinished items again."""
        self._workers.remove(worker)
        worker.end()
        if worker.is_stopping and worker.process.exitcode == 0:
            return
        if not worker.has_started:
            raise FeatstoreError(f"the job cannot start: during the set-up, {cause}")
        ids = set(ids_of_items(worker.held + worker.task))
        finished, report = self._destination.salvage(worker.number, ids, self._registry)
        yield report
        rest = _unfinished(worker.task, finished)
        yield self._fail_or_split(rest, cause, is_certain=_is_single(worker.task))
        lost = self._work.tasks(iter(_unfinished(worker.held, finished)))
        self._waiting.extendleft((task, b"") for task in reversed(list(lost)))

    def _fail_or_split(self, task: Task, cause: str, is_certain: bool) -> Report:
        """Fails the task's item if it must be the cause, or else retries the task in parts."""
        if task and is_certain:
            return Report(failed=[Failure(task[0][0], cause)])
        if len(task) == 1 and not _is_single(task):
            task = [(half.id(0), half) for half in task[0][1].halves()]
        self._waiting.extendleft(([item], b"") for item in reversed(task))
        return Report()


def _is_single(task: Task) -> bool:
    return sum(map(size_of, task)) == 1


def _unfinished(task: Task, finished: Container[str]) -> Task:
    rest: Task = []
    for id, source in task:
        if isinstance(source, Group):
            if group := source.select([own not in finished for own in texts_of(source.ids)]):
                rest.append((group.id(0), group))
        elif id not in finished:
            rest.append((id, source))
    return rest


def _pickled(value: object) -> Any:
    """A spawned worker cannot import a lambda, or what a script or a notebook defines."""
    pickler = ForkingPickler if system.START_METHOD == "fork" else load("cloudpickle")
    return pickler.dumps(value)


@contextmanager
def _no_collection() -> Iterator[None]:
    """Pauses the garbage collector during a fork.

    A child that freed its parent's garbage, such as a decoder, could wait for threads it lacks.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _no_main_module() -> Iterator[None]:
    """Keeps a spawned worker from running the user's script again, which may have no guard.

    The worker does not need it, since `_pickled` sends the script's functions by value.
    """
    with _spawning:
        main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        method = multiprocessing.get_start_method(allow_none=True)
        try:
            yield
        finally:
            sys.modules["__main__"] = main
            multiprocessing.set_start_method(method, force=True)  # Spawning has fixed the default.
