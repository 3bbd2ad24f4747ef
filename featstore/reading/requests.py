"""What a read asks for: where its items are stored, and which frames of which field it wants."""

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol, get_args

import numpy as np

from featstore.arguments import as_integer
from featstore.codecs.decoding import kernel_layout
from featstore.codecs.rows import RowDecoder, decode_string, is_as_is
from featstore.errors import CorruptError, UnsupportedError, UsageError, quoted
from featstore.format import dtypes
from featstore.format.dtypes import DType, code_of, dtype_of
from featstore.format.fields import PLAIN, Field, FieldKind, Fields, origin_of
from featstore.format.layout import Array, Layout
from featstore.format.limits import MAX_VALUES
from featstore.format.pack import STRING_CODEC, RowRun
from featstore.format.record import FINGERPRINT, RecordFingerprint
from featstore.lazy import cached_property
from featstore.native import kernel
from featstore.native.kernel import Memory
from featstore.storage.location import Location
from featstore.types import Padding

DTypeLike = Any  # a name, or a dtype of NumPy, ml_dtypes or torch
Ends = Sequence[int | None] | None  # the start or the stop of each item's slice
_PADDINGS = get_args(Padding)
FARTHEST_END = 2**62  # Any end beyond this clips the same way, and this fits the kernel's integers.


class Form(NamedTuple):
    """An array's layout without its length and coding. It decides what can share a batch."""

    dtype: np.dtype[Any]
    frame_shape: tuple[int, ...]
    time_axis: int = 0
    is_scalar: bool = False
    has_values: bool = True

    @classmethod
    def of(cls, layout: Layout) -> "Form":
        shape = layout.shape
        return cls(layout.dtype, layout.frame_shape, layout.time_axis, not shape, 0 not in shape)


class Measures(NamedTuple):
    """The length and form of each fetched item. The entries of a failed item mean nothing."""

    lengths: Array
    forms: list[Form]  # without repeats
    form_of: Array  # for each item, an index into `forms`


