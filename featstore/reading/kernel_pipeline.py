"""The pipeline on the kernel, with nothing in Python for an item unless it fails."""

import os
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

from featstore.codecs.decoding import Slice, decoding_error, hand_to_kernel
from featstore.codecs.table import find_codec
from featstore.errors import FeatstoreError, detached, storage_error
from featstore.format import zstd
from featstore.format.dtypes import DType, code_of, dtype_of
from featstore.format.layout import Arithmetic, Array, Layout
from featstore.format.record import error_of
from featstore.native import kernel
from featstore.reading.files import Kind, OpenFile
from featstore.reading.pipeline import Failures, Measures
from featstore.reading.plans import Plans
from featstore.reading.requests import Form, Requests
from featstore.sources.lhotse.bare import arithmetic_of
from featstore.storage.source import Source, run_plan


class KernelPipeline:
    def __init__(self, requests: Requests, threads: int) -> None:
        self._requests = requests
        slot = requests.field.slot if requests.field else None
        self._kernel = kernel.native.Pipeline(*requests[1:6], slot, threads)
        self._files: dict[int, OpenFile] = {}
        self._adopted: dict[int, Slice] = {}
        self._plain: dict[int, Slice] = {}  # those that came as values, and need no decoding
        self._failures: Failures = {}

    def begin(self, file: int, opened: OpenFile) -> None:
        self._files[file] = opened
        if opened.kind is not Kind.HDF5:
            self._kernel.begin(file, opened.source.size, opened.kind is Kind.BARE)
            return
        for item in (item for item, at in enumerate(self._requests.file_of) if at == file):
            try:
                self.adopt(item, run_plan(opened.fetch(self._requests, item), opened.source.read))
            except FeatstoreError as error:
                self._failures[item] = detached(error)

    def read(self, file: int, source: Source, must_wait: bool) -> bool:
        if self._files[file].kind is Kind.HDF5:
            return False
        return self._kernel.read(file, source.fd, must_wait) or self._settle(file, source)

    @staticmethod
    def read_together(fields: Sequence["KernelPipeline"], file: int, source: Source) -> None:
        """Before each one's `read`, so that a sample's cached fields cost one system call."""
        if fields[0]._files[file].kind is not Kind.HDF5:
            kernel.native.Pipeline.read_together([one._kernel for one in fields], file, source.fd)

    def wanted(self, file: int) -> list[tuple[int, int]]:
        return self._kernel.wanted(file)

    def feed(self, file: int, answers: Sequence[bytes]) -> None:
        self._kernel.feed(file, answers)
        if self._files[file].kind is Kind.BARE and not self.wanted(file):
            self._settle(file, self._files[file].source)

    def take_failures(self) -> Failures:
        failures, self._failures = self._failures, {}
        for item, error_number, pieces in self._kernel.take_failures():
            failures[item] = self._explain(item, error_number, pieces)
        return failures

    def adopt(self, item: int, piece: Slice) -> None:
        """Takes a slice that another reader has fetched."""
        self._adopted[item] = piece
        self._plain.pop(item, None)
        if piece.values is None:
            hand_to_kernel(self._kernel, item, piece)
        else:
            self._plain[item] = piece

    def can_cast(self, dtype: DType, to: DType) -> bool:
        return not self._plain and kernel.native.can_cast(code_of(dtype), code_of(to))

    def check(self) -> None:
        """Tests the checksums now. Otherwise decoding does."""
        self._kernel.check()

    def slice_of(self, item: int) -> Slice:
        if item in self._adopted:
            return self._adopted[item]
        fields, start, stop, chunks = self._kernel.slice_of(item)
        return Slice(
            self._requests.place(item), _as_layout(*fields[1:], *fields[0]), start, stop, chunks
        )

    def measure(self) -> Measures:
        lengths, forms, form_of = self._kernel.measure()
        measures = Measures(lengths, list(map(_as_form, forms)), form_of)
        return _add_measures(measures, self._plain) if self._plain else measures

    def decode_joined(self, joined: Array, items: Sequence[int]) -> None:
        self._kernel.decode_joined(joined, items, code_of(joined.dtype), zstd.decompress_many)

    def decode(
        self,
        batch: Array | None,
        rows: Sequence[int],
        padding: Array | None,
        apart: dict[int, Array],
        cast_to: DType | None = None,
    ) -> None:
        if plain := self._plain:
            for item, out in (apart | _place_in_rows(plain, batch, rows, padding)).items():
                if item in plain:
                    out[...] = plain[item].values
            rows = [-1 if item in plain else item for item in rows]
            apart = {item: out for item, out in apart.items() if item not in plain}
        pad_value = b"" if padding is None else padding.tobytes()
        dtype = cast_to if batch is None else batch.dtype
        code = 0 if dtype is None else code_of(dtype)
        self._kernel.decode(batch, rows, pad_value, apart, code, zstd.decompress_many)

    def _settle(self, file: int, source: Source) -> bool:
        if self._files[file].kind is Kind.BARE:
            chunks = partial(self._kernel.unstable_chunks, file)
            self._kernel.set_arithmetic(file, arithmetic_of(source, chunks))
        return False

    def _explain(
        self, item: int, error_number: int, pieces: list[tuple[int, bytes]]
    ) -> FeatstoreError:
        """The kernel gives no cause, so the bytes that it has read are checked again here."""

        def recall(offset: int, size: int) -> bytes:
            covering = (data[offset - at :][:size] for at, data in pieces if at <= offset)
            return max(covering, key=len, default=b"")

        requests = self._requests
        if error_number:
            cause = OSError(error_number, os.strerror(error_number))
            return storage_error(requests.place(item), "read it", cause)
        try:
            if (piece := self._adopted.get(item)) is None:
                piece = run_plan(self._files[requests.file_of[item]].fetch(requests, item), recall)
        except FeatstoreError as error:
            return detached(error)
        return decoding_error(piece)


