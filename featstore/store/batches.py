"""Padded batches by position, for `store.batches`, `store.take` and the torch loader."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

import numpy as np

from featstore.errors import UnsupportedError, UsageError, quoted, warn
from featstore.format.dtypes import FLOAT64, to_tensor
from featstore.format.fields import IDS, PLAIN
from featstore.format.layout import Array
from featstore.loading.lengths import common_length
from featstore.loading.prefetch import BatchRequest, Loaded
from featstore.loading.transforms import transformed
from featstore.native.kernel import Memory
from featstore.reading.assembly import MisfitError, Padded, as_padded, mask_of, offsets_of
from featstore.reading.requests import FieldRead
from featstore.store.options import Crops, ReadOptions, choose_fields
from featstore.store.samples import Samples
from featstore.store.survey import float64_fields
from featstore.types import Padding

A = TypeVar("A")
_FEW_IDS = 256  # More ids cost more than their rows do, so a `Batch` builds them on first use.


@dataclass(eq=False, repr=False)
class Batch(Generic[A]):
    """Arrays from `store.batches`, or tensors from `featstore.torch.loader`."""

    ids: list[str]
    features: A  # (len(ids), longest, ...), or with no padding (all the frames, ...)
    lengths: A
    starts: A  # each crop's first frame, or zeros
    skipped: dict[str, str]  # with on_error="skip": the ids left out, and why
    padding: Padding = "right"

    @property
    def mask(self) -> A:
        """True for the real frames of `features`, and False for its padding."""
        if self.padding == "none":
            raise UsageError("a batch with padding='none' has no mask. Use its offsets.")
        features: Any = self.features
        return self._from_lengths(partial(mask_of, width=features.shape[1], padding=self.padding))

    @property
    def offsets(self) -> A:
        """Where each array starts among the real frames, and then their end, as int32."""
        return self._from_lengths(offsets_of)

    def _from_lengths(self, make: Callable[[Array], Array]) -> A:
        lengths: Any = self.lengths
        if isinstance(lengths, np.ndarray):
            return cast(A, make(lengths))
        return cast(A, to_tensor(make(lengths.cpu().numpy())).to(lengths.device))

    def pin_memory(self) -> "Batch[A]":
        """Called by torch's DataLoader."""
        return map_arrays(self, lambda tensor: tensor.pin_memory())

    def to(self, *args: Any, **options: Any) -> "Batch[A]":
        """Moves the batch to a device, as `Tensor.to` does. A dtype is for `features` alone."""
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


if TYPE_CHECKING:

    class StoreBatch(Batch[A], dict[str, Any]):
        """The type of a batch: a `Batch` of plain arrays, or a dict of samples. See `Value`."""

else:
    StoreBatch = Batch


def map_arrays(batch: Batch[Any], change: Callable[[Any], Any]) -> Batch[Any]:
    """Returns a copy of the batch with each array changed, without building its ids."""
    changed = object.__new__(type(batch))
    names = ("features", "lengths", "starts")
    vars(changed).update(vars(batch), **{name: change(getattr(batch, name)) for name in names})
    return changed