class FieldRead(NamedTuple):
    """One field of a read, and the options for its result. The kernel reads the first three."""

    field: Field = PLAIN
    starts: Ends = None
    stops: Ends = None
    dtype: DType | None = None
    kind: FieldKind = FieldKind.ARRAY  # to return it as. Any field can be read as an array.
    name: str = ""  # for messages. A join may have renamed the field.
    float_dtype: DType | None = None  # Without `dtype`, float32 and float64 arrays both get this.
    usual_form: Form | None = None  # that all items must fit, when they are joined end to end
    is_pooled: bool = True  # Separate values may share memory, since they are dropped together.

    # The rest are for padded batches.
    pad_value: Any = 0.0
    out: Any = None  # an array or a tensor that receives the batch
    memory: Memory | None = None
    skips: bool = False  # Damaged and misfit items are left out.
    frames_if_empty: int = 0  # on axis 1, so that a model's step still runs
    padding: Padding = "right"
    multiple: int = 1  # The batch's length is rounded up to this.
    has_mask: bool = False

    def padded_as(self, padding: Any, multiple: Any, has_mask: Any) -> "FieldRead":
        """Returns this read with a user's `padding`, `pad_to_multiple` and `masks`, checked."""
        if padding == "right" and multiple is None and not has_mask:
            return self
        if padding not in _PADDINGS:
            raise UsageError(f"padding is 'right', 'left' or 'none', not {quoted(padding)}.")
        if padding == "none":
            given = {"pad_to_multiple": multiple, "masks": has_mask or None, "out": self.out}
            for option, value in given.items():
                if value is not None:
                    raise UsageError(f"{option} is for padded batches, and padding is 'none'.")
        if not isinstance(has_mask, bool | np.bool_):
            raise UnsupportedError(f"masks is True or False, not {quoted(has_mask)}.")
        multiple = 1 if multiple is None else as_integer("pad_to_multiple", multiple, 1, MAX_VALUES)
        return self._replace(padding=padding, multiple=multiple, has_mask=bool(has_mask))

    def padded_length(self, longest: Any) -> Any:
        return -(-longest // self.multiple) * self.multiple


@dataclass(frozen=True)
class RowCoding:
    """How the rows of one field are coded, in one pack or in many."""

    layout: Layout
    parameters: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return RowCoding, (self.layout, self.parameters)

    @cached_property
    def native(self) -> kernel.native.RowCoding:
        """The kernel asks for this when it first meets a row."""
        layout, parameters = self.layout, self.parameters
        decoder = unpack = None
        if layout.codec.number != STRING_CODEC:
            decoder = RowDecoder(layout, parameters).native
        elif not is_as_is(parameters):
            unpack = partial(_unpacked, parameters)
        return kernel.native.RowCoding(kernel_layout(layout), decoder, unpack)


def _unpacked(parameters: bytes, content: bytes) -> bytes | None:
    with suppress(CorruptError):
        return decode_string(parameters, content)
    return None


class Rows(NamedTuple):
    """Where a read's packed rows are. Each item has a line in the table, and a record's is zeros.

    A line has the pack's seal, the number of the row's run in a store index, the row's number in
    that run, its `bounds`, and for each slot an index into `codings`.
    """

    table: Array
    codings: Sequence[RowCoding]
    # From a run's number to its place, and whether its pack has attributes.
    run_of: Callable[[int], tuple[RowRun, bool]] | None = None

    @property
    def seals(self) -> Array:
        return self.table[:, 0]

    @property
    def bounds(self) -> Array:
        """For each item, each slot's offset in its file, and then the row's end."""
        return self.table[:, 3 : self.table.shape[1] // 2 + 2]

    @property
    def coding_of(self) -> Array:
        return self.table[:, self.table.shape[1] // 2 + 2 :]

    def codings_of(self, item: int) -> list[RowCoding]:
        return [self.codings[number] for number in self.coding_of[item].tolist()]

    def place_of(self, item: int) -> tuple[RowRun, bool]:
        """Returns the row's place in its pack, and whether the pack has attributes."""
        assert self.run_of
        _, number, row = self.table[item, :3].tolist()
        (offset, payload, first), has_attrs = self.run_of(number)
        return RowRun(offset, payload, first + row), has_attrs


class Lookup(Protocol):
    """The store in which the items were looked up. A read asks it when something goes wrong."""

    @property
    def fields(self) -> Fields: ...

    @property
    def known_headers(self) -> set[str]:
        """The keys of the remote archives whose header has been checked."""

    def id_of(self, item: int) -> str: ...

    def renewed(self, requests: "Requests", failed: Iterable[int]) -> "Requests | None":
        """Looks the items up again. Returns None unless some of the failed ones have moved."""

    def was_replaced(self, item: int) -> bool:
        """Whether an intact archive has replaced the one that held the item."""

    def usual_form(self, field: Field) -> Form | None: ...


@dataclass(slots=True, eq=False)
class Requests:
    """The items of a read, as parallel sequences, so that a batch needs no object for each item."""

    files: Sequence[Location]  # without repeats
    file_of: Sequence[int]  # for each item, an index into `files`
    keys: list[str]
    starts: Ends = None
    stops: Ends = None
    fingerprints: bytes | None = None
    lookup: Lookup | None = None
    describe: Callable[[Field, int], str] | None = None  # an origin, if there is no store to ask
    field: Field = PLAIN  # For any other field, the keys are those of samples.
    rows: Rows | None = None  # for the items of a store that are packed. Their keys are empty.

    @classmethod
    def in_files(cls, locations: Sequence[Location], keys: list[str], *rest: Any) -> "Requests":
        """Makes requests from a location for each item."""
        files = {location.key: location for location in locations}
        numbers = {key: number for number, key in enumerate(files)}
        return cls(list(files.values()), [numbers[at.key] for at in locations], keys, *rest)

    def for_field(self, field: Field, starts: Ends = None, stops: Ends = None) -> "Requests":
        """Returns requests for a slice of one field of the same items."""
        items, names = (self.files, self.file_of, self.keys), (self.lookup, self.describe)
        return Requests(*items, starts, stops, self.fingerprints, *names, field, self.rows)

    def updated(self, is_found: Sequence[bool], found: "Requests") -> "Requests":
        """Returns requests in which the items that `is_found` marks are the items of `found`.

        If there are packed rows, either all the items are updated or none is.
        """
        if all(is_found):
            return found
        if found.rows or self.rows:
            return self
        numbers, locations, keys, fingerprints = itertools.count(), [], [], []
        for item, is_new in enumerate(is_found):
            source, number = (found, next(numbers)) if is_new else (self, item)
            locations.append(source.location(number))
            keys.append(source.keys[number])
            fingerprints.append(FINGERPRINT.pack(*source.fingerprint(number) or ()))
        return Requests.in_files(locations, keys, None, None, b"".join(fingerprints), self.lookup)

    def known_layouts(self, field: Field) -> tuple[Array, list[Layout], Array]:
        """Returns the items whose layouts the store's index holds, so that they need no read.

        With them come the layouts that occur, and the index of each item's layout.
        """
        if self.rows is None:
            return np.empty(0, np.int64), [], np.empty(0, np.int64)
        items = np.flatnonzero(self.rows.bounds[:, -1])
        used, layout_of = np.unique(self.rows.coding_of[items, field.slot], return_inverse=True)
        return items, [self.rows.codings[number].layout for number in used.tolist()], layout_of

    def identity(self, item: int) -> object:
        """Returns a value that changes when the item is moved or rewritten."""
        if self.rows and not self.keys[item]:
            return self.location(item).key, self.rows.bounds[item, 0], self.rows.seals[item]
        return self.location(item).key, self.keys[item], self.fingerprint(item)

    def location(self, item: int) -> Location:
        return self.files[self.file_of[item]]

    def ends(self, item: int) -> tuple[int | None, int | None]:
        return self.starts[item] if self.starts else None, self.stops[item] if self.stops else None

    def fingerprint(self, item: int) -> RecordFingerprint | None:
        if self.fingerprints is None:
            return None
        return RecordFingerprint(
            *FINGERPRINT.unpack_from(self.fingerprints, FINGERPRINT.size * item)
        )

    def origin(self, item: int, field: Field | None = None) -> str:
        """Names the item's file, its id or key, and a field, for messages."""
        field = field or self.field
        if self.describe:
            return self.describe(field, item)
        if store := self.lookup:
            return origin_of(self.location(item), store.fields, store.id_of(item), field)
        return f"{self.location(item)}: key {quoted(self.keys[item], 80)}"

    def was_replaced(self, item: int) -> bool:
        return bool(self.lookup and self.lookup.was_replaced(item))

    def usual_form(self, field: Field) -> Form | None:
        return self.lookup.usual_form(field) if self.lookup else None


# Checks of a user's options


def as_dtype(given: DTypeLike) -> DType | None:
    if given is None:
        return None
    if dtypes.is_torch_dtype(given):
        dtype = dtypes.numpy_dtype(given)
    elif not isinstance(given, str) or (dtype := dtypes.dtype_named(given)) is None:
        try:
            dtype = np.dtype(given)
        except (TypeError, ValueError, SyntaxError):
            dtype = None
    if dtype is None or not code_of(dtype):
        raise UnsupportedError(
            f"dtype is a bool, integer, float or complex type in this machine's byte order, such "
            f"as 'float32' or 'int64', or one of {', '.join(dtypes.ML_DTYPE_NAMES)}; "
            f"not {given!r:.80}."
        )
    return dtype_of(code_of(dtype))  # not an alias, such as ulonglong, which torch may not know


def plain_read(
    field: Field, count: int, starts: Any, stops: Any, dtype: DTypeLike, pad_value: Any, out: Any
) -> FieldRead:
    """Checks a user's options for a batch of `count` plain arrays."""
    ends = _as_ends("starts", starts, count), _as_ends("stops", stops, count)
    return FieldRead(field, *ends, as_dtype(dtype), pad_value=pad_value, out=out)


def as_list(name: str, items: Iterable[Any]) -> list[Any]:
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        raise UnsupportedError(f"{name} is a list, not {type(items).__name__}.")
    return items.tolist() if isinstance(items, np.ndarray) else list(items)


def as_end(name: str, end: Any) -> int | None:
    try:
        return None if end is None else max(-FARTHEST_END, min(operator.index(end), FARTHEST_END))
    except TypeError:
        raise UnsupportedError(
            f"{name} is a whole number of frames or None, not {end!r}."
        ) from None


def _as_ends(name: str, ends: Any, count: int) -> Ends:
    """Returns one end for each array, from a sequence of them or from one for all."""
    if ends is None:
        return None
    if hasattr(ends, "tolist"):
        ends = ends.tolist()
    if not isinstance(ends, Iterable):
        return [as_end(name, ends)] * count
    given = [
        end if type(end) is int and abs(end) < FARTHEST_END else as_end(name, end) for end in ends
    ]
    if len(given) != count:
        raise UsageError(f"{name} has {len(given)} entries for {count} arrays.")
    return given
