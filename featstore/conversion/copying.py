"""Converts a task's items: copies or encodes them, reads them back and compares."""

import math
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import NamedTuple

from featstore.codecs.decoding import Slice
from featstore.codecs.encoding import Encoded, as_time_axis
from featstore.codecs.rounding import Comparison
from featstore.codecs.spool import Spool, spool_pieces
from featstore.conversion.recoding import Recoding
from featstore.errors import CorruptError, FeatstoreError, StorageError
from featstore.external.items import SourceItem
from featstore.external.parts import fetch_neighbours, neighbourhood
from featstore.format.layout import Array, Layout
from featstore.format.text import encode_attrs
from featstore.jobs import worker
from featstore.jobs.output import JobWriter
from featstore.jobs.report import Failure
from featstore.reading.arrays import decode_apart, decode_slice
from featstore.runs import bounded_runs
from featstore.storage.changes import ChangedError, blaming_changes, changes

PIECE_BYTES = 2**23
_TASK_ITEMS = 256
_OBJECT_BYTES = 8  # that attributes take in memory, for each byte of their pickle


class _Fetched(NamedTuple):
    item: SourceItem
    whole: Slice


class _Ready(NamedTuple):
    item: SourceItem
    record: Encoded  # which is known to decode to the right values
    error: float


@dataclass
class Conversion(worker.Work):
    recoding: Recoding
    uses_thread_pools = False

    def tasks(self, items: Iterator[worker.Item]) -> Iterator[worker.Task]:
        return bounded_runs(items, _bytes_in_memory, _TASK_ITEMS, PIECE_BYTES)

    def run(self, task: worker.Task, output: JobWriter) -> None:
        """Each step takes many arrays at once: their chunks then decode side by side."""
        for is_large, items in groupby((item for _, item in task), _is_large):
            if is_large:
                for item in items:
                    with _costing_only(item, output):
                        self._stream(item, output)
                continue
            for group in _fetch_groups(items, output):
                for ready in worker.together_or_alone(
                    partial(self._prepare, output),
                    _unchanged(group, output),
                    lambda fetched: _costing_only(fetched.item, output),
                ):
                    with worker.costing_only(ready.item.id, output):
                        _write(ready, output)

    def _prepare(self, output: JobWriter, group: Sequence[_Fetched]) -> list[_Ready]:
        arrays = decode_apart([fetched.whole for fetched in group], pooled=True)
        records, new = [], {}
        for number, ((item, whole), values) in enumerate(zip(group, arrays, strict=True)):
            given = whole.layout.time_axis if item.time_axis is None else item.time_axis
            time_axis = as_time_axis(given, values)
            if self.recoding.copies(whole) and time_axis == whole.layout.time_axis:
                record = Encoded(whole.layout, whole.chunks)
            else:
                encoding = self.recoding.encoding(item, whole.layout, [values])
                record = encoding.encode(values, time_axis)
                output.watch_precision(item.id, values, record)
                new[number] = _as_slice(item.origin, record)
            records.append(record)
        decoded = decode_apart(list(new.values()), pooled=True)
        errors = {
            number: _compare(piece, got, arrays[number])
            for (number, piece), got in zip(new.items(), decoded, strict=True)
        }
        return [_Ready(f.item, records[n], errors.get(n, 0.0)) for n, f in enumerate(group)]

    def _stream(self, item: SourceItem, output: JobWriter) -> None:
        attrs, first = encode_attrs(item.attrs), item.fetch(0, 0)
        layout = first.layout
        if 0 in layout.shape:  # A manifest's shape was wrong.
            whole = _fetch([item])
            _check(item)
            return _write(self._prepare(output, whole)[0], output)
        if self.recoding.copies(first):
            spool = Spool(layout, output.spool_folder)
            for piece, _ in fetch_pieces(item, layout):
                for chunk in piece.chunks:
                    spool.append(chunk)
        else:
            encoding = self.recoding.encoding(item, layout, _arrays(item, layout))
            spool = spool_pieces(
                _arrays(item, layout), encoding, layout.time_axis, output.spool_folder
            )
            output.watch_precision(item.id, spool.sample, spool)
        with spool:
            read_back = partial(_read_back_pieces, item, layout, Comparison(spool.layout), output)
            output.add(item.id, attrs, spool, read_back)


