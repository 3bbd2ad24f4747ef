"""Encodes a group of items as blocks. This is the one place that decides how each is stored.

Small items of one shape become packs (packing.py), and every other item a block of its own. There,
each field becomes a cell or a record. A record is copied if its chunks are already what was asked
for (recoding.py), and waits in a temporary file if it may be larger than memory (spool.py).
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from featstore import groups
from featstore.codecs.arrays import Encoded, as_time_axis, cut
from featstore.codecs.blocks import STRING_CHUNK_BYTES, Block, EncodedItem, Rounding
from featstore.codecs.chunks import ZSTD_PLANES
from featstore.codecs.decoding import Slice
from featstore.codecs.inputs import in_field
from featstore.encoding import recoding
from featstore.encoding.measuring import Comparison, largest_error
from featstore.encoding.packing import Packer
from featstore.encoding.settings import Settings
from featstore.encoding.spool import Spool, spool_pieces
from featstore.errors import FeatstoreError, UsageError
from featstore.format.fields import Field
from featstore.format.layout import Array, Layout
from featstore.format.row_ids import texts_of
from featstore.format.sample import number_content, string_content
from featstore.groups import Column, Group, fetch_pieces
from featstore.reading.read import decode_apart, decode_slice
from featstore.runs import bounded_runs

_CELL_BYTES = 512  # Longer text and bytes may save more in zstd than a locator costs.


class _Slot(NamedTuple):
    """One field of one item."""

    content: bytes | Encoded  # bytes for a cell
    largest_error: float = 0.0
    relative_error: float | None = None


class Encoder:
    """Encodes the groups of one writer, or of one worker of a job.

    A job's encoder also measures what rounding changes. Threads may share a writer's encoder,
    except to make packs.
    """

    def __init__(self, is_job: bool = False) -> None:
        self._is_job = is_job
        self._packer = Packer(is_job)
        self._largest_error = 0.0  # Once it is half a step, no array needs measuring.

    def can_pack(self, group: Group, settings: Settings) -> bool:
        settings.check(group.fields)
        return self._packer.rows_of(group, settings, 0) is not None

    def encode(
        self, group: Group, settings: Settings, spool: Spool, least_rows: int = 0
    ) -> Iterator[Block]:
        """Yields the group's blocks in order. They are valid until `spool` is closed.

        Fewer than `least_rows` items do not become a new pack. In a conversion, every block is
        known to decode to the right values.
        """
        settings.check(group.fields)
        if (columns := self._packer.rows_of(group, settings, least_rows)) is not None:
            yield from self._packer.packs(group, columns, settings)
            return
        ids, attrs = texts_of(group.ids), group.encoded_attrs
        by_slot: list[list[_Slot]] = [[]] * len(group.fields)
        is_large = settings.is_conversion and _is_one_large_item(group)
        # For a caller's values, other errors come from the caller's iterator and stay as they are.
        our_errors = FeatstoreError if settings.is_conversion else UsageError
        for field in group.fields:
            try:
                if not settings.is_conversion:
                    by_slot[field.slot] = self._encode(group, field, settings, spool)
                elif is_large and (slot := self._convert_large(group, field, settings, spool)):
                    by_slot[field.slot] = [slot]
                else:
                    by_slot[field.slot] = _convert(group, ids, field, settings)
            except our_errors as error:
                raise in_field(error, field.name) from None
        for item, id in enumerate(ids):
            contents, errors = [], []
            for slots in by_slot:
                content, largest, relative = slots[item]
                contents.append(content)
                if largest:
                    errors.append(Rounding(id, largest, relative))
            own_attrs = attrs if isinstance(attrs, bytes) else attrs.part(item, item + 1).data
            yield EncodedItem(id, own_attrs, contents, group.fields, errors)

    def _encode(self, group: Group, field: Field, settings: Settings, spool: Spool) -> list[_Slot]:
        """Encodes one field of a caller's values."""
        column, choice = group.column(field), settings.choice(field)
        axis = settings.time_axis(field) or 0
        slots = []
        for item in range(len(column)):
            if (pieces := column.pieces(item)) is not None:
                record, error = spool_pieces(pieces, choice, axis, spool, measures=self._is_job)
                slots.append(_Slot(record, error))
                continue
            values = _array_of(column.fetch(item))
            if not field.is_array:
                slots.append(_Slot(_encode_number_or_string(field, values)))
                continue
            record = choice.encode(values, as_time_axis(axis, values))
            if self._is_job:
                self._largest_error = largest_error(values, record, self._largest_error)
            slots.append(_Slot(record, self._largest_error))
        return slots

    def _convert_large(
        self, group: Group, field: Field, settings: Settings, spool: Spool
    ) -> _Slot | None:
        """Converts one field of a large item in pieces. Returns None if it must be read whole."""
        column, asked = group.column(field), settings.choice(field)
        listed = column.layout(0)
        if listed is None or listed.nbytes < groups.PIECE_BYTES // 32:  # It is not worth a file.
            return None
        first = column.fetch(0, 0, 0)
        layout = first.layout  # A manifest may have listed a wrong shape.
        is_copied = recoding.copies_chunks(asked, first)
        own_axis = None, layout.time_axis, layout.time_axis - len(layout.shape)
        if (
            0 in layout.shape
            or _wanted_axis(column, 0, settings.time_axis(field)) not in own_axis
            or not (field.is_array or is_copied)
        ):
            return None

        def arrays() -> Iterator[Array]:
            return map(decode_slice, fetch_pieces(column, 0, layout))

        if is_copied:
            chunks = spool.new_file()
            record = Encoded(layout, chunks)
            for piece in fetch_pieces(column, 0, layout):
                decode_slice(piece)  # A copy must be known to decode.
                for chunk in piece.chunks:
                    chunks.append(chunk)
        else:
            frames = column.cutting(0).lilcom_frames
            choice = recoding.record_choice(asked, group.id(0), layout, arrays(), frames)
            record, _ = spool_pieces(arrays(), choice, layout.time_axis, spool)
        # A second reading shows damage to the temporary file, and a source that has changed.
        origin, comparison = group.describe(group.id(0)), Comparison(record.layout)
        for piece in fetch_pieces(column, 0, layout):
            stored = record.slice(origin, piece.start, piece.stop)
            if not (piece.chunks and stored.has_chunks_of(piece)):
                comparison.add(decode_slice(stored), decode_slice(piece), piece.start)
        return _Slot(record, *comparison.checked_errors(origin))


