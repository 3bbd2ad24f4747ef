"""Decides whether a group's items become rows of packs, and encodes those packs."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from featstore.codecs.arrays import Choice
from featstore.codecs.blocks import EncodedPack, Rounding
from featstore.codecs.chunks import has_vectors
from featstore.codecs.lilcom import LILCOM
from featstore.codecs.rows import (
    EncodedRows,
    RowEncoder,
    RowError,
    decode_column,
    encode_again,
    encode_strings,
)
from featstore.columns import plain_layout
from featstore.encoding import recoding
from featstore.encoding.measuring import row_errors
from featstore.encoding.settings import Settings
from featstore.errors import UsageError, quoted
from featstore.format.dtypes import code_of, is_float
from featstore.format.fields import Field
from featstore.format.layout import Array, Layout
from featstore.format.limits import MAX_PACK_SLOTS, MAX_ROW_VALUES
from featstore.format.row_ids import RowIds, Strings, id_at, part_of
from featstore.groups import Group
from featstore.inputs import naming_field

LEAST_ROWS = 16  # Fewer rows do not repay a pack's parameters.
# A longer array is most likely a signal, which a record predicts along time and lets one slice.
_SMALL_VALUES, _VECTOR_VALUES = 2**11, 2**15
# Damage to a descriptor costs its pack, and a pack's parameters should be a small share of it.
_USUAL_ROWS, _MOST_ROWS, _LEAST_BYTES, _MOST_BYTES = 1024, 16_384, 2**18, 2**26
_LABEL_BYTES = 2**22  # of a pack's ids, and of its attributes
_STRING_BYTES = 2**20  # of one row's text or bytes


class Rows(NamedTuple):
    """One field of all the items in a group, ready to be packed."""

    field: Field
    values: Array | Strings | EncodedRows
    choice: Choice | None = None  # None for text, bytes, and encoded rows that are copied


def _is_small(layout: Layout) -> bool:
    """Returns whether a job should store such arrays as rows."""
    most = _VECTOR_VALUES if len(layout.shape) == 1 and is_float(layout.dtype) else _SMALL_VALUES
    return 0 < math.prod(layout.shape) <= most and bool(code_of(layout.dtype))


class Packer:
    """Encodes packs. It keeps coding parameters from pack to pack, so threads may not share one.

    A job packs only rows that are better off in a pack, and checks them. `write_many` was asked
    for packs, so it packs all that the format allows.
    """

    def __init__(self, is_job: bool) -> None:
        self._is_job = is_job
        self._encoders: dict[tuple[str, Choice], RowEncoder] = {}

    def packs(
        self, group: Group, settings: Settings, least_rows: int = 0
    ) -> Iterator[EncodedPack] | None:
        """Reads the group's columns, and returns its packs lazily. None if items need records.

        Fewer than `least_rows` are packed only if they are in a pack already.
        """
        settings.check(group.fields)
        columns = []
        for field in group.fields:
            if (rows := self._rows(group, field, settings, least_rows)) is None:
                return None
            columns.append(rows)
        return self._packs(group, sorted(columns, key=lambda rows: rows.field.slot), settings)

    def _packs(
        self, group: Group, columns: list[Rows], settings: Settings
    ) -> Iterator[EncodedPack]:
        attrs = group.encoded_attrs
        for start, stop in _spans(group, columns):
            ids = part_of(group.ids, start, stop)
            encoded, errors = [], []
            for rows in columns:
                with naming_field(rows.field.name):
                    coded, values = self._encode(rows, ids, start, stop)
                    if self._is_job and values is not None:
                        largest, relative, row = row_errors(coded, values)
                        measured = relative if settings.is_conversion else None
                        errors.append(Rounding(id_at(ids, row), largest, measured))
                encoded.append(coded)
            own_attrs = attrs if isinstance(attrs, bytes) else attrs.part(start, stop)
            yield EncodedPack(ids, own_attrs, encoded, group.fields, errors)

    def choice(
        self, group: Group, field: Field, layout: Layout, settings: Settings, is_packed: bool
    ) -> Choice | None:
        """Returns how to encode rows of numbers or arrays, or None if each needs a record."""
        asked = settings.choice(field)
        axes = group.column(field).cutting(0).time_axis, asked.time_axis, layout.time_axis
        if not set(axes) <= {None, 0, -max(len(layout.shape), 1)}:
            return None
        if not self._is_job:
            choice = asked if math.prod(n or 1 for n in layout.shape) <= MAX_ROW_VALUES else None
        elif asked.chunk_frames or not (is_packed or _is_small(layout)):
            choice = None
        elif settings.is_conversion:
            choice = recoding.row_choice(asked, layout, is_packed)
        else:
            choice = asked if _rounds_as_records_do(layout, asked) else None
        # A packed row has a step for each frame, and none for each vector.
        bounds_vectors = choice and choice.relative_error and has_vectors(layout.shape, 0)
        return None if bounds_vectors and is_float(layout.dtype) else choice

    def _rows(self, group: Group, field: Field, settings: Settings, least_rows: int) -> Rows | None:
        column = group.column(field)
        stored = column.encoded_rows()
        if not stored and len(group) < least_rows:
            return None
        layout = stored.layout if stored else None if field.is_string else column.common_layout
        values = None if layout else column.matrix()  # Only reading tells the shape.
        if isinstance(values, Strings):
            return Rows(field, values) if values.sizes.max(initial=0) <= _STRING_BYTES else None
        if stored and field.is_string:
            return Rows(field, stored)
        if values is not None:
            layout = plain_layout(values.shape[1:], values.dtype)
        if layout is None:
            return None
        if (choice := self.choice(group, field, layout, settings, bool(stored))) is None:
            return None
        if values is None:  # Decoding also shows that a copy will decode.
            values = decode_column(stored) if stored else column.matrix()
        if not isinstance(values, np.ndarray):
            return None
        was_rows = stored or layout.relative_error
        if was_rows and recoding.copies_rows(settings.choice(field), layout):
            # Rows from packs with different parameters cannot be copied, but keep their values.
            return Rows(field, stored or encode_again(values, layout))
        return Rows(field, values, choice)

    def _encode(
        self, rows: Rows, ids: RowIds, start: int, stop: int
    ) -> tuple[EncodedRows, Array | None]:
        """Returns one column of a pack, and the arrays that it was encoded from, if any."""
        field, values, choice = rows
        if isinstance(values, EncodedRows):
            return values.part(start, stop), None
        if isinstance(values, Strings):
            return encode_strings(values.part(start, stop)), None
        assert choice
        if choice.codec == "lilcom":
            raise UsageError(
                "lilcom cannot pack rows. Use codec='grid', which gives the same values."
            )
        if (field.name, choice) not in self._encoders:
            self._encoders[field.name, choice] = RowEncoder(choice)
        try:
            return self._encoders[field.name, choice].encode(values[start:stop]), values[start:stop]
        except RowError as error:
            origin = f"row {start + error.row:,}, {quoted(id_at(ids, error.row))}"
            raise UsageError(f"{origin}: {error}") from None


def would_pack(group: Group, settings: Settings) -> bool:
    """Returns whether a conversion would pack these rows, judging by their layouts alone."""
    packer = Packer(is_job=True)
    for field in group.fields:
        layout = group.column(field).common_layout
        if field.is_array and not (layout and packer.choice(group, field, layout, settings, False)):
            return False
    return len(group) >= LEAST_ROWS


def _rounds_as_records_do(layout: Layout, choice: Choice) -> bool:
    """Returns whether such rows get the values and the codec that records would."""
    if choice.uses_grid and not layout.shape and is_float(layout.dtype):
        return False
    return choice.layouts(layout.shape, layout.dtype, 0)[0].codec != LILCOM


def _spans(group: Group, columns: list[Rows]) -> Iterator[tuple[int, int]]:
    """Yields the first row of each pack, and the row after its last."""
    count, row_bytes, strings = len(group), 0, []
    for field, values, _ in columns:
        if isinstance(values, Strings):
            strings.append(values)
        elif not isinstance(values, EncodedRows):
            row_bytes += values[:1].nbytes
        elif not field.is_string:
            row_bytes += values.layout.nbytes
    row_bytes = max(row_bytes, 1)
    most = min(max(_USUAL_ROWS, _LEAST_BYTES // row_bytes), _MOST_ROWS)
    most = max(min(most, _MOST_BYTES // row_bytes, MAX_PACK_SLOTS // len(columns)), 1)
    if count:  # The packs are made equal, so that the last is not left with a few rows.
        most = math.ceil(count / math.ceil(count / most))
    limited = [(column, _MOST_BYTES // len(strings)) for column in strings]
    labels = group.ids, group.encoded_attrs
    limited += [(label, _LABEL_BYTES) for label in labels if isinstance(label, Strings)]
    start = 0
    while start < count:
        stop = min(start + most, count)
        for column, limit in limited:
            fitting = int(column.bounds.searchsorted(column.bounds[start] + limit, "right")) - 1
            stop = min(stop, max(fitting, start + 1))
        yield start, stop
        start = stop
