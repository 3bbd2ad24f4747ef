"""A DataLoader of shuffled frames."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import Any

import torch
from torch.utils import data

from featstore.errors import UsageError
from featstore.format.dtypes import to_array, to_tensor
from featstore.loading.frame_order import (
    DEFAULT_BUFFER_BYTES,
    Columns,
    FrameOptions,
    FramePlan,
    Frames,
    Runs,
)
from featstore.loading.frames import FrameEpochs, reads_of
from featstore.loading.progress import DEFAULT_WORLD_SIZE, OpenPass
from featstore.reading.casts import DTypeLike
from featstore.store.frames import StoreFrames
from featstore.store.store import Store, samples_of
from featstore.torch.tensors import TAKEN_OPTIONS, prepare_worker, tensor_over, unchanged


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

    def set_epoch(self, epoch: int, start_batch: int = 0) -> None:
        """For training frameworks, which call `loader.sampler.set_epoch`."""
        counter = self.epochs.counter
        if counter.is_open and not counter.has_delivered and counter.first and not start_batch:
            raise UsageError(
                "Lightning's Trainer cannot resume a frame loader from a start_batch: it would "
                "start the epoch anew, and cut every epoch short. Resume at the start of an epoch."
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


class FrameLoader(data.DataLoader[Any]):
    """Made by `frame_loader`. Workers read and decode, and this process shuffles in one buffer."""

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

    def set_epoch(self, epoch: int, start_batch: int = 0) -> None:
        """Chooses the epoch of the next pass, and how many of its batches to skip."""
        self.sampler.epochs.set_epoch(epoch, start_batch)

    def __len__(self) -> int:
        return len(self.sampler.epochs)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self._run(self.sampler.epochs.begin_pass("frame_loader"))

    def _run(self, opened: OpenPass) -> Iterator[Any]:
        """Starts the workers at the first `next`, since Lightning names the epoch after `iter`."""
        epochs = self.sampler.epochs
        plan = self.sampler.plan = epochs.plan()
        # Workers start here, before there is a thread of ours for a fork to copy.
        with closing(epochs.run(plan, _as_columns(super().__iter__()), opened)) as batches:
            yield from map(self._deliver, batches)

    def _deliver(self, batch: Any) -> Any:
        if isinstance(batch, dict):
            return {name: self._deliver(values) for name, values in batch.items()}
        return to_tensor(batch).pin_memory() if self.pins else tensor_over(batch)


def frame_loader(
    store: Store,
    batch_size: int,
    num_workers: int = 0,
    *,
    seed: int = 0,
    epoch: int = 0,
    rank: int = 0,
    world_size: int = DEFAULT_WORLD_SIZE,
    start_batch: int = 0,
    buffer_bytes: int = DEFAULT_BUFFER_BYTES,
    fields: Iterable[str] | None = None,
    dtype: DTypeLike = None,
    pin_memory: bool = False,
    **options: Any,
) -> FrameLoader:
    """Returns a DataLoader of the batches that `store.frame_batches` yields, as tensors.

    They are the same with any number of workers. `options`, such as `persistent_workers`, go to
    the DataLoader.
    """
    if taken := (TAKEN_OPTIONS | {"sampler", "in_order"}) & options.keys():
        raise UsageError(f"the frame loader takes no {min(taken)}: it makes the batches itself.")
    chosen = FrameOptions(batch_size, seed, epoch, rank, world_size, start_batch, buffer_bytes)
    frames = StoreFrames(samples_of(store), fields, dtype)
    made = FrameLoader(
        _FrameRuns(frames),
        batch_size=None,
        sampler=_FrameReads(FrameEpochs(frames, chosen)),
        num_workers=num_workers,
        collate_fn=unchanged,
        **options,
    )
    made.pins = pin_memory and torch.cuda.is_available()
    return made


def _as_columns(reads: Iterator[dict[str, Any]]) -> Generator[Columns, None, None]:
    for read in reads:
        yield {name: to_array(values) for name, values in read.items()}
