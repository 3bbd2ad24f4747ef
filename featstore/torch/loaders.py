"""The ready DataLoaders: `loader` for padded batches, and `frame_loader` for shuffled frames."""

import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.utils import data

from featstore.errors import UsageError
from featstore.format.dtypes import to_array, to_tensor
from featstore.loading.following import is_counting_passes
from featstore.loading.frame_batches import FrameEpochs, read_all, reads_of
from featstore.loading.frame_order import (
    DEFAULT_BUFFER_BYTES,
    Columns,
    FramePlan,
    Frames,
    Runs,
)
from featstore.loading.prefetch import Loaded, Prefetcher, T_co
from featstore.loading.progress import OMITTED_0, OMITTED_1, OpenPass
from featstore.loading.schedule import Sampler, Schedule
from featstore.reading.requests import DTypeLike
from featstore.store.batches import BatchReader, StoreBatch
from featstore.store.options import ReadOptions
from featstore.store.samplers import frames_among, schedule_among
from featstore.store.store import Store, samples_of
from featstore.torch.frameworks import AsBatchSampler, Batches, Requests, is_unshuffled
from featstore.torch.tensors import as_tensors, forget_ended_workers, prepare_worker
from featstore.types import ByField, OnError, Padding

if TYPE_CHECKING:
    from multiprocessing.context import BaseContext

    import typing_extensions
    from typing_extensions import Unpack

    class FrameTensors(torch.Tensor, dict[str, Any]):  # type: ignore[misc]
        """The type of a batch of frames: a tensor, or for samples a dict. See `Value`."""

        def __getitem__(self, key: Any) -> Any: ...

    class WorkerOptions(typing_extensions.TypedDict, total=False):
        """The options that go to torch's DataLoader."""

        timeout: float
        worker_init_fn: Callable[[int], None] | None
        multiprocessing_context: str | BaseContext | None
        generator: torch.Generator | None
        prefetch_factor: int | None
        persistent_workers: bool
        pin_memory_device: str

    # What a loop gets: the result of its transform, or by default the batch as it was read.
    B = typing_extensions.TypeVar("B", default=StoreBatch[torch.Tensor])
    F = typing_extensions.TypeVar("F", default=FrameTensors)
else:
    B = F = TypeVar("B")

_TAKEN_OPTIONS = {"batch_sampler", "collate_fn", "sampler", "shuffle"}


