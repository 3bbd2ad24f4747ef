"""The sampler and the dataset inside our loader, from which frameworks build other loaders."""

import copy
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils import data

from featstore.errors import FeatstoreWarning
from featstore.loading.epochs import BatchRequest, BatchSource, EpochPlan, Loaded, Sampler
from featstore.loading.shares import Share, accelerates_share
from featstore.once import cached_property
from featstore.torch.lightning import other_ranks_error
from featstore.torch.receipts import Receipt, expect_receipts, with_receipt
from featstore.torch.shared_memory import prepare_worker
from featstore.torch.tensors import as_tensors


class _Foreign(NamedTuple):
    """A request from a loader that a framework built, which hands on whatever the dataset gives."""

    request: BatchRequest
    address: int  # for the receipt


class _Positions(list[int]):
    """A request in the form that Lightning records for its prediction writers."""

    def __init__(self, request: BatchRequest) -> None:
        super().__init__(request.positions.tolist())
        self.request = request


@dataclass
class _Totals:
    """Shared with the copies that frameworks make."""

    skipped: int = 0
    loaded_ranks: int | None = None  # of a state that stood in mid-epoch
    awaits_receipt: bool = False  # A framework's loader has begun a pass, and none has come.
    has_loaded: bool = False  # A state has been loaded, and no pass has started from it.


