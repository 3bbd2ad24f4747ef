"""Encodes a group of items as blocks. This is the one place that decides how each is stored.

Small items of one shape become packs (packing.py), and every other item a block of its own. There,
each field becomes a cell or a record. A record is copied if its chunks are already what was asked
for (recoding.py), and waits in a temporary file if it may be larger than memory (spool.py).
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from featstore import groups
from featstore.codecs.arrays import Choice, Encoded, as_time_axis, cut, time_first
from featstore.codecs.blocks import STRING_CHUNK_BYTES, Block, EncodedItem, Rounding
from featstore.codecs.chunks import ZSTD_PLANES
from featstore.codecs.decoding import Slice
from featstore.columns import FieldValue, MemoryColumn
from featstore.encoding import recoding
from featstore.encoding.measuring import largest_error, mismatch_error, record_errors
from featstore.encoding.packing import LEAST_ROWS, Packer
from featstore.encoding.settings import Settings
from featstore.encoding.spool import Spool, in_chunks, spool_pieces
from featstore.errors import FeatstoreError, UsageError, quoted
from featstore.format.fields import Field, FieldKind, Fields, field_label
from featstore.format.layout import Array, Layout
from featstore.format.row_ids import texts_of
from featstore.format.sample import number_content, string_content
from featstore.groups import Column, Group, fetch_pieces, frames_per_piece
from featstore.inputs import in_field
from featstore.reading.read import decode_apart, decode_slice, without_errors
from featstore.runs import bounded_runs

_NUMBER = FieldKind.NUMBER  # Looking up a member of an Enum is slow before Python 3.12.
_CELL_BYTES = 512  # Longer text and bytes may save more in zstd than a locator costs.


class _Converted(NamedTuple):
    """One field of one item of a conversion, which is known to decode to the right values."""

    content: bytes | Encoded  # bytes for a cell
    largest_error: float = 0.0
    relative_error: float | None = None


class Encoder:
    """Encodes the items of one writer, or of one worker of a job.

    A job's encoder also measures what rounding changes. Threads may share a writer's encoder,
    except to make packs.
    """

    def __init__(self, is_job: bool = False, threads: int | None = 1) -> None:
        self._is_job, self._threads = is_job, threads
        self.packer = Packer(is_job)
        self._warned: set[Hashable] = set()
        self._largest_error = 0.0  # Once it is half a step, no array needs measuring.

    def encode(
        self, group: Group, settings: Settings, spool: Spool, least_rows: int = LEAST_ROWS
    ) -> Iterator[Block]:
        """Yields the group's blocks in order. They are valid until `spool` is closed.

        Fewer than `least_rows` items do not become a new pack. In a conversion, every block is
        known to decode to the right values.
        """
        if (packs := self.packer.packs(group, settings, least_rows)) is not None:
            yield from packs
            return
        ids, attrs = texts_of(group.ids), group.encoded_attrs
        columns = [_values_of(group, ids, field, settings, spool) for field in group.fields]
        each_attrs = repeat(attrs) if isinstance(attrs, bytes) else attrs.each()
        for id, own_attrs, *values in zip(ids, each_attrs, *columns, strict=False):
            yield self.encode_item(id, own_attrs, group.fields, values, settings, spool)

    def encode_item(
        self,
        id: str,
        attrs: bytes,
        fields: Fields,
        values: Sequence[FieldValue | _Converted],
        settings: Settings,
        spool: Spool | None,
    ) -> EncodedItem:
        """Encodes one item as a block of its own. Only a value in pieces needs the `spool`."""
        slots: list[bytes | Encoded] = [b""] * len(fields)
        errors = []
        for field, choice, value in zip(fields, settings.check(fields), values, strict=True):
            largest, relative, axis = 0.0, None, choice.time_axis or 0
            try:
                if isinstance(value, _Converted):
                    content, largest, relative = value
                elif not field.is_array:
                    content = _encode_number_or_string(field, value)
                elif isinstance(value, np.ndarray):
                    axis = axis and as_time_axis(axis, value)
                    content = choice.encode(value, axis, self._threads)
                    if self._is_job:
                        largest = largest_error(value, content, self._largest_error)
                        self._largest_error = largest
                else:
                    assert spool
                    options = self._is_job, self._threads
                    content, largest = spool_pieces(value, choice, axis, spool, *options)
            except UsageError as error:  # Others come from the caller's iterator.
                raise in_field(error, field.name) from None
            slots[field.slot] = content
            if largest:
                errors.append(Rounding(id, largest, relative))
        return EncodedItem(id, attrs, slots, fields, errors)

    def new_warnings(self, block: Block) -> list[str]:
        """Returns what rounding took from a block, once for each field and shape of frame."""
        slots, messages = block.slots if isinstance(block, EncodedItem) else block.columns, []
        for field in block.fields:
            loss = getattr(slots[field.slot], "loss", None)  # A cell has none.
            if loss and (field.name, loss.frame_shape) not in self._warned:
                self._warned.add((field.name, loss.frame_shape))
                label = field_label(field.name, after=": ")
                messages.append(f"array {quoted(block.first_id)}: {label}{loss.description}")
        return messages


def _values_of(
    group: Group, ids: list[str], field: Field, settings: Settings, spool: Spool
) -> Iterable[FieldValue | _Converted]:
    """Returns a caller's values as they are. A conversion's are read, encoded and checked."""
    if not settings.is_conversion:
        column = group.columns[field.name]
        assert isinstance(column, MemoryColumn)
        return map(column.value, range(len(ids)))
    choice = settings.choice(field)
    try:
        if len(group) == 1 and (large := _convert_large(group, field, choice, spool)):
            return [large]
        return _convert(group, ids, field, choice)
    except FeatstoreError as error:
        raise in_field(error, field.name) from None


def _convert_large(group: Group, field: Field, asked: Choice, spool: Spool) -> _Converted | None:
    """Converts one field of a large item in pieces. Returns None if it must be read whole.

    It reads the source once more at the end, to notice a change in that or in the temporary file.
    """
    sizes = {name: one.nbytes for name, own in group.columns.items() if (one := own.layout(0))}
    is_worth_a_file = sizes.get(field.name, -1) >= groups.PIECE_BYTES // 32
    if sum(sizes.values()) <= 2 * groups.PIECE_BYTES or not is_worth_a_file:
        return None
    column, origin = group.column(field), group.describe(group.id(0))
    first = column.fetch(0, 0, 0)
    layout, axis = first.layout, first.layout.time_axis  # A manifest may list a wrong shape.
    own_axis, frames = column.cutting(0)
    keeps_axis = _wanted_axis(own_axis, asked) in (None, axis, axis - len(layout.shape))
    if 0 in layout.shape or not keeps_axis:
        return None
    if recoding.copies_chunks(asked, first):
        return _Converted(_copy_large(column, layout, spool, origin))
    if not field.is_array:
        return None

    def arrays() -> Iterator[Array]:
        return map(decode_slice, fetch_pieces(column, 0, layout))

    choice = recoding.record_choice(asked, group.id(0), layout, arrays(), frames)
    record, _ = spool_pieces(arrays(), choice, axis, spool)
    cuts = record.layout if record.layout.relative_error else layout  # Its bound may be by chunk.
    step = frames_per_piece(cuts)
    stored = (record.slice(origin, at, at + step) for at in range(0, layout.frames, step))
    got = (time_first(decode_slice(piece), axis) for piece in stored)
    given = in_chunks((time_first(values, axis) for values in arrays()), step)
    return _Converted(record, *record_errors(record.layout, zip(got, given, strict=True), origin))


def _copy_large(column: Column, layout: Layout, spool: Spool, origin: str) -> Encoded:
    chunks = spool.new_file()
    for piece in fetch_pieces(column, 0, layout):
        decode_slice(piece)  # A copy must be known to decode.
        for chunk in piece.chunks:
            chunks.append(chunk)
    record = Encoded(layout, chunks)
    for piece in fetch_pieces(column, 0, layout):
        if not record.slice(origin, piece.start, piece.stop).has_chunks_of(piece):
            raise mismatch_error(origin)
    return record


def _convert(group: Group, ids: list[str], field: Field, asked: Choice) -> list[_Converted]:
    """Converts one field of all the items. Many are decoded in one call, which is faster."""
    column = group.column(field)
    fetched = without_errors(column.fetch_all())
    slots: list[_Converted] = []
    for run in bounded_runs(fetched, attrgetter("layout.nbytes"), len(ids), groups.PIECE_BYTES):
        unverified = []
        for piece, values in zip(run, _arrays_of(run), strict=True):
            item = len(slots)
            own_axis, frames = column.cutting(item)
            wanted = _wanted_axis(own_axis, asked)
            time_axis = piece.layout.time_axis if wanted is None else as_time_axis(wanted, values)
            if time_axis == piece.layout.time_axis and recoding.copies_chunks(asked, piece):
                slots.append(_Converted(Encoded(piece.layout, piece.chunks)))
                continue
            if not field.is_array:
                slots.append(_Converted(_encode_number_or_string(field, values)))
                continue
            choice = recoding.record_choice(asked, ids[item], piece.layout, [values], frames)
            record = choice.encode(values, time_axis)
            slots.append(_Converted(record))
            unverified.append((item, values, record.slice(group.describe(ids[item]))))
        decoded = _arrays_of([stored for _, _, stored in unverified])
        for (item, values, stored), got in zip(unverified, decoded, strict=True):
            axis = stored.layout.time_axis
            pair = time_first(got, axis), time_first(values, axis)
            errors = record_errors(stored.layout, [pair], stored.place)
            if any(errors):
                slots[item] = _Converted(slots[item].content, *errors)
    return slots


def _wanted_axis(own: int | None, asked: Choice) -> int | None:
    """Returns the time axis that the source or the user asks for, if either does."""
    return asked.time_axis if own is None else own


def _arrays_of(slices: Sequence[Slice]) -> list[Array]:
    """Decodes whole values, with their axes as they were written and in native byte order."""
    coded = [piece for piece in slices if piece.values is None]
    decoded, arrays = iter(decode_apart(coded, pooled=True) if coded else ()), []
    for _, layout, _, _, _, values in slices:
        if values is None:
            values = next(decoded)
        elif layout.time_axis:
            values = np.moveaxis(values, 0, layout.time_axis)
        elif not layout.shape:
            values = values.reshape(())
        arrays.append(values.astype(layout.dtype, copy=False))
    return arrays


def _encode_number_or_string(field: Field, value: Any) -> bytes | Encoded:
    return number_content(value) if field.kind is _NUMBER else encode_string(value)


def encode_string(value: bytes | Array) -> bytes | Encoded:
    """Encodes text or bytes, or a run of uint8: as a cell if it is short, and else as a record."""
    if len(value) <= _CELL_BYTES:
        return string_content(value if isinstance(value, bytes) else value.tobytes())
    values = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else value
    layout = Layout(values.shape, values.dtype, 0, STRING_CHUNK_BYTES, ZSTD_PLANES)
    chunks = [ZSTD_PLANES.encode(part, layout) or b"" for part in cut(values, layout)]
    return Encoded(layout, chunks)
