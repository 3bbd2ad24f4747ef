"""Converts a task's items: copies or encodes them, reads them back and compares."""

import math
import pickle
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import NamedTuple, TypeVar, cast

from featstore.codecs.arrays import Encoded, as_time_axis
from featstore.codecs.decoding import Slice
from featstore.codecs.rounding import Comparison
from featstore.codecs.spool import Spool, spool_pieces
from featstore.errors import CorruptError, FeatstoreError, StorageError
from featstore.format.layout import Array, Layout
from featstore.format.text import encode_attrs
from featstore.jobs import worker
from featstore.jobs.conversion.recoding import Recoding
from featstore.jobs.output import JobWriter
from featstore.jobs.report import Failure
from featstore.reading.read import KeyedFetch, decode_apart, decode_slice, fetch_together
from featstore.runs import bounded_runs
from featstore.sources.items import Convertible, SourceItem, SourceSample
from featstore.sources.parts import fetch_neighbours, neighbourhood
from featstore.storage.changes import ChangedError, blaming_changes, changes

T = TypeVar("T")
Errors = tuple[float, float]  # the largest, and the array's relative one
PIECE_BYTES = 2**23
TASK_ITEMS = 256
_OBJECT_BYTES = 8  # that attributes take in memory, for each byte of their pickle


class FetchedItem(NamedTuple):
    item: SourceItem
    whole: Slice
    recoding: Recoding
    field: str | None = None


class Ready(NamedTuple):
    item: SourceItem
    record: Encoded  # which is known to decode to the right values
    errors: Errors

    def read_back(self, output: JobWriter, key: str) -> Errors:
        """Its errors, if the archive holds the record."""
        if not _has_same_chunks(output.fetch(key), _as_slice("", self.record)):
            raise _differs(self.item.origin)
        return self.errors


class Spooled(NamedTuple):
    item: SourceItem
    record: Spool
    source_layout: Layout

    def read_back(self, output: JobWriter, key: str) -> Errors:
        """Its errors, if the archive holds what the source gives a second time."""
        item, comparison = self.item, Comparison(self.record.layout)
        for piece, values in fetch_pieces(item, self.source_layout):
            stored = output.fetch(key, piece.start, piece.stop)._replace(place=item.origin)
            if not (piece.chunks and _has_same_chunks(stored, piece)):
                comparison.add(decode_slice(stored), values, piece.start)
        if not comparison.holds:
            raise _differs(item.origin)
        return comparison.errors


@dataclass
class Conversion(worker.Work):
    recoding: Recoding
    uses_thread_pools = False

    def tasks(self, items: Iterator[worker.Item]) -> Iterator[worker.Task]:
        return bounded_runs(items, lambda pair: bytes_in_memory(pair[1]), TASK_ITEMS, PIECE_BYTES)

    def run(self, task: worker.Task, output: JobWriter) -> None:
        """Each step takes many arrays at once: their chunks then decode side by side."""
        for is_large, items in groupby((item for _, item in task), _is_large):
            if is_large:
                for item in items:
                    with costing_only(item, output):
                        self._stream(item, output)
                continue
            for group in self._fetch_groups(items, output):
                prepared = worker.together_or_alone(
                    partial(prepare, output),
                    unchanged(group, lambda fetched: fetched.item, output),
                    lambda fetched: costing_only(fetched.item, output),
                )
                _write_all(list(prepared), output)

    def _stream(self, item: SourceItem, output: JobWriter) -> None:
        first = item.fetch(0, 0)
        if 0 in first.layout.shape:  # A manifest's shape was wrong.
            whole = self._fetch([item])
            check_unchanged(item)
            return _write(prepare(output, whole)[0], output)
        spooled = spool(item, first, self.recoding, output)
        with spooled.record:
            _write(spooled, output)

    def _fetch_groups(
        self, items: Iterator[SourceItem], output: JobWriter
    ) -> Iterator[list[FetchedItem]]:
        """Groups of about one piece, since some items' sizes show only once they are fetched."""
        group, size, costing = [], 0, partial(costing_only, output=output)
        for neighbours in _read_together(items):
            for fetched in worker.together_or_alone(self._fetch, neighbours, costing):
                group.append(fetched)
                size += fetched.whole.layout.nbytes
                if size >= PIECE_BYTES:
                    yield group
                    group, size = [], 0
        yield group

    def _fetch(self, neighbours: Sequence[SourceItem]) -> list[FetchedItem]:
        if keyed := [item.fetch for item in neighbours if isinstance(item.fetch, KeyedFetch)]:
            slices = fetch_together(keyed)
        else:
            slices = fetch_neighbours(neighbours[0].fetch, len(neighbours))
        pairs = zip(neighbours, slices, strict=True)
        return [FetchedItem(item, whole, self.recoding) for item, whole in pairs]


def _read_together(items: Iterator[SourceItem]) -> Iterator[list[SourceItem]]:
    """Keys bound a read, since a manifest's shapes may be wrong."""

    def kind(pair: tuple[int, SourceItem]) -> Hashable:
        position, item = pair
        return None if isinstance(item.fetch, KeyedFetch) else neighbourhood(item.fetch, position)

    def stored_bytes(item: SourceItem) -> int:
        return cast(KeyedFetch, item.fetch).stored_bytes or PIECE_BYTES

    for found, pairs in groupby(enumerate(items), kind):
        run = [item for _, item in pairs]
        yield from (
            bounded_runs(run, stored_bytes, len(run), PIECE_BYTES) if found is None else [run]
        )


