"""Encodes one value that a function gave, and hands it to the worker's archives."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from featstore.codecs.decoding import Slice
from featstore.codecs.encoding import Encoded, Encoding, as_time_axis
from featstore.codecs.inputs import as_array, stacking_advice
from featstore.codecs.rounding import largest_error
from featstore.codecs.samples import SampleEncoding, is_sample
from featstore.codecs.spool import Spool, spool_pieces
from featstore.errors import FeatstoreWarning, quoted
from featstore.format.dtypes import is_float
from featstore.format.layout import Array
from featstore.jobs.output import JobWriter
from featstore.reading.read import decode_slice


@dataclass
class Storing:
    encoding: Encoding
    time_axis: int = 0
    samples: SampleEncoding = field(default_factory=SampleEncoding)
    _largest_error: float = 0.0  # Once it is half a step, no array needs measuring.

    def settings(self) -> dict[str, Any]:
        fields = {"fields": self.samples.settings()} if self.samples else {}
        return {**self.encoding.settings(), "time_axis": self.time_axis, **fields}

    def store(self, id: str, value: Any, output: JobWriter, attrs: bytes = b"") -> None:
        if is_sample(value):
            self._store_sample(id, value, output, attrs)
            return
        self.samples.check_plain()
        if isinstance(value, Iterator):
            with _spooled(value, self.encoding, self.time_axis, output) as spool:
                output.warn_of_loss(id, None, spool.loss)
                output.add(id, attrs, spool)
                self._measure(None, spool, output)
            return
        values = as_array(value)
        record = self.encoding.encode(values, as_time_axis(self.time_axis, values))
        if advice := stacking_advice(value):
            warnings.warn(f"array {quoted(id)}: {advice}", FeatstoreWarning, stacklevel=2)
        output.warn_of_loss(id, None, record.loss)
        output.add(id, attrs, record)
        self._measure(values, record, output)

    def _store_sample(
        self, id: str, value: Mapping[str, Any], output: JobWriter, attrs: bytes
    ) -> None:
        with ExitStack() as stack:

            def spool(pieces: Iterator[Any], encoding: Encoding, time_axis: int) -> Spool:
                return stack.enter_context(_spooled(pieces, encoding, time_axis, output))

            sample = self.samples.encode(value, self.encoding, self.time_axis, spool)
            for name, record in sample.records():
                output.warn_of_loss(id, name, record.loss)
            output.add_sample(id, attrs, sample)
            for name, record in sample.records():
                self._measure(sample.arrays.get(name), record, output)

    def _measure(self, values: Array | None, record: Encoded | Spool, output: JobWriter) -> None:
        if isinstance(record, Spool):
            error = record.largest_error
        else:
            assert values is not None
            error = _largest_error(values, record, self._largest_error)
        self._largest_error = max(self._largest_error, error)
        output.report.note_error(None, self._largest_error, None)


def _spooled(pieces: Iterator[Any], encoding: Encoding, time_axis: int, output: JobWriter) -> Spool:
    return spool_pieces(pieces, encoding, time_axis, output.spool_folder, _largest_error)


def _largest_error(values: Array, record: Encoded, known: float) -> float:
    """The most that the record changes one of these values by, or `known` if that is more."""
    layout = record.layout
    if layout.codec.has_step:
        return largest_error(values, layout.tick_power, known)
    # The grid codec rounds a 0-d array, and then keeps the result lossless.
    is_scalar = not values.ndim and is_float(values.dtype) and np.isfinite(values)
    if not (layout.is_rounded or is_scalar):
        return known
    got = decode_slice(Slice("", layout, 0, layout.frames, record.chunks))
    return max(known, float(np.abs(got - values).max()))