def _convert(group: Group, ids: list[str], field: Field, settings: Settings) -> list[_Slot]:
    """Converts one field of all the items. Many are decoded in one call, which is faster."""
    column, asked = group.column(field), settings.choice(field)
    axis = settings.time_axis(field)
    fetched = []
    for piece in column.fetch_all():
        if isinstance(piece, FeatstoreError):
            raise piece
        fetched.append(piece)
    slots: list[_Slot] = []
    for run in bounded_runs(fetched, lambda one: one.layout.nbytes, len(ids), groups.PIECE_BYTES):
        unverified = []
        for piece, values in zip(run, _arrays_of(run), strict=True):
            item = len(slots)
            if not field.is_array and not recoding.copies_chunks(asked, piece):
                slots.append(_Slot(_encode_number_or_string(field, values)))
                continue
            wanted = _wanted_axis(column, item, axis)
            time_axis = piece.layout.time_axis if wanted is None else as_time_axis(wanted, values)
            if time_axis == piece.layout.time_axis and recoding.copies_chunks(asked, piece):
                slots.append(_Slot(Encoded(piece.layout, piece.chunks)))
                continue
            frames = column.cutting(item).lilcom_frames
            choice = recoding.record_choice(asked, ids[item], piece.layout, [values], frames)
            record = choice.encode(values, time_axis)
            slots.append(_Slot(record))
            unverified.append((item, values, record.slice(group.describe(ids[item]))))
        decoded = _arrays_of([stored for _, _, stored in unverified])
        for (item, values, stored), got in zip(unverified, decoded, strict=True):
            comparison = Comparison(stored.layout)
            comparison.add(got, values)
            slots[item] = _Slot(slots[item].content, *comparison.checked_errors(stored.place))
    return slots


def _is_one_large_item(group: Group) -> bool:
    if len(group) != 1:
        return False
    layouts = (column.layout(0) for column in group.columns.values())
    return sum(layout.nbytes for layout in layouts if layout) > 2 * groups.PIECE_BYTES


def _wanted_axis(column: Column, item: int, given: int | None) -> int | None:
    """Returns the time axis that the source or the user asks for, if either does."""
    own = column.cutting(item).time_axis
    return given if own is None else own


def _arrays_of(slices: Sequence[Slice]) -> list[Array]:
    """Decodes whole values, with their axes as they were written and in native byte order."""
    coded = [piece for piece in slices if piece.values is None]
    decoded = iter(decode_apart(coded, pooled=True) if coded else ())
    return [
        next(decoded)
        if piece.values is None
        else _array_of(piece).astype(piece.layout.dtype, copy=False)
        for piece in slices
    ]


def _array_of(piece: Slice) -> Array:
    """Returns a whole value that has no chunks, without copying it."""
    values, layout = piece.values, piece.layout
    assert values is not None
    if layout.time_axis:
        return np.moveaxis(values, 0, layout.time_axis)
    return values if layout.shape else values.reshape(())


def _encode_number_or_string(field: Field, values: Array) -> bytes | Encoded:
    return encode_string(values) if field.is_string else number_content(values)


def encode_string(values: Array) -> bytes | Encoded:
    """Encodes a run of uint8 that holds text or bytes: as a cell if short, and else as a record."""
    if len(values) <= _CELL_BYTES:
        return string_content(values.tobytes())
    layout = Layout(values.shape, values.dtype, 0, STRING_CHUNK_BYTES, ZSTD_PLANES)
    chunks = [ZSTD_PLANES.encode(part, layout) or b"" for part in cut(values, layout)]
    return Encoded(layout, chunks)