def prepare(output: JobWriter, group: Sequence[FetchedItem]) -> list[Ready]:
    arrays = decode_apart([fetched.whole for fetched in group], pooled=True)
    records, new = [], {}
    for number, ((item, whole, recoding, field), values) in enumerate(
        zip(group, arrays, strict=True)
    ):
        given = whole.layout.time_axis if item.time_axis is None else item.time_axis
        time_axis = as_time_axis(given, values)
        if recoding.copies(whole) and time_axis == whole.layout.time_axis:
            record = Encoded(whole.layout, whole.chunks)
        else:
            record = recoding.encoding(item, whole.layout, [values]).encode(values, time_axis)
            output.warn_of_loss(item.id, field, record.loss)
            new[number] = _as_slice(item.origin, record)
        records.append(record)
    decoded = decode_apart(list(new.values()), pooled=True)
    errors = {
        number: _compare(piece, got, arrays[number])
        for (number, piece), got in zip(new.items(), decoded, strict=True)
    }
    return [Ready(f.item, records[n], errors.get(n, (0.0, 0.0))) for n, f in enumerate(group)]


def spool(
    item: SourceItem, first: Slice, recoding: Recoding, output: JobWriter, field: str | None = None
) -> Spooled:
    """As `prepare`, piece by piece. `first` is any slice of it. The caller closes the record."""
    layout = first.layout
    with ExitStack() as unless_done:
        if recoding.copies(first):
            record = unless_done.enter_context(Spool(layout, output.spool_folder))
            for piece, _ in fetch_pieces(item, layout):
                for chunk in piece.chunks:
                    record.append(chunk)
        else:
            encoding = recoding.encoding(item, layout, _arrays(item, layout))
            record = unless_done.enter_context(
                spool_pieces(_arrays(item, layout), encoding, layout.time_axis, output.spool_folder)
            )
            output.warn_of_loss(item.id, field, record.loss)
        unless_done.pop_all()
    return Spooled(item, record, layout)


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


def bytes_in_memory(item: Convertible) -> int:
    if isinstance(item, SourceSample):
        values = sum(
            bytes_in_memory(one) if isinstance(one, SourceItem) else sys.getsizeof(one)
            for one in item.values.values()
        )
    else:
        values = PIECE_BYTES // 16 if (nbytes := item.nbytes) is None else nbytes
    return values + (_OBJECT_BYTES * len(pickle.dumps(item.attrs)) if item.attrs else 0)


def _is_large(item: SourceItem) -> bool:
    return (item.nbytes or 0) > 2 * PIECE_BYTES and item.time_axis is None


@contextmanager
def costing_only(item: Convertible, output: JobWriter) -> Iterator[None]:
    with worker.costing_only(item.id, output), blaming_changes(item.versions):
        yield


def unchanged(group: list[T], item_of: Callable[[T], Convertible], output: JobWriter) -> list[T]:
    """Those whose files are still as they were listed. Each file is looked at once."""
    items = list(map(item_of, group))
    if not (errors := dict(changes({version for item in items for version in item.versions}))):
        return group
    sound = []
    for one, item in zip(group, items, strict=True):
        if error := next(filter(None, map(errors.get, item.versions)), None):
            output.report.failed.append(Failure.of(item.id, error))
        else:
            sound.append(one)
    return sound


def check_unchanged(item: Convertible) -> None:
    for _, error in changes(item.versions):
        # A `StorageError` would be taken for the destination's, and end the job.
        raise error if isinstance(error, ChangedError) else FeatstoreError(str(error))


def _as_slice(place: str, record: Encoded) -> Slice:
    return record.slice(place)


def _write_all(group: list[Ready], output: JobWriter) -> None:
    """In one write. If that fails, each is written alone, so that a bad one costs only itself."""

    if len(group) > 1:
        with suppress(Exception):
            output.add_many([(one.id, encode_attrs(one.attrs), made) for one, made, _ in group])
            for ready in group:
                output.report.note_error(ready.item.id, *ready.errors)
            return
    for ready in group:
        with worker.costing_only(ready.item.id, output):
            _write(ready, output)


def _write(made: Ready | Spooled, output: JobWriter) -> None:
    def read_back(key: str) -> None:
        errors = made.read_back(output, key)
        if isinstance(made, Spooled):
            check_unchanged(made.item)
        output.report.note_error(made.item.id, *errors)

    output.add_record(made.item.id, encode_attrs(made.item.attrs), made.record, read_back)


def _has_same_chunks(stored: Slice, known: Slice) -> bool:
    """Chunks that are known to decode give the same values again."""
    return stored.layout == known.layout and list(stored.chunks) == list(known.chunks)


def _compare(stored: Slice, got: Array, values: Array) -> Errors:
    """Its errors, if what is stored decodes to what it should."""
    comparison = Comparison(stored.layout)
    comparison.add(got, values)
    if not comparison.holds:
        raise _differs(stored.place)
    return comparison.errors


def _differs(origin: str) -> CorruptError:
    return CorruptError(
        f"{origin}: what was written does not read back the same. Check that the source is not "
        "changing, then the memory and the disk."
    )
