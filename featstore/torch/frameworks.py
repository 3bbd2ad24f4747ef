"""The sampler and the dataset inside our loader, and how they follow training frameworks.

Accelerate and Lightning take a DataLoader apart, and build their own from its sampler and its
dataset. So our loader keeps all its logic in those two. loading/following.py interprets the epoch
numbers that frameworks give.
"""

import copy
import weakref
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch.utils import data

from featstore.errors import UsageError, warn
from featstore.loading.following import share_under_accelerate
from featstore.loading.prefetch import (
    BatchRequest,
    Loaded,
    Prefetcher,
    batch_requests,
)
from featstore.loading.progress import Share
from featstore.loading.schedule import ForeignSchedule, Schedule
from featstore.store.batches import Batch
from featstore.torch.tensors import as_tensors, prepare_worker

_receivers: "weakref.WeakValueDictionary[int, Requests]" = weakref.WeakValueDictionary()


def is_unshuffled(sampler: object) -> bool:
    """Whether another program's sampler is known to give every item, in a fixed order."""
    if isinstance(sampler, data.BatchSampler) and not sampler.drop_last:
        return isinstance(sampler.sampler, data.SequentialSampler | range)
    return isinstance(sampler, list | tuple)


class _Foreign(NamedTuple):
    """A request from a framework's loader, which passes on whatever the dataset returns."""

    request: BatchRequest
    address: int  # of the sampler, in `_receivers`


class _Positions(list[int]):
    """A request in the form that Lightning records for its prediction writers."""

    def __init__(self, request: BatchRequest) -> None:
        super().__init__(request.positions.tolist())
        self.request = request


