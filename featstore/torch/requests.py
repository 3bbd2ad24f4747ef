"""The sampler and the dataset inside our loader, from which frameworks build other loaders."""

import copy
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils import data

from featstore.errors import FeatstoreWarning
from featstore.loading.batch import BatchRequest, Loaded, LoadOptions
from featstore.loading.epochs import EpochPlan, Sampler, load_batch
from featstore.loading.shares import Share, accelerates_share
from featstore.once import cached_property
from featstore.store.store import Store, arrays_of
from featstore.torch.lightning import other_ranks_error
from featstore.torch.receipts import Receipt, expect_receipts, with_receipt
from featstore.torch.shared_memory import prepare_worker
from featstore.torch.tensors import as_tensors


class _Foreign(NamedTuple):
    """A request from a loader that a framework built, which hands on whatever the dataset gives."""

    request: BatchRequest
    address: int  # for the receipt


@dataclass
class _Totals:
    """Shared with the copies that frameworks make."""

    skipped: int = 0
    loaded_ranks: int | None = None  # of a state that stood in mid-epoch
    awaits_receipt: bool = False  # A framework's loader has begun a pass, and none has come.


class Requests(data.Sampler[Any]):
    """Runs in the training process, so workers that persist still follow `set_epoch`."""

    share: Share | None = None  # if Lightning made this copy
    is_waiting = False  # Our loader has made an iterator, and no batch has been asked for.
    _accelerated: Share | None = None
    _is_ours = False

    def __init__(self, store: Store, sampler: Sampler, options: LoadOptions) -> None:
        self._store, self._sampler, self._loading = store, sampler, options

    @cached_property
    def plan(self) -> EpochPlan:
        return EpochPlan(arrays_of(self._store), self._sampler, self._loading)

    @cached_property
    def totals(self) -> _Totals:
        return _Totals()

    def meet_accelerate(self) -> None:
        if share := accelerates_share(self.plan.world_size()):
            self._accelerated = share
            self._note_ranks(share)

    def of_rank(self, rank: int, ranks: int, is_equal: bool) -> "Requests":
        own = copy.copy(self)
        own.plan, own.totals, own.share = self.plan, self.totals, Share(rank, ranks, is_equal)
        self._note_ranks(own.share)
        return own

    def __len__(self) -> int:
        return self.plan.length(self._accelerated or self.share)

    def __iter__(self) -> Iterator[Any]:
        if self._is_ours:
            self.totals.awaits_receipt = False
            return self.plan.requests(self.share)
        address, self.totals.awaits_receipt = expect_receipts(self), True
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
        self.totals.skipped += self.plan.note_delivery(loaded.skipped, self.share)
        return loaded.batch

    def receive(self, receipt: Receipt) -> None:
        share, self.totals.awaits_receipt = self._accelerated or self.share, False
        self.totals.skipped += self.plan.note_delivery(receipt.skipped, share, receipt.number)

    def set_epoch(self, epoch: int, start_batch: int | None = None) -> None:
        """For training frameworks, which call `loader.sampler.set_epoch`."""
        if start_batch is not None:
            return self.plan.set_epoch(epoch, start_batch)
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
        self.totals.loaded_ranks = state.get("ranks")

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

    def __init__(self, store: Store, options: LoadOptions, requests: Requests) -> None:
        self._store, self._loading, self.requests = store, options, requests

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "requests"}

    def __len__(self) -> int:
        return len(self._store)

    def __getitem__(self, request: BatchRequest | _Foreign) -> Any:
        if isinstance(request, _Foreign):
            loaded = self[request.request]
            receipt = Receipt(request.address, request.request.number, loaded.skipped)
            return with_receipt(loaded.batch, receipt)
        loaded = load_batch(arrays_of(self._store), request, self._loading, prepare_worker())
        return loaded._replace(batch=as_tensors(loaded.batch))

    __getitems__ = __getitem__  # A request is a whole batch.

    def set_epoch(self, epoch: int) -> None:
        """Accelerate turns to this where it has wrapped the sampler too deeply to find it."""
        self.requests.set_epoch(epoch)
