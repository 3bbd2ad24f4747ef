"""`featstore.extract`: runs a function over items and stores what it gives."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from featstore.arguments import as_integer
from featstore.codecs.decoding import Slice
from featstore.codecs.encoding import (
    DEFAULT_TICK_POWER,
    Encoded,
    Encoding,
    as_time_axis,
    check_one_precision,
)
from featstore.codecs.inputs import as_array
from featstore.codecs.rounding import largest_error
from featstore.codecs.spool import spool_pieces
from featstore.errors import FeatstoreWarning, UsageError
from featstore.format.dtypes import is_float
from featstore.format.layout import Array
from featstore.jobs.job import Job
from featstore.jobs.output import DEFAULT_ARCHIVE_BYTES, JobWriter
from featstore.jobs.report import Report
from featstore.jobs.shard import Shard
from featstore.jobs.worker import Item, Task, Work, costing_only, together_or_alone
from featstore.reading.arrays import decode_slice
from featstore.storage.location import Location, Options, PathLike

GIVE_UP_AFTER = 50


@dataclass
class Extraction(Work):
    fn: Callable[..., Any]
    encoding: Encoding
    time_axis: int = 0
    batch_size: int | None = None
    model: Callable[[], Any] | None = None
    setup: Callable[[], Any] | None = None
    # Not for our own audio features: they are logarithms, so a steady tone's bins lose nothing.
    checks_columns: bool = False
    _arguments: list[Any] = field(default_factory=list)
    _largest_error: float = 0.0  # Once it is half a step, no array needs measuring.

    def load(self) -> None:
        if self.model and not self._arguments:
            self._arguments = [self.model()]

    def tasks(self, items: Iterator[Item]) -> Iterator[Task]:
        return iter(lambda: list(islice(items, self.batch_size or 1)), [])

    def start(self) -> None:
        self._largest_error = 0.0
        if self.setup:
            self._arguments = [*self._arguments, self.setup()]

    def run(self, task: Task, output: JobWriter) -> None:
        results = together_or_alone(self._call, task, lambda item: costing_only(item[0], output))
        for id, result in results:
            with costing_only(id, output):
                self.store_result(id, result, output)

    def _call(self, task: Sequence[Item]) -> list[tuple[str, Any]]:
        if self.batch_size is None:
            return [(id, self.fn(source, *self._arguments)) for id, source in task]
        results = list(self.fn([source for _, source in task], *self._arguments))
        if len(results) != len(task):
            raise UsageError(f"fn gave {len(results)} arrays for {len(task)} sources.")
        return [(id, result) for (id, _), result in zip(task, results, strict=True)]

    def store_result(self, id: str, result: Any, output: JobWriter) -> None:
        if isinstance(result, Iterator):
            folder = output.spool_folder
            with spool_pieces(
                result, self.encoding, self.time_axis, folder, _largest_error
            ) as spool:
                output.watch_precision(id, spool.sample, spool, self.checks_columns)
                output.add(id, b"", spool)
            error = spool.largest_error
        else:
            values = as_array(result)
            record = self.encoding.encode(values, as_time_axis(self.time_axis, values))
            output.watch_precision(id, values, record, self.checks_columns)
            output.add(id, b"", record)
            error = _largest_error(values, record, self._largest_error)
        self._largest_error = output.report.largest_error = max(self._largest_error, error)

    def settings(self) -> dict[str, Any]:
        return {**self.encoding.settings(), "time_axis": self.time_axis}


def _largest_error(values: Array, record: Encoded, known: float) -> float:
    """The most that the record changes one of these values by, or `known` if that is more."""
    layout = record.layout
    if layout.codec.has_step:
        return largest_error(values, layout.tick_power, known)
    # The grid codec rounds a 0-d array, and then keeps the result lossless.
    is_scalar = not values.ndim and is_float(values.dtype) and np.isfinite(values)
    if not (layout.is_rounded or is_scalar):
        return known
    got = decode_slice(Slice("", layout, 0, layout.frames, record.chunks))
    return max(known, float(np.abs(got - values).max()))


def extract(
    items: Iterable[tuple[str, Any]],
    fn: Callable[..., Any],
    dest: PathLike,
    jobs: int = 1,
    *,
    attrs: Mapping[str, Any] | None = None,
    codec: str = "auto",
    tick_power: int = DEFAULT_TICK_POWER,
    relative_error: float | None = None,
    chunk_frames: int | None = None,
    time_axis: int = 0,
    batch_size: int | None = None,
    model: Callable[[], Any] | None = None,
    setup: Callable[[], Any] | None = None,
    timeout: float | None = None,
    give_up_after: int | None = GIVE_UP_AFTER,
    shard: tuple[int, int] | str | None = None,
    archive_bytes: int = DEFAULT_ARCHIVE_BYTES,
    ray: str | None = None,
    storage_options: Options = None,
    progress: Callable[[Report], None] | None = None,
) -> Report:
    """Stores `fn(source)` under `id` for each `(id, source)` that `dest` does not hold yet.

    `fn` runs in `jobs` forked workers, or in this process if `jobs` is 0. It gives an array, or
    yields one in pieces. With `batch_size`, it takes a list of sources and gives as many arrays.
    `model()` runs once on each machine and `setup()` once in each worker; their results, where
    given, are `fn`'s further arguments, in that order. `attrs` are settings of your own, which the
    store records and a rerun must repeat. A failed item is logged and listed in the report.
    `codec`, `tick_power`, `relative_error` and `chunk_frames` are those of `Writer`.
    """
    if not callable(fn):
        raise UsageError("fn must be a function from a source to an array.")
    size = None if batch_size is None else as_integer("batch_size", batch_size, 1)
    encoding = Encoding(codec, tick_power, chunk_frames, relative_error)
    check_one_precision(None if tick_power == DEFAULT_TICK_POWER else tick_power, relative_error)
    work = Extraction(fn, encoding, time_axis, size, model, setup, checks_columns=True)
    if clash := set(attrs or ()) & set(work.settings()):
        raise UsageError(f"{clash.pop()!r} is an argument of extract, so it cannot be in attrs.")
    job = Job(
        Location(dest, storage_options),
        {**(attrs or {}), **work.settings()},
        jobs=jobs,
        archive_bytes=archive_bytes,
        timeout=timeout,
        shard=Shard.of(shard),
        give_up_after=give_up_after,
        ray=ray,
        progress=progress,
    )
    report = Report()
    job.run(work, items.items() if isinstance(items, Mapping) else items, report)
    if not (report.written or report.skipped or report.failed or report.other_shards):
        message = f"{job.store}: there were no items to extract. An iterator can be used only once."
        warnings.warn(message, FeatstoreWarning, stacklevel=2)
    return report