class RowKeyPipeline(KernelPipeline):
    """For reads by key that include packed rows, whose keys the kernel cannot plan from."""

    def __init__(self, requests: Requests) -> None:
        super().__init__(requests, 1)
        self._plans = Plans(requests, OpenFile.fetch)

    def begin(self, file: int, opened: OpenFile) -> None:
        self._plans.begin(file, opened)

    def read(self, file: int, source: Source, must_wait: bool) -> bool:
        return self._plans.read(file, source, must_wait)

    def wanted(self, file: int) -> list[tuple[int, int]]:
        return list(self._plans.wanted(file))

    def feed(self, file: int, answers: Sequence[bytes]) -> None:
        self._plans.feed(file, answers)

    def take_failures(self) -> Failures:
        """Every fetch ends with this call, so it also takes over what has arrived."""
        while self._plans.results:
            self.adopt(*self._plans.results.popitem())
        return self._plans.take_failures() | super().take_failures()


def _add_measures(measures: Measures, slices: dict[int, Slice]) -> Measures:
    numbers = {form: number for number, form in enumerate(measures.forms)}
    for item, piece in slices.items():
        measures.lengths[item] = piece.stop - piece.start
        measures.form_of[item] = numbers.setdefault(Form.of(piece.layout), len(numbers))
    return measures._replace(forms=list(numbers))


def _place_in_rows(
    slices: dict[int, Slice], batch: Array | None, rows: Sequence[int], padding: Array | None
) -> dict[int, Array]:
    """Pads the rows of these slices, and returns the parts that are left for their values."""
    outs = {}
    for number, item in enumerate(rows):
        if batch is not None and (piece := slices.get(item)):
            outs[item] = batch[number, : piece.stop - piece.start]
            batch[number, piece.stop - piece.start :] = padding
    return outs


def _known(code: int) -> DType:
    dtype = dtype_of(code)
    assert dtype is not None  # The kernel has the same table.
    return dtype


@lru_cache(1024)
def _as_layout(
    dtype: int,
    time_axis: int,
    chunk_frames: int,
    codec: int,
    tick_power: int,
    arithmetic: int,
    error: int,
    *shape: int,
) -> Layout:
    coding: Any = find_codec(codec), tick_power, Arithmetic(arithmetic), error_of(error)
    return Layout(shape, _known(dtype), time_axis, chunk_frames, *coding)


@lru_cache(1024)
def _as_form(fields: tuple[int, tuple[int, ...], int, bool, bool]) -> Form:
    return Form(_known(fields[0]), *fields[1:])