class Loader(data.DataLoader[T_co]):
    """The DataLoader that `loader` returns. `skipped` counts the items that it has left out."""

    sampler: Requests

    def __init__(self, dataset: Any, *args: Any, **options: Any) -> None:
        """Lightning also calls this, to rebuild a loader. Its sampler then shows what it wants."""
        requests, batch_sampler = dataset.requests, options["batch_sampler"]
        given = vars(batch_sampler)["sampler"]
        # To predict, it also wraps the batch sampler in one that records the positions.
        is_predicting = not isinstance(batch_sampler, AsBatchSampler)
        if is_predicting:
            requests = requests.for_prediction()
        elif isinstance(given, data.SequentialSampler):
            requests = requests.for_overfitting()
            dataset = Batches(requests)  # It may be rebuilt again, for the ranks.
        if isinstance(given, data.DistributedSampler):
            requests = requests.of_rank(given.rank, given.num_replicas, not is_predicting)
        ours = AsBatchSampler(requests)
        options["batch_sampler"] = type(batch_sampler)(ours) if is_predicting else ours
        super().__init__(dataset, *args, **options)
        # Fabric's wrapper has a loader's attributes, but not its methods.
        methods = {name: getattr(requests, name) for name in ("state_dict", "load_state_dict")}
        vars(self).update(methods, sampler=requests)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        state["dataset"].requests = self.sampler

    @property
    def skipped(self) -> int:
        return self.sampler.prefetcher.skipped

    @skipped.setter
    def skipped(self, count: int) -> None:
        self.sampler.prefetcher.skipped = count

    def set_epoch(self, epoch: int, start_batch: int | None = None) -> None:
        """As `BatchSampler.set_epoch`."""
        self.sampler.schedule.set_epoch(epoch, start_batch)
        if isinstance(self.sampler.schedule, Schedule):
            self.sampler.set_epoch(epoch)  # Hugging Face's Trainer calls this method.

    def state_dict(self) -> dict[str, Any]:
        """Returns the sampler's state, which counts the batches that the loop has received."""
        return self.sampler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass resume from a state, on any number of ranks and workers."""
        self.sampler.load_state_dict(state)

    def __len__(self) -> int:
        return self.sampler.schedule.length(self.sampler.share)

    def __iter__(self) -> Iterator[T_co]:  # type: ignore[override]
        opened = self.sampler.schedule.begin_pass(self.sampler.share)
        self.sampler.is_waiting = True
        return map(self.sampler.deliver, chain.from_iterable(self._start(opened)))

    def _start(self, opened: OpenPass) -> Iterator[Iterator[Loaded]]:
        """Starts the workers at the first `next`, since Lightning names the epoch after `iter`."""
        # torch draws the workers' seed here. An unbroken run made no such draw in mid-epoch.
        is_resumed = self.sampler.schedule.progress.pass_first > 0
        with (
            self.sampler.for_our_loader(self.num_workers),
            torch.random.fork_rng([], enabled=is_resumed),
        ):
            started = super().__iter__()
        weakref.finalize(started, forget_ended_workers).atexit = False
        yield started


def loader(
    store: Store,
    sampler: Sampler | None = None,
    num_workers: int = 0,
    *,
    crop: ByField[int] | None = None,
    seed: int | None = None,
    pad_value: Any = 0.0,
    dtype: DTypeLike = None,
    on_error: OnError = "raise",
    fields: Iterable[str] | None = None,
    ids: bool = True,
    transform: "Callable[[Any, np.random.Generator], B] | None" = None,
    padding: ByField[Padding] = "right",
    pad_to_multiple: ByField[int] | None = None,
    masks: ByField[bool] = False,
    rates: Mapping[str, float] | None = None,
    batch_size: int | None = None,
    max_frames: int | None = None,
    shuffle: bool | None = None,
    bucketing: bool | None = None,
    groups: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    drop_last: bool | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    equal_ranks: bool | None = None,
    pin_memory: bool = False,
    **options: "Unpack[WorkerOptions]",
) -> Loader[B]:
    """Returns a DataLoader of the batches that `store.batches` yields, as tensors.

    `transform` gets NumPy arrays, as it does there, and those that it returns become tensors.
    `pin_memory` and `options`, such as `persistent_workers`, go to the DataLoader.
    """
    if taken := _TAKEN_OPTIONS & options.keys():
        raise UsageError(
            f"the loader takes no {min(taken)}: its sampler chooses the batches, and it pads them "
            "itself. For a DataLoader of your own, use featstore.torch.Dataset."
        )
    if not options.get("in_order", True):
        raise UsageError(
            "the loader takes no in_order=False: its state is a position in the sampler's order, "
            "so a resumed run would lose some batches and repeat others."
        )
    reader = BatchReader(samples_of(store), ReadOptions.among(locals()))
    schedule = schedule_among(locals(), samples_of(store), reader, is_unshuffled(sampler))
    requests = Requests(Prefetcher(reader), schedule)
    return Loader(
        Batches(requests),
        batch_sampler=AsBatchSampler(requests),
        num_workers=num_workers,
        pin_memory=pin_memory,
        collate_fn=_unchanged,
        **options,
    )


class _FrameReads(data.Sampler[Runs]):
    """The loader's sampler. It runs in the training process, so all workers follow `set_epoch`."""

    plan: FramePlan  # of the pass that starts

    def __init__(self, epochs: FrameEpochs) -> None:
        self.epochs = epochs

    def __len__(self) -> int:
        """Lightning asks for it before it rebuilds the loader, which is then refused."""
        return len(self.epochs)

    def __iter__(self) -> Iterator[Runs]:
        return reads_of(self.plan)

    def set_epoch(self, epoch: int, start_batch: int | None = None) -> None:
        """For training frameworks, which call `loader.sampler.set_epoch`."""
        progress = self.epochs.progress
        if is_counting_passes():
            return progress.follow(epoch, self.epochs.is_at_end)
        is_waiting = progress.is_open and not progress.has_delivered
        if is_waiting and progress.first and not (progress.is_from_state or start_batch):
            raise UsageError(
                "Lightning's Trainer cannot resume a frame loader from a start_batch: it would "
                "start the epoch anew, and cut every epoch short. Resume from its checkpoint."
            )
        self.epochs.set_epoch(epoch, start_batch)


class _FrameRuns(data.Dataset[dict[str, Any]]):
    def __init__(self, frames: Frames) -> None:
        self._frames = frames

    def __getitem__(self, runs: Runs) -> dict[str, Any]:
        prepare_worker()
        return {name: to_tensor(values) for name, values in self._frames.read(runs).items()}

    def set_epoch(self, epoch: int) -> None:
        """Only a loader that Accelerate has rebuilt calls this."""
        raise UsageError(
            "the frame loader cannot go through `accelerator.prepare`. Give it rank= and "
            "world_size=, and move its batches to the device yourself."
        )


