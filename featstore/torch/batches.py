"""A DataLoader of padded batches."""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch.utils import data

from featstore.errors import UsageError
from featstore.loading.epochs import Loaded
from featstore.loading.progress import OpenPass
from featstore.loading.schedule import Sampler
from featstore.reading.casts import DTypeLike
from featstore.store.batches import BatchReader
from featstore.store.options import ReadOptions, Transform
from featstore.store.store import Store, samples_of
from featstore.torch.frameworks import AsBatchSampler, Batches, Requests, torch_schedule
from featstore.torch.tensors import TAKEN_OPTIONS, forget_ended_workers, unchanged


class Loader(data.DataLoader[Any]):
    """Made by `loader`. `skipped` counts the arrays left out so far, with on_error="skip"."""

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
            dataset = dataset.with_requests(requests)  # It may be rebuilt again, for the ranks.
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
        return self.sampler.totals.skipped

    @skipped.setter
    def skipped(self, count: int) -> None:
        self.sampler.totals.skipped = count

    def set_epoch(self, epoch: int, start_batch: int | None = None) -> None:
        """As `BatchSampler.set_epoch`."""
        self.sampler.schedule.set_epoch(epoch, start_batch)
        if self.sampler.progress:
            self.sampler.set_epoch(epoch)  # Hugging Face's Trainer calls this method.

    def state_dict(self) -> dict[str, Any]:
        """Returns the sampler's state, which counts the batches that the loop has received."""
        return self.sampler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass resume from a state, on any number of ranks and workers."""
        self.sampler.load_state_dict(state)

    def __len__(self) -> int:
        return self.sampler.schedule.length(self.sampler.share)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        opened = self.sampler.schedule.begin_pass(self.sampler.share)
        self.sampler.is_waiting = True
        return map(self.sampler.deliver, chain.from_iterable(self._start(opened)))

    def _start(self, opened: OpenPass) -> Iterator[Iterator[Loaded]]:
        """Starts the workers at the first `next`, since Lightning names the epoch after `iter`."""
        # torch draws the workers' seed here. An unbroken run made no such draw in mid-epoch.
        progress = self.sampler.progress
        is_resumed = progress is not None and progress.pass_first > 0
        with self.sampler.for_our_loader(), torch.random.fork_rng([], enabled=is_resumed):
            started = super().__iter__()
        weakref.finalize(started, forget_ended_workers).atexit = False
        yield started


def loader(
    store: Store,
    sampler: Sampler,
    num_workers: int = 0,
    *,
    crop: int | Mapping[str, int] | None = None,
    seed: int | None = None,
    pad_value: Any = 0.0,
    dtype: DTypeLike = None,
    on_error: str = "raise",
    fields: Iterable[str] | None = None,
    ids: bool = True,
    transform: Transform | None = None,
    **options: Any,
) -> Loader:
    """Returns a DataLoader of the batches that `store.batches` yields, as tensors.

    `transform` gets NumPy arrays, as it does there, and those that it returns become tensors.
    `options`, such as `pin_memory` or `persistent_workers`, go to the DataLoader.
    """
    if taken := (TAKEN_OPTIONS | {"sampler"}) & options.keys():
        raise UsageError(
            f"the loader takes no {min(taken)}: its sampler chooses the batches, and it pads them "
            "itself. For a DataLoader of your own, use featstore.torch.Dataset."
        )
    if not options.get("in_order", True):
        raise UsageError(
            "the loader takes no in_order=False: its state is a place in the sampler's order, so a "
            "resumed run would lose some batches and repeat others."
        )
    chosen = ReadOptions(crop, seed, pad_value, on_error, dtype, fields, ids, transform)
    reader = BatchReader(samples_of(store), chosen)
    requests = Requests(reader, torch_schedule(sampler))
    return Loader(
        Batches(reader, requests),
        batch_sampler=AsBatchSampler(requests),
        num_workers=num_workers,
        collate_fn=unchanged,
        **options,
    )