class Requests(data.Sampler[Any]):
    """Our loader's sampler. It runs in the training process, so all workers follow `set_epoch`."""

    share: Share | None = None  # if Lightning made this copy
    is_waiting = False  # Our loader has made an iterator, and no batch has been asked for.
    _accelerated: Share | None = None  # if Accelerate has built a loader around this
    _our_workers: int | None = None  # while our own loader makes its iterator
    _is_overfitting = _is_predicting = False
    _awaits_receipt = False  # Accelerate's loader has begun a pass, and delivered nothing yet.
    _has_loaded = False  # A state has been loaded, and no pass has started from it.
    _loaded_ranks: int | None = None  # of that state

    def __init__(self, prefetcher: Prefetcher, schedule: Schedule | ForeignSchedule) -> None:
        self.prefetcher, self.schedule = prefetcher, schedule

    def meet_accelerate(self) -> None:
        if share := share_under_accelerate(self.schedule.world_size):
            if self._accelerated is None and isinstance(self.schedule, Schedule):
                self.schedule.progress.forget_passes()
            self._accelerated = self._with_ranks_noted(share)

    def of_rank(self, rank: int, ranks: int, is_equal: bool) -> "Requests":
        own = copy.copy(self)
        own.share = self._with_ranks_noted(Share(rank, ranks, is_equal))
        return own

    def _with_ranks_noted(self, share: Share) -> Share:
        """Lets a `start_batch` count the batches of one rank, even before the first pass."""
        self.schedule.progress.ranks = max(share.ranks, self.schedule.world_size)
        return share

    def for_overfitting(self) -> "Requests":
        """Returns a copy for Lightning's `overfit_batches`, with fixed batches and crops."""
        if isinstance(self.schedule, Schedule):
            own = Requests(self.prefetcher, self.schedule.variant(shuffle=False, bucketing=False))
        else:
            own = Requests(self.prefetcher, ForeignSchedule(list(self.schedule.sampler), True))
        own._is_overfitting = True
        return own

    def for_prediction(self) -> "Requests":
        """Returns a copy for Lightning's `predict`, which leaves out no item."""
        own = Requests(self.prefetcher, self.schedule)
        if isinstance(self.schedule, Schedule):
            own.schedule = self.schedule.variant(drop_last=False, equal_ranks=False)
        else:
            sampler = self.schedule.sampler
            if getattr(sampler, "drop_last", False):
                sampler = copy.copy(sampler)
                sampler.drop_last = False
            own.schedule = ForeignSchedule(sampler)
        own._is_predicting = True
        return own

    def __len__(self) -> int:
        return self.schedule.length(self._accelerated or self.share)

    def __iter__(self) -> Iterator[Any]:
        source, schedule = self.prefetcher.source, self.schedule
        self._has_loaded, self._awaits_receipt = False, self._our_workers is None
        if self._our_workers is None:  # A framework's own loader is asking.
            _receivers[id(self)], share = self, self._accelerated or self.share
            schedule.begin_pass(share)
            return (_Foreign(one, id(self)) for one in batch_requests(source, schedule, share))
        requests = batch_requests(source, schedule, self.share)
        if self._is_predicting:
            return map(_Positions, requests)
        # Another program's sampler may keep its own position, so it must not run ahead.
        may_run_ahead = isinstance(schedule, Schedule) or isinstance(schedule.sampler, list)
        return self._read_ahead(requests) if may_run_ahead and not self._our_workers else requests

    def _read_ahead(self, requests: Iterator[BatchRequest]) -> Iterator[Any]:
        """Without workers, threads take over the reading as soon as a batch is worth them."""
        for request in requests:
            if self.prefetcher.is_worth_threads(request):
                yield from self.prefetcher.read_ahead(chain([request], requests), transforms=False)
            else:
                yield request

    @contextmanager
    def for_our_loader(self, workers: int) -> Iterator[None]:
        self._our_workers, self.is_waiting = workers, False
        try:
            yield
        finally:
            self._our_workers = None

    def deliver(self, loaded: Loaded) -> Any:
        self._awaits_receipt = False
        return self.prefetcher.deliver(self.schedule, loaded)

    def set_epoch(self, epoch: int, start_batch: int | None = None) -> None:
        """For training frameworks, which call `loader.sampler.set_epoch`."""
        if self._is_overfitting and start_batch is None:
            return
        if start_batch is not None or isinstance(self.schedule, ForeignSchedule):
            return self.schedule.set_epoch(epoch, start_batch)
        if self._accelerated and self._has_loaded:
            self._drop_accelerates_state()
        self.schedule.follow(epoch, self._accelerated or self.share)
        before, self._loaded_ranks = self._loaded_ranks, None
        now = self.share.ranks if self.share else self.schedule.world_size
        # Only Lightning's Trainer makes the iterator first.
        if self.is_waiting and self.schedule.progress.first and before not in (None, now):
            raise UsageError(
                f"the checkpoint is from the middle of an epoch on {before} ranks, and there are "
                f"now {now}. Lightning would end the epoch at the wrong step. In the module's "
                "on_load_checkpoint, call featstore.torch.move_to_ranks(checkpoint, "
                "self.trainer.world_size)."
            )

    def state_dict(self) -> dict[str, Any]:
        if isinstance(self.schedule, ForeignSchedule):
            return {}
        if self._awaits_receipt:
            warn(
                "Accelerate's loader has not reported any batch, so a resume from this state may "
                "repeat batches. Leave device_placement on, and let a transform return a Batch, a "
                "dict or a tuple. Or resume with `skip_first_batches`."
            )
        return {**self.schedule.state_dict(), "ranks": self.schedule.progress.ranks}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if isinstance(self.schedule, ForeignSchedule) or not state:
            warn("only a featstore.BatchSampler keeps its position, so the epoch starts anew.")
            return
        self.schedule.load_state_dict(state)
        self._loaded_ranks, self._has_loaded = state.get("ranks"), True

    def _drop_accelerates_state(self) -> None:
        """Stops `use_stateful_dataloader` from skipping the delivered batches a second time."""
        from accelerate.state import GradientState

        prepared = GradientState().active_dataloader
        is_stateful = getattr(prepared, "use_stateful_dataloader", False)
        if is_stateful and getattr(prepared.dataset, "requests", None) is self:
            prepared.load_state_dict({})  # This drops an iterator that was made in advance.
            prepared.base_dataloader.next_iter_state = None


class AsBatchSampler:
    """The requests in the shape that frameworks can rebuild: a batch sampler around a sampler."""

    def __init__(self, sampler: Any, batch_size: None = None, drop_last: bool = False) -> None:
        """With a `batch_size`, Accelerate would drop short batches."""
        vars(self)["sampler"] = sampler
        self.batch_size, self.drop_last = batch_size, drop_last

    @property
    def sampler(self) -> Any:
        """Accelerate looks at this as it rebuilds the loader, which is our only sign of that."""
        vars(self)["sampler"].meet_accelerate()
        return vars(self)["sampler"]

    def __len__(self) -> int:
        return len(vars(self)["sampler"])

    def __iter__(self) -> Iterator[Any]:
        requests: Iterator[Any] = iter(vars(self)["sampler"])
        return requests

    def set_epoch(self, epoch: int) -> None:
        vars(self)["sampler"].set_epoch(epoch)


