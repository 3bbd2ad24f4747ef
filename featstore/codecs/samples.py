"""Turns a dict that a caller hands to a writer into the slots of a sample."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from featstore.arguments import as_integer
from featstore.codecs.arrays import Encoded, Encoding, as_time_axis, cut
from featstore.codecs.chunks import ZSTD_PLANES
from featstore.codecs.inputs import as_array
from featstore.codecs.spool import Spool
from featstore.errors import UnsupportedError, UsageError, placed, quoted
from featstore.format.dtypes import code_of, native_order
from featstore.format.fields import FieldKind, Fields, check_known, make_fields
from featstore.format.layout import Array, Layout
from featstore.format.limits import MAX_RANK
from featstore.format.sample import number_content, string_content

FieldSettings = Mapping[str, Mapping[str, Any]]

_ROUNDING = ("codec", "tick_power", "relative_error")
_SETTINGS = (*_ROUNDING, "time_axis", "chunk_frames")
_CELL_BYTES = 512  # Longer text and bytes may save more in zstd than a locator costs.
STRING_CHUNK_BYTES = 2**22


class EncodedSample(NamedTuple):
    fields: Fields
    slots: list[bytes | Encoded | Spool]  # A cell's content is bytes.
    arrays: dict[str, Array]  # what each array field was encoded from, unless it came in pieces

    def records(self) -> Iterator[tuple[str, Encoded | Spool]]:
        """The array fields."""
        for field in self.fields:
            if field.is_array and not isinstance(record := self.slots[field.slot], bytes):
                yield field.name, record


class FieldEncoding(NamedTuple):
    encoding: Encoding
    time_axis: int = 0


Spooler = Callable[[Iterator[Any], Encoding, int], Spool]  # from pieces and their time axis


class SampleEncoding:
    """A writer's choices for samples. A field is lossless unless its own settings say otherwise."""

    def __init__(self, settings: FieldSettings | None = None) -> None:
        if settings is not None and not isinstance(settings, Mapping):
            raise UnsupportedError(
                "fields is a dict such as {'hidden': {'relative_error': 0.025}}, not "
                f"{type(settings).__name__}."
            )
        self._chosen: dict[str, FieldEncoding] = {}
        for name, given in (settings or {}).items():
            with naming_field(name):
                self._chosen[name] = _as_field_encoding(given)
        self._known: tuple[list[tuple[str, FieldKind]], Fields] = [], ()

    @classmethod
    def of(cls, encodings: Mapping[str, Encoding]) -> "SampleEncoding":
        made = cls()
        made._chosen = {name: FieldEncoding(encoding) for name, encoding in encodings.items()}
        return made

    def __bool__(self) -> bool:
        return bool(self._chosen)

    def settings(self) -> dict[str, Any]:
        """As a store records them."""
        return {
            name: {**encoding.settings(), "time_axis": time_axis}
            for name, (encoding, time_axis) in self._chosen.items()
        }

    def for_field(self, name: str, whole: Encoding) -> FieldEncoding:
        encoding, time_axis = self._chosen.get(name, _LOSSLESS)
        if whole.chunk_frames and not encoding.chunk_frames:
            encoding = encoding.changed(chunk_frames=whole.chunk_frames)
        return FieldEncoding(encoding, time_axis)

    def encode(
        self,
        sample: Mapping[str, Any],
        whole: Encoding,
        time_axis: int = 0,
        spool: Spooler | None = None,
    ) -> EncodedSample:
        """`whole` and `time_axis` are what the caller chose for plain arrays.

        With `spool`, a field may be an iterator of pieces. Its spool is the caller's to close.
        """
        check_is_for_samples(whole, time_axis)
        values: dict[str, tuple[FieldKind, Any]] = {}
        for name, value in sample.items():
            with naming_field(name):
                is_in_pieces = spool is not None and isinstance(value, Iterator)
                values[name] = (FieldKind.ARRAY, value) if is_in_pieces else _taken(value)
        fields = self.fields_of([(name, kind) for name, (kind, _) in values.items()])
        slots: list[bytes | Encoded | Spool] = [b""] * len(fields)
        arrays = {}
        for field in fields:
            value = values[field.name][1]
            with naming_field(field.name):
                if spool and isinstance(value, Iterator):
                    slots[field.slot] = spool(value, *self.for_field(field.name, whole))
                elif field.is_array:
                    encoding, axis = self.for_field(field.name, whole)
                    slots[field.slot] = encoding.encode(value, as_time_axis(axis, value))
                    arrays[field.name] = value
                else:
                    slots[field.slot] = small_slot(value)
        return EncodedSample(fields, slots, arrays)

    def check_plain(self) -> None:
        """For a plain array, to which no field's settings could apply."""
        if self._chosen:
            raise UsageError(
                f"fields= names the field {quoted(next(iter(self._chosen)))}, but this is a plain "
                "array. Give a dict of fields, or leave out fields=."
            )

    def fields_of(self, kinds: list[tuple[str, FieldKind]]) -> Fields:
        known = self._known
        if kinds != known[0] or not kinds:
            by_name = dict(kinds)
            known = kinds, make_fields(by_name)
            check_known("fields=", self._chosen, by_name)
            for name, chosen in self._chosen.items():
                if by_name[name] is not FieldKind.ARRAY and chosen != _LOSSLESS:
                    raise UsageError(
                        f"the field {quoted(name)} is {by_name[name].phrase}, which is always "
                        "kept exactly. Leave it out of fields=."
                    )
            self._known = known
        return known[1]


