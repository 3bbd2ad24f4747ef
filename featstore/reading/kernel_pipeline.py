"""The read engine. The kernel fetches, checks and decodes, and Python only explains failures."""

import os
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NoReturn, cast

from featstore.archive.fetch import RECOVER
from featstore.codecs.chunks import find_codec
from featstore.codecs.decoding import Slice, decoding_error, hand_to_kernel
from featstore.errors import CorruptError, FeatstoreError, UsageError, detached, storage_error
from featstore.format import zstd
from featstore.format.dtypes import DType, code_of, dtype_of
from featstore.format.layout import Arithmetic, Array, Layout
from featstore.format.pack import parse_row_key
from featstore.format.record import error_of
from featstore.native import kernel
from featstore.reading.fetching import Failures, Fetching
from featstore.reading.files import Kind, OpenFile
from featstore.reading.requests import FieldRead, Form, Measures, Requests
from featstore.sources.lhotse.bare import arithmetic_of
from featstore.storage.handles import HandleCache
from featstore.storage.source import ByteRange, Plan, Source, run_plan

Items = Sequence[int] | Array
_ROW_FAULTS = {
    "damaged": "is damaged",
    "cut": "is past the end of the file",
    "malformed": "is malformed",
}


class ItemsFailed(Exception):
    """Items failed after they were fetched, so whatever was made of the fetch is void.

    They have since been fetched again, or are in `Pipeline.errors`. `read` catches this.
    """


