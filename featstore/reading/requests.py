"""The arrays that one read asks for."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from featstore.errors import UnsupportedError, UsageError, quoted
from featstore.format.fields import Field, Fields
from featstore.format.layout import Layout
from featstore.format.record import FINGERPRINT, RecordFingerprint
from featstore.reading.rows import Rows
from featstore.storage.location import Location

Ends = Sequence[int | None] | None
_FAR = 2**62  # Any end beyond this clips the same way, and this fits the kernel's integers.


class Form(NamedTuple):
    """What decides whether arrays can share a batch, and how each comes back alone."""

    dtype: np.dtype[Any]
    frame_shape: tuple[int, ...]
    time_axis: int = 0
    is_scalar: bool = False
    has_values: bool = True

    @classmethod
    def of(cls, layout: Layout) -> "Form":
        shape = layout.shape
        return cls(layout.dtype, layout.frame_shape, layout.time_axis, not shape, 0 not in shape)


class Origin(Protocol):
    """The store that a read by id or by position comes from."""

    fields: Fields
    known_headers: set[str]  # the keys of the remote archives whose header has passed

    def id_of(self, item: int) -> str: ...

    def renewed(self, requests: "Requests", failed: Iterable[int]) -> "Requests | None":
        """Where the arrays lie now, if some of those that failed have moved."""

    def was_replaced(self, item: int) -> bool:
        """Whether a sound archive has taken the place of the one that held it."""

    def usual_form(self, field: Field | None) -> Form | None: ...


class Requests(NamedTuple):
    """Columns with an entry for each item, so that a batch needs no object for each array."""

    files: Sequence[Location]  # each once
    file_of: Sequence[int]  # a place in `files`
    keys: list[str]
    starts: Ends = None
    stops: Ends = None
    fingerprints: bytes | None = None
    origin: Origin | None = None
    ids: Sequence[str] | None = None  # for messages, where there is no origin to ask
    field: Field | None = None  # to read of each item, where the keys are those of samples
    rows: Rows | None = None  # for items of a store that are packed. Their keys are empty.

    @classmethod
    def in_files(cls, locations: Sequence[Location], keys: list[str], *rest: Any) -> "Requests":
        files = {location.key: location for location in locations}
        numbers = {key: number for number, key in enumerate(files)}
        return cls(list(files.values()), [numbers[at.key] for at in locations], keys, *rest)

    def location(self, item: int) -> Location:
        return self.files[self.file_of[item]]

    def items_by_file(self) -> list[list[int]]:
        groups: list[list[int]] = [[] for _ in self.files]
        for item, file in enumerate(self.file_of):
            groups[file].append(item)
        return groups

    def ends(self, item: int) -> tuple[int | None, int | None]:
        return self.starts[item] if self.starts else None, self.stops[item] if self.stops else None

    def fingerprint(self, item: int) -> RecordFingerprint | None:
        if self.fingerprints is None:
            return None
        return RecordFingerprint(
            *FINGERPRINT.unpack_from(self.fingerprints, FINGERPRINT.size * item)
        )

    def place(self, item: int) -> str:
        if id := self.origin.id_of(item) if self.origin else self.ids and self.ids[item]:
            noun = "sample" if self.origin and self.origin.fields else "array"
            field = f", field {quoted(self.field.name)}" if self.field else ""
            return f"{self.location(item)}: {noun} {quoted(id)}{field}"
        return f"{self.location(item)}: key {quoted(self.keys[item], 80)}"


def as_list(name: str, items: Iterable[Any]) -> list[Any]:
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        raise UnsupportedError(f"{name} is a list, not {type(items).__name__}.")
    return items.tolist() if isinstance(items, np.ndarray) else list(items)


def as_end(name: str, end: Any) -> int | None:
    try:
        return None if end is None else max(-_FAR, min(operator.index(end), _FAR))
    except TypeError:
        raise UnsupportedError(
            f"{name} is a whole number of frames or None, not {end!r}."
        ) from None


def as_ends(name: str, ends: Any, count: int) -> Ends:
    """One end for each array, from a sequence of them or from one for all."""
    if ends is None:
        return None
    if hasattr(ends, "tolist"):
        ends = ends.tolist()
    if not isinstance(ends, Iterable):
        return [as_end(name, ends)] * count
    given = [e if type(e) is int and -_FAR < e < _FAR else as_end(name, e) for e in ends]
    if len(given) != count:
        raise UsageError(f"{name} has {len(given)} entries for {count} arrays.")
    return given
