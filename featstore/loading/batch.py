"""One batch of a training loop: what is asked for, and what comes."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np

from featstore.arguments import as_integer
from featstore.codecs.samples import naming_field
from featstore.errors import UnsupportedError, UsageError
from featstore.format.dtypes import DType
from featstore.format.layout import Array
from featstore.format.limits import MAX_VALUES
from featstore.reading.casts import as_dtype

A = TypeVar("A")
_FEW_IDS = 256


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

    def to(self, *args: Any, **options: Any) -> "Batch[A]":
        """The batch on another device, as by `Tensor.to`. A dtype is for `features` alone."""
        features: Any = self.features
        if isinstance(features, np.ndarray):
            raise UnsupportedError(
                "this batch holds NumPy arrays, which have no device. featstore.torch.loader gives "
                "batches of tensors."
            )
        moved = features.to(*args, **options)
        is_async = options.get("non_blocking", False)
        return map_arrays(
            self,
            lambda one: moved if one is features else one.to(moved.device, non_blocking=is_async),
        )

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name != "ids" or (make := vars(self).get("_make_ids")) is None:
                return object.__getattribute__(self, name)
            return vars(self).setdefault("ids", make())

    def __getstate__(self) -> dict[str, Any]:
        state = {"ids": self.ids, **vars(self)}
        state.pop("_make_ids", None)
        return state

    def __repr__(self) -> str:
        features: Any = self.features
        return f"<Batch of shape {tuple(features.shape)}, {features.dtype}>"


def give_ids(batch: Batch[Any], make: Callable[[], list[str]]) -> None:
    """Many ids cost more than their rows do, so those wait until they are used."""
    if len(batch.lengths) <= _FEW_IDS:
        batch.ids = make()
    else:
        del batch.ids
        vars(batch)["_make_ids"] = make


def map_arrays(batch: Batch[Any], change: Callable[[Any], Any]) -> Batch[Any]:
    changed = object.__new__(type(batch))
    names = ("features", "lengths", "starts")
    vars(changed).update(vars(batch), **{name: change(getattr(batch, name)) for name in names})
    return changed


Transform = Callable[[Any, "np.random.Generator"], Any]


class BatchRequest(NamedTuple):
    """What to read. A worker needs neither the sampler nor the epoch."""

    positions: Array
    starts: Array | None  # of the crops, or -1 for a sample whose crops cannot align
    longest: int  # in frames, after cropping
    contents: int  # of the store in which the positions count
    entropy: int = 0  # for the transform's generator
    number: int = 0  # among the epoch's batches
    epoch: int = 0


class Loaded(NamedTuple):
    """A batch on its way to the training loop."""

    batch: Any
    skipped: dict[str, str]  # the ids left out, and why
    frame_bytes: int | None  # for each frame of the request, if the batch tells
    array_frame_bytes: tuple[int, ...]  # the same for each padded array, to set its memory aside
    number: int = 0  # This and the epoch are the request's.
    epoch: int = 0


@dataclass(frozen=True)
class LoadOptions:
    """The options that reads share. For samples, `crop`, `pad_value` and `dtype` may be dicts."""

    crop: Any = None
    seed: int | None = None
    pad_value: Any = 0.0
    on_error: str = "raise"
    dtype: Any = None
    fields: Iterable[str] | None = None
    ids: bool = True
    transform: Transform | None = None
    # By field, the dtype that a loader gives to both float32 and float64 arrays.
    floats: Mapping[str | None, DType | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """Takes each option as a user gives it."""
        checked = {
            "crop": _each(self.crop, lambda size: as_integer("crop", size, 1, MAX_VALUES)),
            "dtype": _each(self.dtype, as_dtype),
            "fields": _as_names(self.fields),
        }
        vars(self).update(checked)
        if self.on_error not in ("raise", "skip"):
            raise UsageError(f"on_error is 'raise' or 'skip', not {self.on_error!r}.")
        if self.transform is not None and not callable(self.transform):
            raise UnsupportedError("transform is a function that takes a batch and a generator.")


def _each(given: Any, check: Callable[[Any], Any]) -> Any:
    if not isinstance(given, Mapping):
        return None if given is None else check(given)
    checked = {}
    for name, value in given.items():
        with naming_field(name):
            checked[name] = None if value is None else check(value)
    return checked


def _as_names(fields: Iterable[str] | None) -> tuple[str, ...] | None:
    if isinstance(fields, str):
        return (fields,)
    if not isinstance(fields, Iterable | None):
        raise UnsupportedError(f"fields is a list of names, not {type(fields).__name__}.")
    return None if fields is None else tuple(fields)
