"""The pipeline for packed rows. Each step is a few calls on whole columns."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from featstore.archive.fetch import RECOVER
from featstore.codecs.rows.coding import can_cast, decode_rows
from featstore.codecs.rows.slots import damaged_slots
from featstore.codecs.rows.strings import decode_string, is_as_is
from featstore.errors import CorruptError, UsageError, WrongKindError
from featstore.format.blocks import CHECKSUM_SIZE
from featstore.format.dtypes import DType
from featstore.format.layout import Array
from featstore.format.pack import STRING_CODEC
from featstore.reading.files import Kind, OpenFile
from featstore.reading.pipeline import Failures, Measures
from featstore.reading.requests import Ends, Form, Requests
from featstore.reading.rows import RowFetch
from featstore.storage.source import Source

_FAR = 2**62


class RowPipeline:
    """The pipelines of several fields share a fetch, and only the first `drives` it."""

    def __init__(self, requests: Requests, fetch: RowFetch, drives: bool) -> None:
        assert requests.rows
        self._requests, self._rows, self._fetch, self._drives = (
            requests,
            requests.rows,
            fetch,
            drives,
        )
        self._slot = requests.field.slot if requests.field else 0
        self._columns, self._column_of = self._rows.columns[self._slot]
        self._layouts = [column.layout for column in self._columns]
        self._is_string = self._layouts[0].codec.number == STRING_CODEC
        self._slots = fetch.slots(self._slot)
        self._frames = np.array([layout.frames for layout in self._layouts])[self._column_of]
        self._starts, self._lengths = np.zeros_like(self._frames), self._frames
        self._is_sliced = bool(requests.starts or requests.stops)
        if self._is_sliced:
            self._starts = _clipped(requests.starts, 0, self._frames)
            self._lengths = np.maximum(
                _clipped(requests.stops, _FAR, self._frames) - self._starts, 0
            )
        self._failures: Failures = {}
        self._strings: dict[int, bytes] | None = None

    def begin(self, file: int, opened: OpenFile) -> None:
        if opened.kind is not Kind.ARCHIVE:
            raise WrongKindError(
                f"{opened.source.location}: the archive was replaced by a {opened.kind.value}."
            )
        self._strings = None
        if self._drives:
            self._fetch.begin(file)
        if self._is_sliced and not all(layout.shape for layout in self._layouts):
            self._refuse_scalars(file)

    def read(self, file: int, source: Source, must_wait: bool) -> bool:
        return self._drives and self._fetch.read(file, source, must_wait)

    def wanted(self, file: int) -> list[tuple[int, int]]:
        return self._fetch.wanted(file) if self._drives else []

    def feed(self, file: int, answers: Sequence[bytes]) -> None:
        if self._drives:
            self._fetch.feed(file, answers)

    def take_failures(self) -> Failures:
        failures, self._failures = self._failures, {}
        return failures

    def can_cast(self, dtype: DType, to: DType) -> bool:
        return can_cast(dtype, to)

    def measure(self) -> Measures:
        numbers: dict[Form, int] = {}
        of_column = [numbers.setdefault(Form.of(one), len(numbers)) for one in self._layouts]
        lengths = self._lengths
        if self._is_string:
            strings, lengths = self._read_strings(), np.zeros_like(lengths)
            lengths[list(strings)] = list(map(len, strings.values()))
        form_of = np.array(of_column)[self._column_of]
        return Measures(lengths, list(numbers), form_of)

    def decode_joined(self, joined: Array, items: Sequence[int]) -> None:
        if self._is_string:
            joined[:] = np.frombuffer(
                b"".join(map(self._read_strings().__getitem__, items)), np.uint8
            )
            return
        chosen = _as_numbers(items)
        lengths = self._lengths[chosen]
        self._place(chosen, joined, np.cumsum(lengths) - lengths)

    def decode(
        self,
        batch: Array | None,
        rows: Sequence[int],
        padding: Array | None,
        apart: dict[int, Array],
        cast_to: DType | None = None,
    ) -> None:
        if batch is not None and len(rows):
            items = _as_numbers(rows)
            numbers = np.flatnonzero(items >= 0)
            items = items[numbers]
            batch[numbers[self._lengths[items] < batch.shape[1]]] = padding
            frames = batch.reshape(len(batch) * batch.shape[1], *batch.shape[2:])
            self._place(items, frames, numbers * batch.shape[1])
        if self._is_string:
            for item, out in apart.items():
                out[:] = np.frombuffer(self._read_strings()[item], np.uint8)
            return
        for items, values in self._decoded(_as_numbers(list(apart)), cast_to):
            for item, frames in zip(items.tolist(), values, strict=True):
                start = self._starts[item]
                apart[item][...] = frames[start : start + self._lengths[item]]

    def _place(self, items: Array, frames: Array, firsts: Array) -> None:
        """Each item's frames go to `frames`, from its place in `firsts` on."""
        if not self._is_sliced:
            self._decode(items, frames, firsts * math.prod(frames.shape[1:]))
            return
        first_of = np.zeros_like(self._frames)
        first_of[items] = firsts
        for some, values in self._decoded(items, frames.dtype):
            lengths = self._lengths[some]
            rows = np.arange(len(some)).repeat(lengths)
            steps = np.arange(len(rows)) - (np.cumsum(lengths) - lengths)[rows]
            frames[first_of[some][rows] + steps] = values[rows, self._starts[some][rows] + steps]

    def _decoded(self, items: Array, dtype: DType | None) -> Iterator[tuple[Array, Array]]:
        """Whole rows, one array for each shape. They have their own dtype unless one is given."""
        kinds = [(layout.frames, layout.frame_shape, layout.dtype) for layout in self._layouts]
        for kind in set(kinds) if len(items) else ():
            is_kind = np.array([other == kind for other in kinds])
            if len(some := items[is_kind[self._column_of[items]]]):
                values = np.empty(
                    (len(some), kind[0], *kind[1]), kind[2] if dtype is None else dtype
                )
                self._decode(some, values, np.arange(len(some)) * values[0].size)
                yield some, values

    def _decode(self, items: Array, out: Array, places: Array) -> None:
        starts, sizes, _ = columns = [column[items] for column in self._slots]
        damaged, column_of = self._check(items, columns), self._column_of[items]
        decoders = [decoder for column in self._columns if (decoder := column.decoder)]
        if len(decoders) < len(self._columns):
            is_sound = np.array([column.decoder is not None for column in self._columns])
            for at in np.flatnonzero(~is_sound[column_of]).tolist():
                self._fail(int(items[at]), "is in a malformed pack")
                damaged.append(at)
            column_of = (np.cumsum(is_sound) - 1)[column_of]
        if damaged:
            kept = items, column_of, starts, sizes, places
            items, column_of, starts, sizes, places = (np.delete(one, damaged) for one in kept)
        buffer = self._fetch.buffer
        for failed in decode_rows(decoders, column_of, buffer, starts, sizes, out, places):
            self._fail(int(items[failed]), "is malformed")

    def _check(self, items: Array, columns: Sequence[Array]) -> list[int]:
        starts, sizes, offsets = columns
        damaged = damaged_slots(self._fetch.buffer, starts, sizes, offsets, self._rows.seals[items])
        for at in damaged:
            is_whole = self._fetch.has_arrived(starts[at] + sizes[at] + CHECKSUM_SIZE)
            self._fail(int(items[at]), "is damaged" if is_whole else "is past the end of the file")
        return damaged

    def _read_strings(self) -> dict[int, bytes]:
        """One that has failed is empty."""
        if self._strings is None:
            items = self._rows.order
            starts, sizes, _ = columns = [column[items] for column in self._slots]
            sizes[self._check(items, columns)] = 0
            spans = map(slice, starts.tolist(), (starts + sizes).tolist())
            contents = map(bytes, map(self._fetch.buffer.data.__getitem__, spans))
            self._strings = dict(zip(items.tolist(), contents, strict=True))
            parameters = [column.parameters for column in self._columns]
            is_coded = np.array([not is_as_is(own) for own in parameters])
            for item in items[is_coded[self._column_of[items]]].tolist():
                try:
                    self._strings[item] = decode_string(
                        parameters[self._column_of[item]], self._strings[item]
                    )
                except CorruptError:
                    self._fail(item, "is malformed")
        return self._strings

    def _refuse_scalars(self, file: int) -> None:
        rows, requests = self._rows, self._requests
        for item in rows.order[rows.file_of[rows.order] == file].tolist():
            start, stop = requests.ends(item)
            if not self._layouts[self._column_of[item]].shape and (start or stop is not None):
                message = f"{requests.place(item)}: a 0-d array has no time axis to slice."
                self._failures[item] = UsageError(message)

    def _fail(self, item: int, cause: str) -> None:
        message = f"{self._requests.place(item)}: its row at byte {self._slots[2][item]:,} {cause}."
        self._failures.setdefault(item, CorruptError(f"{message} {RECOVER}"))


def _as_numbers(items: Sequence[int]) -> Array:
    if isinstance(items, range):
        return np.arange(items.start, items.stop, items.step)
    return np.asarray(items, np.int64)


def _clipped(ends: Ends, default: int, frames: Array) -> Array:
    """By NumPy's rule for one end of a slice."""
    given = np.array([default if end is None else end for end in ends] if ends else default)
    clipped: Array = np.where(given < 0, np.maximum(given + frames, 0), np.minimum(given, frames))
    return clipped
