"""`Pipeline`, which has the kernel check and decode what was fetched."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NoReturn, cast

from featstore.codecs.chunks import find_codec
from featstore.codecs.decoding import Slice
from featstore.errors import FeatstoreError
from featstore.format import zstd
from featstore.format.dtypes import DType, code_of, dtype_of
from featstore.format.layout import Arithmetic, Array, Layout
from featstore.format.record import error_of
from featstore.reading.fetching import Failures, Fetching
from featstore.reading.requests import Form, Measures

Items = Sequence[int] | Array


class ItemsFailed(Exception):
    """Items failed after they were fetched, so whatever was made of the fetch is void.

    They have since been fetched again, or are in `Pipeline.errors`. `read` catches this.
    """


class Pipeline(Fetching):
    """A fetch of some fields of records and packed rows, which decodes one field at a time."""

    number = 0  # of the field that is being decoded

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
        if item in self.results:
            piece: Slice = self.results[item][self.number]
            return piece
        fields, start, stop, chunks = self._kernel.slice_of(self.number, item)
        origin = self.requests.origin(item, self._fields[self.number].field)
        return Slice(origin, _as_layout(tuple(fields[0]), fields[1:]), start, stop, chunks)


@lru_cache(1024)
def _as_layout(shape: tuple[int, ...], fields: tuple[int, ...]) -> Layout:
    dtype, time_axis, chunk_frames, codec, tick_power, arithmetic, error = fields
    coding: Any = find_codec(codec), tick_power, Arithmetic(arithmetic), error_of(error)
    return Layout(shape, cast(DType, dtype_of(dtype)), time_axis, chunk_frames, *coding)


@lru_cache(1024)
def _as_form(fields: tuple[int, tuple[int, ...], int, bool, bool]) -> Form:
    return Form(cast(DType, dtype_of(fields[0])), *fields[1:])