class Requests(data.Sampler[Any]):
    """Runs in the training process, so workers that persist still follow `set_epoch`."""

    share: Share | None = None  # if Lightning made this copy
    is_waiting = False  # Our loader has made an iterator, and no batch has been asked for.
    _accelerated: Share | None = None
    _is_ours = False
    _is_overfitting = _is_predicting = False

    def __init__(self, source: BatchSource, sampler: Sampler) -> None:
        self._source, self._sampler = source, sampler

    @cached_property
    def plan(self) -> EpochPlan:
        sampler = self._sampler
        if isinstance(sampler, data.BatchSampler) and not sampler.drop_last:
            is_unshuffled = isinstance(sampler.sampler, data.SequentialSampler | range)
        else:
            is_unshuffled = isinstance(sampler, list | tuple)
        return EpochPlan(self._source, sampler, is_unshuffled)

    @cached_property
    def totals(self) -> _Totals:
        return _Totals()

    def meet_accelerate(self) -> None:
        if share := accelerates_share(self.plan.world_size()):
            if self._accelerated is None:
                self.plan.forget_passes()
            self._accelerated = share
            self._note_ranks(share)

    def of_rank(self, rank: int, ranks: int, is_equal: bool) -> "Requests":
        own = copy.copy(self)
        own.plan, own.totals, own.share = self.plan, self.totals, Share(rank, ranks, is_equal)
        self._note_ranks(own.share)
        return own

    def for_overfitting(self) -> "Requests":
        """For Lightning's `overfit_batches`: the same batches and crops in every epoch."""
        own = self._with_sampler(self.plan.fixed_sampler())
        own._is_overfitting = True
        return own

    def for_prediction(self) -> "Requests":
        """For Lightning's `predict`, which must give every item."""
        own = self._with_sampler(self.plan.complete_sampler())
        own._is_predicting = True
        return own

    def _with_sampler(self, sampler: Sampler) -> "Requests":
        own = Requests(self._source, sampler)
        own.totals = self.totals
        return own

    def __len__(self) -> int:
        return self.plan.length(self._accelerated or self.share)

    def __iter__(self) -> Iterator[Any]:
        self.totals.has_loaded = False
        if self._is_ours:
            self.totals.awaits_receipt = False
            requests = self.plan.requests(self.share)
            return map(_Positions, requests) if self._is_predicting else requests
        address, self.totals.awaits_receipt = expect_receipts(self), True
        self.plan.begin_pass(self._accelerated or self.share)
        requests = self.plan.requests(self._accelerated or self.share)
        return (_Foreign(request, address) for request in requests)

    @contextmanager
    def for_our_loader(self) -> Iterator[None]:
        self._is_ours, self.is_waiting = True, False
        try:
            yield
        finally:
            self._is_ours = False

    def deliver(self, loaded: Loaded) -> Any:
        self.totals.skipped += self.plan.note_delivery(loaded.skipped, loaded.epoch, loaded.number)
        return loaded.batch

    def receive(self, receipt: Receipt) -> None:
        self.totals.awaits_receipt = False
        self.totals.skipped += self.plan.note_delivery(
            receipt.skipped, receipt.epoch, receipt.number
        )

    def set_epoch(self, epoch: int, start_batch: int | None = None) -> None:
        """For training frameworks, which call `loader.sampler.set_epoch`."""
        if start_batch is not None:
            return self.plan.set_epoch(epoch, start_batch)
        if self._is_overfitting:
            return
        if self._accelerated and self.totals.has_loaded:
            self._drop_accelerates_place()
        self.plan.follow(epoch, self._accelerated or self.share)
        before, self.totals.loaded_ranks = self.totals.loaded_ranks, None
        now = self.share.ranks if self.share else self.plan.world_size()
        # Only Lightning's Trainer makes the iterator first.
        progress = self.plan.progress()
        if self.is_waiting and progress and progress.first and before not in (None, now):
            raise other_ranks_error(before or 0, now)

    def state_dict(self) -> dict[str, Any]:
        if (progress := self.plan.progress()) is None:
            return {}
        if self.totals.awaits_receipt:
            warnings.warn(
                "Accelerate's loader has not told of any batch, so this state may stand before "
                "batches that were delivered. Leave device_placement on, and let a transform "
                "return a Batch, a dict or a tuple. Or resume with `skip_first_batches`.",
                FeatstoreWarning,
                stacklevel=2,
            )
        return {**self.plan.sampler.state_dict(), "ranks": progress.ranks}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if (progress := self.plan.progress()) is None or not state:
            warnings.warn(
                "only a featstore.BatchSampler keeps a place, so the epoch starts anew.",
                FeatstoreWarning,
                stacklevel=2,
            )
            return
        self.plan.sampler.load_state_dict(state)
        progress.was_loaded_by_loader = True
        self.totals.loaded_ranks, self.totals.has_loaded = state.get("ranks"), True

    def _drop_accelerates_place(self) -> None:
        """With `use_stateful_dataloader`, it would skip the delivered batches a second time."""
        from accelerate.state import GradientState

        prepared = GradientState().active_dataloader
        is_stateful = getattr(prepared, "use_stateful_dataloader", False)
        if is_stateful and getattr(prepared.dataset, "requests", None) is self:
            prepared.load_state_dict({})  # This drops an iterator that was made in advance.
            prepared.base_dataloader.next_iter_state = None

    def _note_ranks(self, share: Share) -> None:
        """So that a `start_batch` counts the batches of one rank, before any pass too."""
        if progress := self.plan.progress():
            progress.ranks = max(share.ranks, self.plan.world_size())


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
    requests: Requests  # absent in a worker that was spawned

    def __init__(self, source: BatchSource, requests: Requests) -> None:
        self._source, self.requests = source, requests

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "requests"}

    def with_requests(self, requests: Requests) -> "Batches":
        return Batches(self._source, requests)

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, request: BatchRequest | _Foreign | _Positions) -> Any:
        if isinstance(request, _Positions):
            return self[request.request]
        if isinstance(request, _Foreign):
            loaded = self[request.request]
            receipt = Receipt(request.address, loaded.epoch, loaded.number, loaded.skipped)
            return with_receipt(loaded.batch, receipt)
        loaded = self._source.load(request, prepare_worker())
        return loaded._replace(batch=as_tensors(loaded.batch))

    __getitems__ = __getitem__  # A request is a whole batch.

    def set_epoch(self, epoch: int) -> None:
        """Accelerate turns to this where it has wrapped the sampler too deeply to find it."""
        self.requests.set_epoch(epoch)