class FrameLoader(data.DataLoader[T_co]):
    """The DataLoader that `frame_loader` returns. Workers read, and this process shuffles."""

    sampler: _FrameReads
    pins = False

    def __init__(self, dataset: Any, *args: Any, **options: Any) -> None:
        if not isinstance(options["sampler"], _FrameReads):
            raise UsageError(
                "Lightning tried to rebuild the frame loader around a sampler of its own. Give "
                "the loader rank= and world_size=, and pass use_distributed_sampler=False to "
                "Lightning. It cannot be used with overfit_batches."
            )
        super().__init__(dataset, *args, **options)

    def set_epoch(self, epoch: int, start_batch: int | None = None) -> None:
        """As `FrameBatches.set_epoch`."""
        self.sampler.epochs.set_epoch(epoch, start_batch)

    def state_dict(self) -> dict[str, Any]:
        """As `FrameBatches.state_dict`. Either can load the other's state."""
        return self.sampler.epochs.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass resume from a state, with any number of workers."""
        self.sampler.epochs.load_state_dict(state)

    def __len__(self) -> int:
        """After a state is loaded this is still the whole epoch, since Lightning asks only once."""
        epochs = self.sampler.epochs
        return epochs.count if epochs.progress.is_from_state else len(epochs)

    def __iter__(self) -> Iterator[T_co]:  # type: ignore[override]
        return self._run(self.sampler.epochs.begin_pass("frame_loader"))

    def _run(self, opened: OpenPass) -> Iterator[Any]:
        """Starts the workers at the first `next`, since Lightning names the epoch after `iter`."""
        epochs = self.sampler.epochs
        plan = self.sampler.plan = epochs.plan()
        # Workers start here, before there is a thread of ours for a fork to copy.
        # torch draws their seed, but an unbroken run made no such draw in mid-epoch.
        with torch.random.fork_rng([], enabled=plan.options.start_batch > 0):
            from_workers = super().__iter__()
        reads = _as_columns(from_workers) if self.num_workers else read_all(plan)
        with closing(epochs.run(plan, reads, opened)) as batches:
            tensors = map(as_tensors, batches)
            yield from map(_pinned, tensors) if self.pins else tensors


def frame_loader(
    store: Store,
    batch_size: int,
    num_workers: int = 0,
    *,
    seed: int = OMITTED_0,
    epoch: int = OMITTED_0,
    rank: int = 0,
    world_size: int = OMITTED_1,
    start_batch: int = OMITTED_0,
    buffer_bytes: int = DEFAULT_BUFFER_BYTES,
    fields: Iterable[str] | None = None,
    dtype: DTypeLike = None,
    skip: int = 0,
    drop_last: bool = False,
    transform: "Callable[[Any, np.random.Generator], F] | None" = None,
    pin_memory: bool = False,
    **options: "Unpack[WorkerOptions]",
) -> FrameLoader[F]:
    """Returns a DataLoader of the batches that `store.frame_batches` yields, as tensors.

    They are the same with any number of workers. `transform` gets NumPy arrays, on a thread of this
    process, and those that it returns become tensors. `options`, such as `persistent_workers`, go
    to the DataLoader.
    """
    if taken := (_TAKEN_OPTIONS | {"in_order"}) & options.keys():
        raise UsageError(f"the frame loader takes no {min(taken)}: it makes the batches itself.")
    epochs = FrameEpochs(*frames_among(locals(), samples_of(store)))
    made: FrameLoader[F] = FrameLoader(
        _FrameRuns(epochs.frames),
        batch_size=None,
        sampler=_FrameReads(epochs),
        num_workers=num_workers,
        collate_fn=_unchanged,
        **options,
    )
    made.pins = pin_memory and torch.cuda.is_available()
    return made


def _pinned(batch: Any) -> Any:
    if type(batch) is dict:
        return {name: _pinned(value) for name, value in batch.items()}
    if isinstance(batch, tuple) or type(batch) is list:
        return getattr(batch, "_make", type(batch))(map(_pinned, batch))
    return batch.pin_memory() if hasattr(batch, "pin_memory") else batch


def _as_columns(reads: Iterator[dict[str, Any]]) -> Generator[Columns, None, None]:
    for read in reads:
        yield {name: to_array(values) for name, values in read.items()}


def _unchanged(batch: Any) -> Any:
    return batch