class BatchReader:
    """A store with a user's options, as a `BatchSource`. It pickles, and threads may share one."""

    def __init__(self, samples: Samples, options: ReadOptions, *, is_loader: bool = True) -> None:
        """A loader keeps each field's float dtype the same in all its batches."""
        self._samples, self._options = samples, options
        self._fields, self._crops = choose_fields(samples.fields, options)
        self._leading = samples.leading(self._fields)
        self.seed, self.has_transform = options.seed, bool(options.transform)
        self.is_local = samples.is_local
        if advice := self._crops and self._crops.advice():
            warn(advice)
        if is_loader:
            undecided = [name for name, read in self._fields.items() if read.dtype is None]
            for name in float64_fields(samples, undecided):
                self._fields[name] = self._fields[name]._replace(float_dtype=FLOAT64)

    def __len__(self) -> int:
        return len(self._samples)

    @property
    def ids_checksum(self) -> int:
        return self._samples.first.ids_checksum

    def measure(self, positions: Array) -> tuple[int, Array | None]:
        lengths_of, crops = self._samples.lengths_of, self._crops
        frames = self._frames_in_batch(lengths_of(self._leading)[positions])
        if self.is_padded:
            longest = int(frames.max(initial=0))
        else:  # The mean gives the batch's size, which is what this is for.
            longest = -(-int(frames.sum()) // max(len(frames), 1))
        if crops is None:
            return longest, None
        return longest, crops.choices({name: lengths_of(name)[positions] for name in crops.sizes})

    @property
    def is_padded(self) -> bool:
        return self._fields[self._leading].padding != "none"

    @property
    def lengths(self) -> Array:
        """The frames that each item needs in a batch, in the first chosen array field."""
        lengths = self._samples.lengths_of(self._leading)
        if common_length(lengths) is None:
            return self._frames_in_batch(lengths)
        return np.broadcast_to(self._frames_in_batch(lengths[:1]), lengths.shape)

    def _frames_in_batch(self, lengths: Array) -> Array:
        read = self._fields[self._leading]
        if self._crops and self._leading in self._crops.sizes:
            lengths = np.minimum(lengths, self._crops.sizes[self._leading])
        return lengths if read.multiple == 1 else cast(Array, read.padded_length(lengths))

    def load(self, request: BatchRequest, memory: Memory | None, threads: int = 1) -> Loaded:
        samples, positions, starts = self._samples, request.positions, request.starts
        skipped: dict[str, str] = {}
        if self._crops and starts is not None and (is_misaligned := starts < 0).any():
            skipped = self._skip_misaligned(positions[is_misaligned], self._crops)
            positions, starts = positions[~is_misaligned], starts[~is_misaligned]
        is_complete = False
        while not is_complete:  # If joined stores lose different items, the rest is read again.
            locate = samples.by_position(positions, starts is not None)
            fields = self._field_reads(starts, request.longest, memory)
            padded, failures = samples.read(locate, fields, as_padded, threads)
            errors = {item: error for own in reversed(failures) for item, error in own.items()}
            is_complete = all(len(own) == len(errors) for own in failures)
            if lost := sorted(errors):
                causes = (str(errors[item]) for item in lost)
                skipped.update(zip(samples.first.ids_at(positions[lost]), causes, strict=True))
                positions = np.delete(positions, lost)
                starts = None if starts is None else np.delete(starts, lost)

        batch: Any
        if samples.is_plain:
            batch = self._as_batch(padded[PLAIN.name], positions, starts, skipped)
        elif self._options.ids:
            batch = {IDS: samples.first.ids_at(positions), **as_dict(padded, fields)}
        else:
            batch = as_dict(padded, fields)
        sizes = _bytes_per_frame(padded, len(positions), request.longest)
        return Loaded(batch, skipped, *sizes, request.entropy, request.number, request.epoch)

    def transformed(self, loaded: Loaded) -> Loaded:
        if (transform := self._options.transform) is None:
            return loaded
        return loaded._replace(batch=transformed(transform, loaded.batch, loaded.entropy))

    def _field_reads(
        self, steps: Array | None, longest: int, memory: Memory | None
    ) -> dict[str, FieldRead]:
        reads, crops = {}, self._crops
        for name, read in self._fields.items():
            starts, stops, size = None, None, longest
            if crops and steps is not None and name in crops.sizes:
                starts, stops = crops.ends(name, steps)
                size = longest if name == self._leading else crops.sizes[name]
            reads[name] = read._replace(
                starts=starts, stops=stops, memory=memory, frames_if_empty=size
            )
        return reads

    def _skip_misaligned(self, positions: Array, crops: Crops) -> dict[str, str]:
        """Returns why the crops of each of these samples cannot align, or raises it."""
        samples, causes = self._samples, {}
        for id, position in zip(samples.first.ids_at(positions), positions, strict=True):
            lengths = {name: int(samples.lengths_of(name)[position]) for name in crops.sizes}
            root = samples.first.catalog.scope.root
            causes[id] = f"{root}: sample {quoted(id)}: {crops.misalignment(lengths)}"
            if self._options.on_error != "skip":
                raise MisfitError(causes[id])
        return causes

    def _as_batch(
        self, padded: Padded, positions: Array, starts: Array | None, skipped: dict[str, str]
    ) -> Batch[Any]:
        starts = np.zeros(len(positions), np.int64) if starts is None else starts
        batch = Batch([], padded.values, padded.lengths, starts, skipped, self._options.padding)
        if self._options.ids and len(positions) <= _FEW_IDS:
            batch.ids = self._samples.first.ids_at(positions)
        elif self._options.ids:
            del batch.ids
            vars(batch)["_make_ids"] = partial(self._samples.first.ids_at, positions)
        return batch


def as_dict(batch: Mapping[str, Padded], fields: Mapping[str, FieldRead]) -> dict[str, Any]:
    """Returns a batch of samples as users get it, with "NAME_lengths" and the like."""
    entries = {}
    for name, padded in batch.items():
        entries[name] = padded.values
        for suffix, extra in padded.extras(fields[name]).items():
            entries[name + suffix] = extra
    return entries


def _bytes_per_frame(
    batch: Mapping[str, Padded], count: int, longest: int
) -> tuple[int | None, tuple[int, ...]]:
    """Returns the bytes for each frame of a request: of all fields, and of each padded array."""
    if not (frames := count * longest):
        return None, ()
    total, of_arrays = 0, []
    for values, lengths in batch.values():
        size = sum(map(len, values)) if isinstance(values, list) else values.nbytes
        total += size
        if lengths is not None:
            of_arrays.append(-(-size // frames))
    return -(-total // frames), tuple(of_arrays)
