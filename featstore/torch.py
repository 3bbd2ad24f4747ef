"""PyTorch: a ready DataLoader of padded batches, and a dataset for a DataLoader of your own."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from featstore.errors import UsageError
from featstore.extras import require
from featstore.loading.batch import Batch, Loading, Order, Sampler, note_delivery
from featstore.store.store import Store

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
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self._contents = store._contents()

    def __len__(self) -> int:
        return len(self.store)

    def __getitem__(self, position: int) -> dict[str, Any]:
        fall_back_to_pipe()
        (id,) = self._ids([position])
        return {"id": id, "features": torch.from_numpy(self.store[id])}

    def __getitems__(self, positions: Sequence[int]) -> list[dict[str, Any]]:
        fall_back_to_pipe()
        ids = self._ids(positions)
        arrays = map(torch.from_numpy, self.store._read_many(ids))
        return [{"id": id, "features": array} for id, array in zip(ids, arrays, strict=True)]

    def _ids(self, positions: Sequence[int]) -> list[str]:
        self.store._check_contents(self._contents)
        return self.store.ids[positions]

    def __repr__(self) -> str:
        return f"<Dataset of {self.store!r}>"


class _Orders(data.Sampler[Order]):
    """Runs in the training process, so workers that persist still follow `set_epoch`."""

    def __init__(self, store: Store, sampler: Sampler, loading: Loading) -> None:
        self.sampler: Any = sampler
        self._store, self._loading = store, loading

    def __iter__(self) -> Iterator[Order]:
        return self._store._orders(self.sampler, self._loading)

    def __len__(self) -> int:
        return len(self.sampler)

    def set_epoch(self, epoch: int, start_batch: int | None = None) -> None:
        """For training frameworks, which call `loader.sampler.set_epoch`."""
        self.sampler.set_epoch(epoch, start_batch)


class _Batches(data.Dataset[Batch[torch.Tensor]]):
    def __init__(self, store: Store, loading: Loading) -> None:
        self._store, self._loading = store, loading

    def __getitem__(self, order: Order) -> Batch[torch.Tensor]:
        fall_back_to_pipe()
        return self._store._read_order(self._loading, order)._map(torch.from_numpy)


class Loader(data.DataLoader[Batch[torch.Tensor]]):
    """Made by `loader`. `skipped` counts the arrays left out so far, with on_error="skip"."""

    skipped = 0

    def __iter__(self) -> Iterator[Batch[torch.Tensor]]:  # type: ignore[override]
        return map(self._deliver, super().__iter__())

    def _deliver(self, batch: Batch[torch.Tensor]) -> Batch[torch.Tensor]:
        self.skipped += note_delivery(getattr(self.sampler, "sampler", ()), batch)
        return batch


def loader(
    store: Store,
    sampler: Sampler,
    num_workers: int = 0,
    *,
    crop: int | None = None,
    seed: int | None = None,
    pad_value: Any = 0.0,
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
    loading = Loading(crop, seed, pad_value, on_error)
    return Loader(
        _Batches(store, loading),
        batch_size=None,
        sampler=_Orders(store, sampler, loading),
        num_workers=num_workers,
        collate_fn=_unchanged,
        **options,
    )


def _unchanged(batch: Any) -> Any:
    return batch