class Batches(data.Dataset[Any]):
    """Our loader's dataset, which turns a request into a batch of tensors."""

    requests: Requests  # absent in a worker that was spawned

    def __init__(self, requests: Requests) -> None:
        self._prefetcher, self.requests = requests.prefetcher, requests

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "requests"}

    def __len__(self) -> int:
        return len(self._prefetcher.source)

    def __getitem__(self, request: BatchRequest | _Foreign | _Positions | Future[Loaded]) -> Any:
        if isinstance(request, _Positions):
            return self[request.request]
        if isinstance(request, _Foreign):
            return _with_receipt(self[request.request], request.address)
        if isinstance(request, Future):
            loaded = request.result()
        else:
            loaded = self._prefetcher.read_now(request, prepare_worker())
        loaded = self._prefetcher.source.transformed(loaded)
        return loaded._replace(batch=as_tensors(loaded.batch))

    __getitems__ = __getitem__  # A request is a whole batch.

    def set_epoch(self, epoch: int) -> None:
        """Accelerate calls this if it has wrapped the sampler too deeply to find it."""
        self.requests.set_epoch(epoch)


def _with_receipt(loaded: Loaded, address: int) -> Any:
    """Returns the batch with a receipt, unless a transform has made a type that cannot carry one.

    A loader that Accelerate built reads ahead, and none of our code stands between it and the loop.
    But it calls a batch's `to` just before it yields the batch. So `to` returns the receipt, which
    tells the sampler that the batch has reached the loop.
    """
    batch = loaded.batch
    if type(batch) not in _CARRIERS:
        return batch
    if type(batch) is Batch:
        carrier = object.__new__(_Batch)
        vars(carrier).update(vars(batch))
    else:
        carrier = _CARRIERS[type(batch)](batch)
    vars(carrier)["_receipt"] = address, loaded._replace(batch=None)
    return carrier


def _return_receipt(carrier: Any) -> None:
    address, loaded = vars(carrier).pop("_receipt", (0, None))
    if (receiver := _receivers.get(address)) is not None:
        receiver.deliver(loaded)


def _moved(value: Any, device: Any, non_blocking: bool) -> Any:
    from accelerate.utils import send_to_device

    return send_to_device(value, device, non_blocking)


class _Batch(Batch[torch.Tensor]):
    def to(self, *args: Any, **options: Any) -> Batch[torch.Tensor]:
        _return_receipt(self)
        return super().to(*args, **options)


class _Dict(dict[str, Any]):
    def to(self, device: Any, non_blocking: bool = False) -> Any:
        _return_receipt(self)
        return _moved(dict(self), device, non_blocking)


class _Tuple(tuple[Any, ...]):
    def pin_memory(self) -> "_Tuple":
        """Pins the tensors and keeps the receipt, which torch's own pinning would lose."""
        pinned = _Tuple(one.pin_memory() if hasattr(one, "pin_memory") else one for one in self)
        vars(pinned).update(vars(self))
        return pinned

    def to(self, device: Any, non_blocking: bool = False) -> Any:
        _return_receipt(self)
        return _moved(tuple(self), device, non_blocking)


_CARRIERS: dict[type, Any] = {Batch: _Batch, dict: _Dict, tuple: _Tuple}


def move_to_ranks(checkpoint: dict[str, Any], world_size: int) -> None:
    """Lets Lightning's Trainer resume in mid-epoch on another number of ranks.

    Call it in a LightningModule's `on_load_checkpoint`, with `self.trainer.world_size`. The Trainer
    ends an epoch by its own count of steps. This sets that count to what it would be had the epoch
    run on `world_size` ranks from the start.
    """
    loop = checkpoint.get("loops", {}).get("fit_loop", {})
    for state in loop.get("state_dict", {}).get("combined_loader", ()):
        if "epoch_batches" in state and state.get("ranks", world_size) != world_size:
            count = state["epoch_batches"] + len(state.get("tail_cuts", ()))
            cuts_tail = not (state["shuffle"] or state.get("drop_last"))
            share = Share(0, world_size, cuts_tail=cuts_tail)
            first = state["batch"] * state["world_size"] + state.get("extra_batches", 0)
            has_ended = count - first < (1 if cuts_tail else state["ranks"])
            left = 0 if has_ended else len(share.numbers(first, count))
            steps = loop["epoch_loop.batch_progress"]["current"]
            change = len(share.numbers(0, count)) - left - steps["ready"]
            steps.update({name: max(value + change, 0) for name, value in steps.items()})
            loop["epoch_loop.batch_progress"]["is_last_batch"] |= not left
            state["ranks"] = world_size
