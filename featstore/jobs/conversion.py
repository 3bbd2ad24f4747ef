"""Converts one item: copies or encodes it, then reads it back and compares."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from featstore.archive.fetch import fetch_record
from featstore.codecs.decoding import Slice, decode_slice
from featstore.codecs.encoding import DEFAULT_TICK_POWER, Encoded, Encoding, as_time_axis
from featstore.codecs.lilcom import on_grid
from featstore.codecs.spool import Spool, spool_pieces
from featstore.errors import CorruptError, FeatstoreError, StorageError
from featstore.format.keys import parse_key
from featstore.format.layout import Array, Codec, Layout
from featstore.format.text import encode_attrs
from featstore.jobs import worker
from featstore.jobs.output import Output
from featstore.legacy.items import Item
from featstore.storage.location import Location
from featstore.storage.source import open_source, run_plan

PIECE_BYTES = 2**23
_TASK_ITEMS = 256

# Pieces of an array, each with its first frame. Calling it again starts over.
Pieces = Callable[[], Iterator[tuple[Slice, Array]]]


@dataclass
class Conversion(worker.Work):
    tick_power: int | None = None  # None changes no value
    uses_thread_pools = False

    def __post_init__(self) -> None:
        codec = "lossless" if self.tick_power is None else "auto"
        self._encoding = Encoding(
            codec, DEFAULT_TICK_POWER if self.tick_power is None else self.tick_power
        )
        self.tick_power = None if self.tick_power is None else self._encoding.tick_power

    def tasks(self, items: Iterator[worker.Item]) -> Iterator[worker.Task]:
        task, size = [], 0
        for id, item in items:
            task.append((id, item))
            size += PIECE_BYTES // 16 if item.nbytes is None else item.nbytes
            if len(task) == _TASK_ITEMS or size >= PIECE_BYTES:
                yield task
                task, size = [], 0
        if task:
            yield task

    def run(self, task: worker.Task, output: Output) -> None:
        for id, item in task:
            with worker.costing_only(id, output), ExitStack() as stack:
                self._convert(item, output, stack)

    def _convert(self, item: Item, output: Output, stack: ExitStack) -> None:
        attrs = encode_attrs(item.attrs)
        is_large = (item.nbytes or 0) > 2 * PIECE_BYTES and item.time_axis is None
        first = item.fetch(0, 0) if is_large else item.fetch(None, None)
        layout, record = first.layout, None
        if is_large and 0 in layout.shape:  # A manifest's shape was wrong.
            is_large = False
        if is_large:
            pieces: Pieces = partial(fetch_pieces, item, layout)
            time_axis = layout.time_axis
        else:
            values = decode_slice(first)
            pieces = partial(iter, [(first, values)])
            given = layout.time_axis if item.time_axis is None else item.time_axis
            time_axis = as_time_axis(given, values)
        keeps_chunks = self.tick_power is None or layout.dtype.kind != "f"
        is_copy = keeps_chunks and first.values is None and time_axis == layout.time_axis
        is_copy = is_copy and 0 not in layout.shape

        if is_copy and not is_large:
            record = Encoded(layout, first.chunks)
        elif not is_large:
            record = self._encoding_of(item).encode(values, time_axis)
            output.watch_precision(item.id, values, record)
        stored = record or stack.enter_context(self._spool(item, layout, pieces, is_copy, output))
        is_rounded = not is_copy and stored.layout.codec == Codec.LILCOM
        check = partial(
            _read_back, item.origin, stored.layout, pieces, is_rounded, is_large, output
        )
        output.add(item.id, attrs, stored, check)

    def _encoding_of(self, item: Item) -> Encoding:
        if item.chunk_frames is None or self.tick_power is None:
            return self._encoding
        return replace(self._encoding, chunk_frames=item.chunk_frames)

    def _spool(
        self, item: Item, layout: Layout, pieces: Pieces, is_copy: bool, output: Output
    ) -> Spool:
        if not is_copy:
            arrays = (values for _, values in pieces())
            spool = spool_pieces(
                arrays, self._encoding_of(item), layout.time_axis, output.spool_folder
            )
            output.watch_precision(item.id, spool.sample, spool)
            return spool
        spool = Spool(layout, output.spool_folder)
        for piece, _ in pieces():
            for chunk in piece.chunks:
                spool.append(chunk)
        return spool


def fetch_pieces(item: Item, layout: Layout) -> Iterator[tuple[Slice, Array]]:
    """Cuts between the source's chunks, so that each is fetched once."""
    chunk_bytes = layout.chunk_frames * math.prod(layout.frame_shape) * layout.dtype.itemsize
    step = layout.chunk_frames * max(1, PIECE_BYTES // chunk_bytes)
    for start in range(0, layout.frames, step):
        try:
            piece = item.fetch(start, start + step)
        except StorageError as error:  # It is the source that failed, not the destination.
            raise FeatstoreError(str(error)) from None
        yield piece, decode_slice(piece)


def _read_back(
    origin: str,
    layout: Layout,
    pieces: Pieces,
    is_rounded: bool,
    is_large: bool,
    output: Output,
    archive: Location,
    key: str,
) -> None:
    bounds, largest = parse_key(key), 0.0
    with closing(open_source(archive)) as source:
        for piece, values in pieces():
            start, stop = (piece.start, piece.stop) if is_large else (None, None)
            plan = fetch_record(str(archive), source.size, bounds, start, stop, None)
            stored = run_plan(plan, source)
            # Chunks that were copied are known to decode, so equal bytes give equal values.
            if piece.chunks and (stored.layout, stored.chunks) == (piece.layout, piece.chunks):
                continue
            got = decode_slice(stored)
            if is_rounded:
                is_right = np.array_equal(got, on_grid(values, layout.tick_power))
                largest = max(largest, float(np.abs(got - values).max()))
            else:
                is_right = got.shape == values.shape and got.tobytes() == values.tobytes()
            if not is_right:
                raise CorruptError(
                    f"{origin}: what was written does not read back the same. Check that the "
                    "source is not changing, then the memory and the disk."
                )
    output.report.largest_error = max(output.report.largest_error, largest)