class Pipeline(Fetching):
    """Fetches some fields of records and packed rows. It then decodes one field at a time."""

    number = 0  # of the field that is being decoded
    plans_in_python = False  # also for archives, since the kernel cannot parse the key of a row

    def __init__(
        self, requests: Requests, fields: Sequence[FieldRead], handles: HandleCache, threads: int
    ) -> None:
        self.handles, self._fields, self._options = handles, fields, (fields, threads)
        if requests.fingerprints is None and not requests.rows and _has_row_key(requests.keys):
            self.plans_in_python = True
        self.start(requests)
        if self.failures:
            self.settle()

    # Fetching

    def start(self, requests: Requests) -> None:
        self._kernel = kernel.native.Fetch(
            requests.file_of, requests.keys, requests.fingerprints, requests.rows, *self._options
        )
        self._adopted: dict[int, list[Slice]] = {}  # what Python has fetched, by item and field
        Fetching.start(self, requests)

    def read(self, file: int, opened: OpenFile, begins: bool, must_wait: bool) -> bool:
        source = opened.source
        size = source.size if begins else None
        if opened.is_archive and not self.plans_in_python:
            return self._kernel.read(file, source.fd, must_wait, size, False)
        if not self._is_for_kernel(opened):
            return super().read(file, opened, begins, must_wait)
        if not (is_waiting := self._kernel.read(file, source.fd, must_wait, size, True)):
            self._choose_arithmetic(file, source)
        return is_waiting

    def plan_file(self, file: int, opened: OpenFile) -> Plan[None]:
        if not self._is_for_kernel(opened):
            return (yield from super().plan_file(file, opened))
        self._kernel.begin(file, opened.source.size, not opened.is_archive)
        while ranges := self._kernel.wanted(file):
            self._kernel.feed(file, (yield list(map(ByteRange._make, ranges))))
        if not opened.is_archive:
            self._choose_arithmetic(file, opened.source)

    def plan_item(self, opened: OpenFile, item: int) -> Plan[None]:
        slices = []
        for number, field in enumerate(self._fields):
            slices.append((yield from opened.fetch(self.requests.for_field(*field[:3]), item)))
            hand_to_kernel(self._kernel, number, item, slices[number])
        self._adopted[item] = slices

    def collect_failures(self) -> None:
        """An item that has failed in several fields gets the error of the first."""
        for number, item, error_number, evidence in self._kernel.take_failures():
            if item not in self.failures:
                self.failures[item] = self._explain(number, item, error_number, evidence)

    # Decoding

    def confirm(self) -> None:
        """Raises `ItemsFailed` if damage has been found. Call it after decoding into a batch."""
        self.collect_failures()
        if self.failures:
            self.settle()
            raise ItemsFailed

    def reject(self, failures: Failures) -> NoReturn:
        """Fails items that are intact, but cannot be part of the result."""
        self.errors |= failures
        raise ItemsFailed

    def measure(self) -> Measures:
        lengths, forms, form_of = self._kernel.measure(self.number)
        return Measures(lengths, list(map(_as_form, forms)), form_of)

    def values(
        self, items: Items | None, dtype: DType | None, as_bytes: bool, is_pooled: bool
    ) -> list[Any]:
        """Returns an array for each of these items or for all, with its axes as they were written.

        It has `dtype` if the kernel can cast to that. With `as_bytes`, a run of uint8 is returned
        as bytes. Arrays that are pooled share memory, which is reused once all are dropped.
        Unlike the other steps, it needs no `confirm`.
        """
        code = 0 if dtype is None else code_of(dtype)
        values = self._kernel.values(
            self.number, items, code, as_bytes, is_pooled, dtype_of, zstd.decompress_many
        )
        if values is None:
            self.confirm()
            raise ItemsFailed
        return values

    def decode_joined(self, joined: Array, items: Items | None = None) -> None:
        """Decodes the items end to end. `joined` has their dtype, or one that `can_cast` allows."""
        code = code_of(joined.dtype)
        self._kernel.decode_joined(self.number, joined, items, code, zstd.decompress_many)

    def decode_padded(self, batch: Array, rows: Items, padding: Array, pads_left: bool) -> None:
        """Decodes and pads item `rows[n]` into row n of `batch`. For -1, the row is left alone."""
        fill, code = padding.tobytes(), code_of(batch.dtype)
        self._kernel.decode_padded(
            self.number, batch, rows, fill, pads_left, code, zstd.decompress_many
        )

    def checked_slices(self) -> list[Slice | FeatstoreError]:
        """Returns each record's chunks, verified but not decoded, or its error."""
        if items := range(len(self.requests.keys)):
            self._kernel.check(self.number)
        self.confirm()
        return [self.errors.get(item) or self._slice_of(item) for item in items]

    def stored_rows(self) -> bytes:
        """Returns the checked bytes of packed rows, undecoded and end to end."""
        return self._kernel.stored_rows(self.number)

    def layout_of(self, item: int) -> Layout | None:
        fields = self._kernel.layout_of(self.number, item)
        return fields and _as_layout(tuple(fields[0]), fields[1:])

    def _slice_of(self, item: int) -> Slice:
        if item in self._adopted:
            return self._adopted[item][self.number]
        fields, start, stop, chunks = self._kernel.slice_of(self.number, item)
        origin = self.requests.origin(item, self._fields[self.number].field)
        return Slice(origin, _as_layout(tuple(fields[0]), fields[1:]), start, stop, chunks)

    def _is_for_kernel(self, opened: OpenFile) -> bool:
        is_bare = opened.kind is Kind.BARE and not self.requests.rows
        return (opened.is_archive or is_bare) and not self.plans_in_python

    def _choose_arithmetic(self, file: int, source: Source) -> None:
        """A bare archive does not record which floating-point arithmetic encoded it."""
        chunks = partial(self._kernel.unstable_chunks, file)
        self._kernel.set_arithmetic(file, arithmetic_of(source, chunks))

    def _explain(
        self, number: int, item: int, error_number: int, evidence: str | list[tuple[int, bytes]]
    ) -> FeatstoreError:
        """Makes a failure's error. For a record, it checks the bytes that the kernel read again."""
        requests = self.requests.for_field(*self._fields[number][:3])
        if error_number:
            cause = OSError(error_number, os.strerror(error_number))
            return storage_error(requests.origin(item), "read it", cause)
        if isinstance(evidence, str):
            return _row_error(requests, item, evidence)

        def recall(offset: int, size: int) -> bytes:
            covering = (data[offset - at :][:size] for at, data in evidence if at <= offset)
            return max(covering, key=len, default=b"")

        try:
            if item in self._adopted:
                return decoding_error(self._adopted[item][number])
            opened = self.opened[requests.file_of[item]]
            return decoding_error(run_plan(opened.fetch(requests, item), recall))
        except FeatstoreError as error:
            return detached(error)


def _has_row_key(keys: list[Any]) -> bool:
    try:
        if ",0" not in "".join(keys):
            return False
    except TypeError:
        pass  # The planners refuse a key that is not text.
    return any(parse_row_key(key) is not None for key in keys)


def _row_error(requests: Requests, item: int, fault: str) -> FeatstoreError:
    assert requests.rows
    origin, offset = requests.origin(item), requests.rows.bounds[item, requests.field.slot]
    if fault == "scalar":
        return UsageError(f"{origin}: a 0-d array has no time axis to slice.")
    return CorruptError(f"{origin}: its row at byte {offset:,} {_ROW_FAULTS[fault]}. {RECOVER}")


@lru_cache(1024)
def _as_layout(shape: tuple[int, ...], fields: tuple[int, ...]) -> Layout:
    dtype, time_axis, chunk_frames, codec, tick_power, arithmetic, error = fields
    coding: Any = find_codec(codec), tick_power, Arithmetic(arithmetic), error_of(error)
    return Layout(shape, cast(DType, dtype_of(dtype)), time_axis, chunk_frames, *coding)


@lru_cache(1024)
def _as_form(fields: tuple[int, tuple[int, ...], int, bool, bool]) -> Form:
    return Form(cast(DType, dtype_of(fields[0])), *fields[1:])
