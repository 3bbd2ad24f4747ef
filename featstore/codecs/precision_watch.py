"""Decides which of a writer's arrays get a precision check, so that checks stay cheap.

A check costs as much as writing a small array, so not every one can have it. Costs are estimated,
not timed: the same calls then give the same warning. Their unit is the time to encode one value.
"""

from collections.abc import Hashable
from typing import Any

from featstore.codecs.encoding import Encoded, time_first
from featstore.codecs.precision import (
    SCREENED_FRAMES,
    as_table,
    doubtful_columns,
    precision_advice,
    screening_fall,
    usual_step,
)
from featstore.codecs.precision_relative import relative_advice
from featstore.codecs.rows.coding import EncodedRows
from featstore.codecs.spool import Spool
from featstore.format.layout import Array

_WRITE_COST = 10_000  # beside that of the values
_SCREEN_COST = 3_000
_STEPS_COST = 3_000
_ADVICE_COST = 80_000
_ROUTINE_SHARE = 50  # Routine checks may take one part in so many of the writing.
_ROUTINE_START = 150_000
_NOVEL_SHARE = 200
_NOVEL_START = 1_500_000
_MAX_KINDS = 4096


class PrecisionWatch:
    """Gives advice at most once. Threads may share one: a race only adds or drops a check."""

    def __init__(self) -> None:
        self._has_advised = False
        self._kinds: set[Hashable] = set()
        self._written = 0
        # How much must have been written before the next check of each sort is paid for.
        self._routine_due = -_ROUTINE_START * _ROUTINE_SHARE
        self._novel_due = -_NOVEL_START * _NOVEL_SHARE

    def rows_advice(self, rows: Array, coded: EncodedRows) -> str | None:
        """The rows of a pack are judged together, as the frames of one array."""
        frames = rows.reshape(-1, *rows.shape[2:]) if rows.ndim > 2 else rows
        chunks: Any = [coded.data]
        return self.advice(frames, Encoded(coded.layout._replace(shape=frames.shape), chunks))

    def advice(self, values: Array, record: Encoded | Spool, by_column: bool = True) -> str | None:
        """`values` are those that were encoded. A spool brings a sample of its own."""
        shape, _, axis, _, codec, tick_power, _, error = record.layout
        if self._has_advised or not (codec.has_step or (error and by_column)):
            return None
        if isinstance(record, Spool):
            size, stored = record.layout.nbytes // 4, sum(record.sizes)
        else:
            size, stored = values.size, sum(map(len, record.chunks))
        self._written += _WRITE_COST + size
        # An array that loses much to rounding compresses better, so it seldom passes for a kind
        # that has been checked.
        kind = size // shape[axis], tick_power, error, 8 * stored // size
        is_novel = kind not in self._kinds and self._written >= self._novel_due
        if not is_novel and self._written < self._routine_due:
            return None

        if isinstance(record, Spool):
            frames, spacing = record.sample, record.sample_spacing
        else:
            frames, spacing = time_first(values, axis), 1
        table = as_table(frames)
        screen = _SCREEN_COST + min(size, SCREENED_FRAMES * size // len(table)) // 2
        if error:  # The frames' steps must be worked out first.
            screen += _STEPS_COST + min(size, SCREENED_FRAMES * size // len(frames))
        if is_novel:
            self._novel_due += _NOVEL_SHARE * (_ADVICE_COST + screen)
            if len(self._kinds) < _MAX_KINDS:
                self._kinds.add(kind)
        else:
            self._routine_due += _ROUTINE_SHARE * screen
            fall = usual_step(frames, error) if error else screening_fall(tick_power)
            if len(table) >= SCREENED_FRAMES and not len(doubtful_columns(table, fall)):
                return None
            self._routine_due += _ROUTINE_SHARE * (_ADVICE_COST + screen)
        if error:
            advice = relative_advice(frames, error, spacing)
        else:
            advice = precision_advice(frames, tick_power, spacing, by_column)
        self._has_advised |= advice is not None
        return advice
