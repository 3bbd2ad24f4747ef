"""PyTorch: a ready DataLoader of padded batches, and a dataset for a DataLoader of your own."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from featstore.arguments import as_positions
from featstore.errors import UsageError
from featstore.extras import require
from featstore.format.dtypes import code_of
from featstore.format.tensors import to_array, to_tensor
from featstore.loading.batch import Batch, BatchRequest, Loaded, LoadOptions, Transform, map_arrays
from featstore.loading.epochs import EpochPlan, Sampler, load_batch
from featstore.loading.frame_order import Runs
from featstore.loading.frame_plan import (
    DEFAULT_BUFFER_BYTES,
    Columns,
    FrameOptions,
    FramePlan,
    Frames,
)
from featstore.loading.frames import for_epoch, mixed_ahead, reads_of
from featstore.once import cached_property
from featstore.reading.casts import DTypeLike
from featstore.store.frames import StoreFrames
from featstore.store.store import Store, arrays_of, samples_of, view_of

if TYPE_CHECKING:
    import torch
    from torch.utils import data
else:
    torch, data = require("torch", "torch"), require("torch.utils.data", "torch")

from featstore.loading.shared_memory import fall_back_to_pipe  # It needs torch.

__all__ = ["Dataset", "FrameLoader", "Loader", "frame_loader", "loader"]

_TAKEN = {"batch_sampler", "batch_size", "collate_fn", "drop_last", "shuffle"}


class Dataset(data.Dataset[dict[str, Any]]):
    """A map-style dataset whose items are `{"id": str, "features": Tensor}`, unpadded.

    For samples, they have the `fields`, by default all, in place of "features".
    A DataLoader reads each of its batches with one call, which counts once toward `reopen_every`.
    `dtype` casts each array, as in `store.read`.
    """

    _options = LoadOptions()  # for release 1's pickles

    def __init__(
        self, store: Store, *, dtype: DTypeLike = None, fields: Iterable[str] | None = None
    ) -> None:
        self.store, self._options = store, LoadOptions(dtype=dtype, fields=fields)
        arrays_of(store).check(self._options)
        if "id" in (self._options.fields or store.fields):
            raise UsageError(
                "an item has its id under 'id', so it cannot have the field 'id' too. Leave that "
                "out with fields=, or give it another name with featstore.join."
            )
        self._contents = arrays_of(store).contents

    def __len__(self) -> int:
        return len(self.store)

    def __getitem__(self, position: int) -> dict[str, Any]:
        return self._read([position], is_single=True)[0]

    def __getitems__(self, positions: Sequence[int]) -> list[dict[str, Any]]:
        return self._read(positions, is_single=False)

    def _read(self, positions: Sequence[int], is_single: bool) -> list[dict[str, Any]]:
        fall_back_to_pipe()
        view, options = view_of(self.store), self._options
        chosen = as_positions(positions, len(view)).tolist()
        if samples := samples_of(self.store):
            items = samples.read_each(
                samples.by_position(chosen, self._contents), options, is_single
            )
        else:
            read = view.read_one if is_single else view.read_each
            arrays = read(view.by_position(chosen, self._contents), options.dtype)
            items = [{"features": array} for array in arrays]
        ids = view.ids_at(chosen)
        return [{"id": id, **_as_tensors(item)} for id, item in zip(ids, items, strict=True)]

    def __repr__(self) -> str:
        return f"<Dataset of {self.store!r}>"


class _Requests(data.Sampler[BatchRequest]):
    """Runs in the training process, so workers that persist still follow `set_epoch`."""

    def __init__(self, store: Store, sampler: Sampler, options: LoadOptions) -> None:
        self.sampler: Any = sampler
        self._store, self._loading = store, options

    @cached_property
    def plan(self) -> EpochPlan:
        return EpochPlan(arrays_of(self._store), self.sampler, self._loading)

    def __iter__(self) -> Iterator[BatchRequest]:
        return iter(self.plan)

    def __len__(self) -> int:
        return len(self.plan)

    def set_epoch(self, epoch: int, start_batch: int | None = None) -> None:
        """For training frameworks, which call `loader.sampler.set_epoch`."""
        self.plan.set_epoch(epoch, start_batch)


_Orders = _Requests  # the name in release 1's pickles


class _Batches(data.Dataset[Loaded]):
    def __init__(self, store: Store, options: LoadOptions) -> None:
        self._store, self._loading = store, options

    def __getitem__(self, request: BatchRequest) -> Loaded:
        fall_back_to_pipe()
        loaded = load_batch(arrays_of(self._store), request, self._loading)
        return loaded._replace(batch=_as_tensors(loaded.batch))


class Loader(data.DataLoader[Any]):
    """Made by `loader`. `skipped` counts the arrays left out so far, with on_error="skip"."""

    skipped = 0

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return map(self._deliver, super().__iter__())

    def _deliver(self, loaded: Loaded) -> Any:
        plan = getattr(self.sampler, "plan", None)
        self.skipped += plan.note_delivery(loaded) if plan is not None else len(loaded.skipped)
        return loaded.batch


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
    """A DataLoader of the batches that `store.batches` gives, as tensors.

    `transform` gets NumPy arrays, as it does there, and those that it returns become tensors.
    `options`, such as `pin_memory` or `persistent_workers`, go to the DataLoader.
    """
    if taken := _TAKEN & options.keys():
        raise UsageError(
            f"the loader takes no {min(taken)}: its sampler chooses the batches, and it pads them "
            "itself. For a DataLoader of your own, use featstore.torch.Dataset."
        )
    loading = LoadOptions(crop, seed, pad_value, on_error, dtype, fields, ids, transform)
    arrays_of(store).check(loading)
    return Loader(
        _Batches(store, loading),
        batch_size=None,
        sampler=_Requests(store, sampler, loading),
        num_workers=num_workers,
        collate_fn=_unchanged,
        **options,
    )


class _FrameReads(data.Sampler[Runs]):
    """Runs in the training process, so workers that persist still follow `set_epoch`."""

    def __init__(self, plan: FramePlan) -> None:
        self.plan = plan

    def __iter__(self) -> Iterator[Runs]:
        return reads_of(self.plan)

    def set_epoch(self, epoch: int, start_batch: int = 0) -> None:
        """For training frameworks, which call `loader.sampler.set_epoch`."""
        self.plan = for_epoch(self.plan, epoch, start_batch)


class _FrameRuns(data.Dataset[dict[str, Any]]):
    def __init__(self, frames: Frames) -> None:
        self._frames = frames

    def __getitem__(self, runs: Runs) -> dict[str, Any]:
        fall_back_to_pipe()
        return {name: to_tensor(values) for name, values in self._frames.read(runs).items()}


class FrameLoader(data.DataLoader[Any]):
    """Made by `frame_loader`. Workers read and decode, and this process shuffles in one buffer."""

    sampler: _FrameReads
    pins = False

    def set_epoch(self, epoch: int, start_batch: int = 0) -> None:
        """Chooses the epoch of the next pass, and how many of its batches to skip."""
        self.sampler.set_epoch(epoch, start_batch)

    def __len__(self) -> int:
        return len(self.sampler.plan)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # Workers start here, before there is a thread of ours for a fork to copy.
        batches = mixed_ahead(self.sampler.plan, _as_columns(super().__iter__()))
        return map(self._deliver, batches)

    def _deliver(self, batch: Any) -> Any:
        if isinstance(batch, dict):
            return {name: self._deliver(values) for name, values in batch.items()}
        return to_tensor(batch).pin_memory() if self.pins else to_tensor(batch)


def frame_loader(
    store: Store,
    batch_size: int,
    num_workers: int = 0,
    *,
    seed: int = 0,
    epoch: int = 0,
    rank: int = 0,
    world_size: int = 1,
    start_batch: int = 0,
    buffer_bytes: int = DEFAULT_BUFFER_BYTES,
    fields: Iterable[str] | None = None,
    dtype: DTypeLike = None,
    pin_memory: bool = False,
    **options: Any,
) -> FrameLoader:
    """A DataLoader of the batches that `store.frame_batches` gives, as tensors.

    They are the same with any number of workers. `options`, such as `persistent_workers`, go to
    the DataLoader.
    """
    if taken := (_TAKEN | {"sampler", "in_order"}) & options.keys():
        raise UsageError(f"the frame loader takes no {min(taken)}: it makes the batches itself.")
    chosen = FrameOptions(batch_size, seed, epoch, rank, world_size, start_batch, buffer_bytes)
    frames = StoreFrames(samples_of(store) or view_of(store), fields, dtype)
    made = FrameLoader(
        _FrameRuns(frames),
        batch_size=None,
        sampler=_FrameReads(FramePlan(frames, chosen)),
        num_workers=num_workers,
        collate_fn=_unchanged,
        **options,
    )
    made.pins = pin_memory and torch.cuda.is_available()
    return made


def _as_columns(reads: Iterator[dict[str, Any]]) -> Generator[Columns, None, None]:
    for read in reads:
        yield {name: to_array(values) for name, values in read.items()}


def _as_tensors(value: Any) -> Any:
    """Also within the containers that a transform is likely to return."""
    if isinstance(value, np.ndarray | np.generic) and code_of(value.dtype):
        return to_tensor(np.require(value, requirements=["C", "W"]))
    if isinstance(value, Batch):
        return map_arrays(value, _as_tensors)
    if type(value) is dict:
        return {name: _as_tensors(one) for name, one in value.items()}
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_as_tensors, value))
    if type(value) is list and value and not isinstance(value[-1], str | bytes):
        return list(map(_as_tensors, value))
    return value


def _unchanged(batch: Any) -> Any:
    return batch
