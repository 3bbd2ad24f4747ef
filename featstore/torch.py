"""PyTorch: a ready DataLoader of padded batches, and a dataset for a DataLoader of your own."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from featstore.arguments import as_positions
from featstore.errors import UsageError
from featstore.extras import require
from featstore.format.dtypes import DType
from featstore.format.layout import Array
from featstore.format.tensors import to_tensor
from featstore.loading.batch import Batch, BatchRequest, LoadOptions, map_arrays
from featstore.loading.epochs import EpochPlan, Sampler
from featstore.once import cached_property
from featstore.reading.casts import DTypeLike, as_dtype
from featstore.reading.requests import Requests
from featstore.store.store import Store, view_of

if TYPE_CHECKING:
    import torch
    from torch.utils import data
else:
    torch, data = require("torch", "torch"), require("torch.utils.data", "torch")

from featstore.loading.shared_memory import fall_back_to_pipe  # It needs torch.

__all__ = ["Dataset", "Loader", "loader"]

_TAKEN = {"batch_sampler", "batch_size", "collate_fn", "drop_last", "shuffle"}


class Dataset(data.Dataset[dict[str, Any]]):
    """A map-style dataset whose items are `{"id": str, "features": Tensor}`, unpadded.

    A DataLoader reads each of its batches with one call, which counts once toward `reopen_every`.
    `dtype` casts each array, as in `store.read`.
    """

    _dtype: DType | None = None  # for release 1's pickles

    def __init__(self, store: Store, *, dtype: DTypeLike = None) -> None:
        self.store, self._dtype = store, as_dtype(dtype)
        self._contents = view_of(store).contents

    def __len__(self) -> int:
        return len(self.store)

    def __getitem__(self, position: int) -> dict[str, Any]:
        return self._read([position], view_of(self.store).read_one)[0]

    def __getitems__(self, positions: Sequence[int]) -> list[dict[str, Any]]:
        return self._read(positions, view_of(self.store).read_each)

    def _read(
        self, positions: Sequence[int], read: Callable[[Requests, DType | None], list[Array]]
    ) -> list[dict[str, Any]]:
        fall_back_to_pipe()
        view = view_of(self.store)
        chosen = as_positions(positions, len(view)).tolist()
        arrays = map(to_tensor, read(view.by_position(chosen, self._contents), self._dtype))
        ids = view.ids_at(chosen)
        return [{"id": id, "features": array} for id, array in zip(ids, arrays, strict=True)]

    def __repr__(self) -> str:
        return f"<Dataset of {self.store!r}>"


class _Requests(data.Sampler[BatchRequest]):
    """Runs in the training process, so workers that persist still follow `set_epoch`."""

    def __init__(self, store: Store, sampler: Sampler, options: LoadOptions) -> None:
        self.sampler: Any = sampler
        self._store, self._loading = store, options

    @cached_property
    def plan(self) -> EpochPlan:
        return EpochPlan(view_of(self._store), self.sampler, self._loading)

    def __iter__(self) -> Iterator[BatchRequest]:
        return iter(self.plan)

    def __len__(self) -> int:
        return len(self.plan)

    def set_epoch(self, epoch: int, start_batch: int | None = None) -> None:
        """For training frameworks, which call `loader.sampler.set_epoch`."""
        self.plan.set_epoch(epoch, start_batch)


_Orders = _Requests  # the name in release 1's pickles


class _Batches(data.Dataset[Batch[torch.Tensor]]):
    def __init__(self, store: Store, options: LoadOptions) -> None:
        self._store, self._loading = store, options

    def __getitem__(self, request: BatchRequest) -> Batch[torch.Tensor]:
        fall_back_to_pipe()
        return map_arrays(view_of(self._store).load(request, self._loading), to_tensor)


class Loader(data.DataLoader[Batch[torch.Tensor]]):
    """Made by `loader`. `skipped` counts the arrays left out so far, with on_error="skip"."""

    skipped = 0

    def __iter__(self) -> Iterator[Batch[torch.Tensor]]:  # type: ignore[override]
        return map(self._deliver, super().__iter__())

    def _deliver(self, batch: Batch[torch.Tensor]) -> Batch[torch.Tensor]:
        plan = getattr(self.sampler, "plan", None)
        self.skipped += plan.note_delivery(batch) if plan is not None else len(batch.skipped)
        return batch


def loader(
    store: Store,
    sampler: Sampler,
    num_workers: int = 0,
    *,
    crop: int | None = None,
    seed: int | None = None,
    pad_value: Any = 0.0,
    dtype: DTypeLike = None,
    on_error: str = "raise",
    **options: Any,
) -> Loader:
    """A DataLoader of the batches that `store.batches` gives, as tensors.

    `options`, such as `pin_memory` or `persistent_workers`, go to the DataLoader.
    """
    if taken := _TAKEN & options.keys():
        raise UsageError(
            f"the loader takes no {min(taken)}: its sampler chooses the batches, and it pads them "
            "itself. For a DataLoader of your own, use featstore.torch.Dataset."
        )
    loading = LoadOptions(crop, seed, pad_value, on_error, as_dtype(dtype))
    return Loader(
        _Batches(store, loading),
        batch_size=None,
        sampler=_Requests(store, sampler, loading),
        num_workers=num_workers,
        collate_fn=_unchanged,
        **options,
    )


def _unchanged(batch: Any) -> Any:
    return batch
