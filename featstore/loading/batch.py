"""One batch of a training loop: what is asked for, and what comes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

from featstore.arguments import as_integer
from featstore.errors import UsageError
from featstore.format.dtypes import DType
from featstore.format.layout import Array

A = TypeVar("A")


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
        return map_arrays(self, lambda tensor: tensor.pin_memory())

    def __repr__(self) -> str:
        features: Any = self.features
        return f"<Batch of shape {tuple(features.shape)}, {features.dtype}>"


def map_arrays(batch: Batch[Any], change: Callable[[Any], Any]) -> Batch[Any]:
    names = ("features", "lengths", "starts")
    return replace(batch, **{name: change(getattr(batch, name)) for name in names})


class BatchRequest(NamedTuple):
    """What to read. A worker needs neither the sampler nor the epoch."""

    positions: Array
    starts: Array | None  # of the crops
    longest: int  # in frames, after cropping
    contents: int  # of the store in which the positions count


@dataclass(frozen=True)
class LoadOptions:
    """The options that `store.batches` and the torch loader share."""

    crop: int | None = None
    seed: int | None = None
    pad_value: Any = 0.0
    on_error: str = "raise"
    dtype: DType | None = None

    def __post_init__(self) -> None:
        if self.crop is not None:
            as_integer("crop", self.crop, 1)
        if self.on_error not in ("raise", "skip"):
            raise UsageError(f"on_error is 'raise' or 'skip', not {self.on_error!r}.")


Loading = LoadOptions  # the name in release 1's pickles
