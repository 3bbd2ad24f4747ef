"""One batch of a training loop, and how it is planned and read."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from featstore.arguments import as_integer
from featstore.errors import FeatstoreError, UsageError
from featstore.format.layout import Array
from featstore.loading.chance import random_bits
from featstore.loading.sampler import BatchSampler

A = TypeVar("A")
Sampler = BatchSampler | Iterable[Sequence[int]]


@dataclass(eq=False, repr=False)
class Batch(Generic[A]):
    """Arrays from `store.batches`, or tensors from `featstore.torch.loader`."""

    ids: list[str]
    features: A  # (len(ids), longest, ...)
    lengths: A
    starts: A  # each crop's first frame, or zeros
    skipped: dict[str, str]  # with on_error="skip": the ids left out, and why

    def pin_memory(self) -> "Batch[A]":
        """Called by torch's DataLoader."""
        return self._map(lambda tensor: tensor.pin_memory())

    def _map(self, change: Callable[[Any], Any]) -> "Batch[Any]":
        names = ("features", "lengths", "starts")
        return replace(self, **{name: change(getattr(self, name)) for name in names})

    def __repr__(self) -> str:
        features: Any = self.features
        return f"<Batch of shape {tuple(features.shape)}, {features.dtype}>"


class Order(NamedTuple):
    """What to read. It holds ids, so a worker needs neither positions nor the epoch."""

    ids: list[str]
    starts: list[int] | None
    stops: list[int] | None
    padded_frames: int


@dataclass(frozen=True)
class Loading:
    """The options that `store.batches` and the torch loader share."""

    crop: int | None = None
    seed: int | None = None
    pad_value: Any = 0.0
    on_error: str = "raise"

    def __post_init__(self) -> None:
        if self.crop is not None:
            as_integer("crop", self.crop, 1)
        if self.on_error not in ("raise", "skip"):
            raise UsageError(f"on_error is 'raise' or 'skip', not {self.on_error!r}.")

    def orders(
        self, sampler: Sampler, ids_at: Callable[[Any], list[str]], lengths: Array, checksum: int
    ) -> Iterator[Order]:
        """A crop depends on the seed, the epoch and the position, and not on the batch.

        `checksum` is of the store's ids, in their order.
        """
        seed = getattr(sampler, "seed", 0) if self.seed is None else self.seed
        epoch = getattr(sampler, "epoch", 0)
        if isinstance(sampler, BatchSampler) and len(sampler._lengths) != len(lengths):
            raise UsageError(
                f"the sampler is for {len(sampler._lengths):,} arrays, and the store has "
                f"{len(lengths):,}. Make it from this store's `lengths`."
            )
        for batch in sampler._begin(checksum) if isinstance(sampler, BatchSampler) else sampler:
            positions = np.asarray(batch)
            if positions.ndim != 1 or (positions.size and positions.dtype.kind not in "iu"):
                raise UsageError("a sampler yields lists of positions in the store.")
            ids, frames = ids_at(positions), lengths[positions.astype(np.int64)]
            longest = int(frames.max(initial=0))
            if self.crop is None:
                yield Order(ids, None, None, len(ids) * longest)
                continue
            choices = np.maximum(frames - self.crop, 0).astype(np.uint64) + np.uint64(1)
            starts = (random_bits("crops", seed, epoch, positions) % choices).astype(np.int64)
            stops = starts + self.crop
            yield Order(ids, starts.tolist(), stops.tolist(), len(ids) * min(longest, self.crop))

    def read(self, read: Callable[..., tuple[Array, Array]], order: Order) -> Batch[Array]:
        """`read` takes ids, starts, stops and a pad value."""
        skipped: dict[str, str] = {}
        while True:
            try:
                features, lengths = read(*order[:3], self.pad_value)
                break
            except FeatstoreError as error:
                if self.on_error == "raise" or isinstance(error, UsageError):
                    raise
                if not (bad := _failures(read, order, self.pad_value)):
                    raise
            skipped |= bad
            order = _part(order, [n for n, id in enumerate(order.ids) if id not in bad])
        starts = np.array(order.starts or np.zeros(len(order.ids)), np.int64)
        return Batch(order.ids, features, lengths, starts, skipped)


def _part(order: Order, kept: list[int]) -> Order:
    columns: list[Any] = [column and [column[n] for n in kept] for column in order[:3]]
    return Order(columns[0], columns[1], columns[2], order.padded_frames)


def _failures(read: Callable[..., Any], order: Order, pad_value: Any) -> dict[str, str]:
    failures = {}
    for number, id in enumerate(order.ids):
        try:
            read(*_part(order, [number])[:3], pad_value)
        except FeatstoreError as error:
            failures[id] = str(error)
    return failures


def note_delivery(sampler: Sampler, batch: Batch[Any]) -> int:
    """Moves the sampler's state past the batch, and logs and counts what it lacks."""
    if isinstance(sampler, BatchSampler):
        sampler._advance()
    if batch.skipped:
        import logging

        for cause in batch.skipped.values():
            logging.getLogger("featstore").warning("Skipped: %s", cause)
    return len(batch.skipped)