_LOSSLESS = FieldEncoding(Encoding("lossless"))


def is_sample(value: object) -> bool:
    return isinstance(value, Mapping)


def check_is_for_samples(whole: Encoding, time_axis: int = 0) -> None:
    """A setting for all fields would round labels and times too."""
    given: dict[str, Any] = {}
    if whole.relative_error:
        given["relative_error"] = whole.relative_error
    elif whole.codec != "lossless":
        given |= {"codec": whole.codec} if whole.codec != "auto" else {}
        given |= {"tick_power": whole.tick_power} if whole.tick_power is not None else {}
    given |= {"time_axis": time_axis} if time_axis else {}
    if given:
        raise UsageError(
            f"{next(iter(given))} would apply to every field of a sample. Give it only to those "
            f"that need it, as in fields={{'name': {given}}}."
        )


def small_slot(value: Array | bytes) -> bytes | Encoded:
    """For a 0-d array, or the bytes of text or bytes."""
    if not isinstance(value, bytes):
        return number_content(value)
    if len(value) <= _CELL_BYTES:
        return string_content(value)
    values = np.frombuffer(value, np.uint8)
    layout = Layout(values.shape, values.dtype, 0, STRING_CHUNK_BYTES, ZSTD_PLANES)
    return Encoded(
        layout, [ZSTD_PLANES.encode(part, layout) or b"" for part in cut(values, layout)]
    )


@contextmanager
def naming_field(name: object) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise placed(error, f"field {quoted(name)}") from None


def _as_field_encoding(given: Mapping[str, Any]) -> FieldEncoding:
    if not isinstance(given, Mapping):
        raise UnsupportedError(
            f"its settings are a dict such as {{'codec': 'grid'}}, not {quoted(given)}."
        )
    if unknown := [name for name in given if name not in _SETTINGS]:
        raise UsageError(f"it has no setting {quoted(unknown[0])}, only {', '.join(_SETTINGS)}.")
    chosen = {name: value for name, value in given.items() if value is not None}
    time_axis = as_integer("time_axis", chosen.pop("time_axis", 0), -MAX_RANK, MAX_RANK)
    default = "auto" if any(name in chosen for name in _ROUNDING) else "lossless"
    return FieldEncoding(Encoding(**{"codec": default, **chosen}), time_axis)


def _taken(value: Any) -> tuple[FieldKind, Array | bytes]:
    if isinstance(value, str):
        try:
            return FieldKind.TEXT, value.encode()
        except UnicodeEncodeError:
            raise UsageError("its text is not valid Unicode. Store it as bytes.") from None
    if isinstance(value, bytes | bytearray):
        return FieldKind.BYTES, bytes(value)
    if value is None or is_sample(value):
        advice = "Give each of its entries a field of its own." if value else "Give it a value."
        raise UnsupportedError(
            f"it is {type(value).__name__ if value is not None else None}, and a field is an "
            f"array, a tensor, a number, text or bytes. {advice}"
        )
    array = as_array(value)
    if array.ndim:
        return FieldKind.ARRAY, array
    if not code_of(native_order(array.dtype)):
        raise UnsupportedError(f"{array.dtype} differs between machines. Convert it to 64 bits.")
    return FieldKind.NUMBER, array