def fetch_pieces(item: SourceItem, layout: Layout) -> Iterator[tuple[Slice, Array]]:
    """Cuts between the source's chunks, so that each is fetched once."""
    chunk_bytes = layout.chunk_frames * math.prod(layout.frame_shape) * layout.dtype.itemsize
    step = layout.chunk_frames * max(1, PIECE_BYTES // chunk_bytes)
    for start in range(0, layout.frames, step):
        try:
            piece = item.fetch(start, start + step)
        except StorageError as error:  # It is the source that failed, not the destination.
            raise FeatstoreError(str(error)) from None
        yield piece, decode_slice(piece)


def _arrays(item: SourceItem, layout: Layout) -> Iterator[Array]:
    return (values for _, values in fetch_pieces(item, layout))


def _bytes_in_memory(pair: worker.Item) -> int:
    item: SourceItem = pair[1]
    values = PIECE_BYTES // 16 if (nbytes := item.nbytes) is None else nbytes
    return values + (_OBJECT_BYTES * len(pickle.dumps(item.attrs)) if item.attrs else 0)


def _is_large(item: SourceItem) -> bool:
    return (item.nbytes or 0) > 2 * PIECE_BYTES and item.time_axis is None


@contextmanager
def _costing_only(item: SourceItem, output: JobWriter) -> Iterator[None]:
    with worker.costing_only(item.id, output), blaming_changes(item.versions):
        yield


def _unchanged(group: list[_Fetched], output: JobWriter) -> list[_Fetched]:
    """Those whose files are still as they were listed. Each file is looked at once."""
    versions = {version for fetched in group for version in fetched.item.versions}
    if not (errors := dict(changes(versions))):
        return group
    sound = []
    for fetched in group:
        if error := next(filter(None, map(errors.get, fetched.item.versions)), None):
            output.report.failed.append(Failure.of(fetched.item.id, error))
        else:
            sound.append(fetched)
    return sound


def _check(item: SourceItem) -> None:
    for _, error in changes(item.versions):
        # A `StorageError` would be taken for the destination's, and end the job.
        raise error if isinstance(error, ChangedError) else FeatstoreError(str(error))


def _fetch_groups(items: Iterator[SourceItem], output: JobWriter) -> Iterator[list[_Fetched]]:
    """Groups of about one piece, since some items' sizes show only once they are fetched."""
    group, size, costing = [], 0, partial(_costing_only, output=output)
    for _, pairs in groupby(enumerate(items), lambda pair: neighbourhood(pair[1].fetch, pair[0])):
        neighbours = [item for _, item in pairs]
        for fetched in worker.together_or_alone(_fetch, neighbours, costing):
            group.append(fetched)
            size += fetched.whole.layout.nbytes
        if size >= PIECE_BYTES:
            yield group
            group, size = [], 0
    yield group


def _fetch(neighbours: Sequence[SourceItem]) -> list[_Fetched]:
    slices = fetch_neighbours(neighbours[0].fetch, len(neighbours))
    return [_Fetched(item, whole) for item, whole in zip(neighbours, slices, strict=True)]


def _as_slice(place: str, record: Encoded) -> Slice:
    layout = record.layout
    return Slice(place, layout, 0, layout.frames, () if 0 in layout.shape else record.chunks)


def _write(ready: _Ready, output: JobWriter) -> None:
    item, record, error = ready

    def read_back(key: str) -> None:
        if not _has_same_chunks(output.fetch(key), _as_slice("", record)):
            raise _differs(item.origin)

    output.add(item.id, encode_attrs(item.attrs), record, read_back)
    output.report.largest_error = max(output.report.largest_error, error)


def _read_back_pieces(
    item: SourceItem, layout: Layout, comparison: Comparison, output: JobWriter, key: str
) -> None:
    for piece, values in fetch_pieces(item, layout):
        stored = output.fetch(key, piece.start, piece.stop)._replace(place=item.origin)
        if not (piece.chunks and _has_same_chunks(stored, piece)):
            comparison.add(decode_slice(stored), values, piece.start)
    if not comparison.holds:
        raise _differs(item.origin)
    _check(item)
    output.report.largest_error = max(output.report.largest_error, comparison.largest_error)


def _has_same_chunks(stored: Slice, known: Slice) -> bool:
    """Chunks that are known to decode give the same values again."""
    return stored.layout == known.layout and list(stored.chunks) == list(known.chunks)


def _compare(stored: Slice, got: Array, values: Array) -> float:
    """The largest error, if what is stored decodes to what it should."""
    comparison = Comparison(stored.layout)
    comparison.add(got, values)
    if not comparison.holds:
        raise _differs(stored.place)
    return comparison.largest_error


def _differs(origin: str) -> CorruptError:
    return CorruptError(
        f"{origin}: what was written does not read back the same. Check that the source is not "
        "changing, then the memory and the disk."
    )
