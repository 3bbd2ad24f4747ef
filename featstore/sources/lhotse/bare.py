"""Bare archives: lilcom chunks back to back, as Lhotse's `lilcom_chunky` writes them."""

from collections.abc import Callable, Iterator, Sequence

from featstore.archive.fetch import check_bounds
from featstore.codecs.decoding import Slice
from featstore.codecs.lilcom import LILCOM, MAX_HEADER_BYTES, read_header
from featstore.errors import CorruptError
from featstore.format.blocks import BARE_MAGIC
from featstore.format.dtypes import FLOAT32
from featstore.format.layout import Arithmetic, Layout
from featstore.sources.lhotse.arithmetic import LONG_FRAMES, verdict_on
from featstore.storage.access import backend_of
from featstore.storage.source import ByteRange, Plan, Source

_STEP = 2**20


def chunked_layout(place: str, first: bytes, last: bytes, count: int) -> Layout:
    """Returns an array's layout, from the headers of its first and last chunks.

    The frames in a chunk are read, not assumed to be 500, so slices are right for any length.
    """
    try:
        head, tail = read_header(first), read_header(last)
        if tail.shape[1:] != head.shape[1:] or tail.shape[0] > head.shape[0]:
            raise CorruptError(f"chunks of shapes {head.shape} and {tail.shape} make no array.")
        shape = (head.shape[0] * (count - 1) + tail.shape[0], *head.shape[1:])
        layout = Layout(shape, FLOAT32, 0, head.shape[0], LILCOM, head.tick_power)
        if rule := layout.broken_rule():
            raise CorruptError(f"{rule}.")
    except CorruptError as error:
        raise CorruptError(
            f"{place}: the key matches no array: {error} Check that the key belongs to this file."
        ) from None
    return layout


def fetch_bare(
    place: str, source: Source, bounds: Sequence[int], start: int | None, stop: int | None
) -> Plan[Slice]:
    """Plans the reads for frames of an array. `bounds` are its chunks' offsets, and their end."""
    check_bounds(place, bounds, source.size)
    origin, whole = bounds[0], len(bounds) == 2 or (not start and stop is None)
    heads = [ByteRange(a, min(b - a, MAX_HEADER_BYTES)) for a, b in (bounds[:2], bounds[-2:])]
    if whole:
        (data,) = yield [ByteRange(origin, bounds[-1] - origin)]
        first, last = (data[at - origin : at - origin + size] for at, size in heads)
    else:
        first, last = yield heads
    layout = chunked_layout(place, first, last, len(bounds) - 1)
    start, stop = layout.clip(start, stop)
    wanted = layout.chunks_of(start, stop)
    if wanted and not whole:
        origin = bounds[wanted.start]
        (data,) = yield [ByteRange(origin, bounds[wanted.stop] - origin)]
    chunks = [data[bounds[i] - origin : bounds[i + 1] - origin] for i in wanted]
    arithmetic = arithmetic_of(source, lambda: chunks)
    return Slice(place, layout._replace(arithmetic=arithmetic), start, stop, chunks)


def arithmetic_of(source: Source, chunks: Callable[[], Sequence[bytes]]) -> Arithmetic:
    """Returns a file's arithmetic. It calls `chunks` for evidence only while that is unknown."""
    verdict = verdict_on(source.location.path, source.version)
    limit = backend_of(source.location).search_bytes
    return verdict.arithmetic or verdict.settle(
        str(source.location),
        chunks(),
        lambda: (chunk for _, chunk in find_chunks(source, limit, LONG_FRAMES)),
    )


def find_chunks(
    source: Source, limit: int | None = None, least_frames: int = 0
) -> Iterator[tuple[int, bytes]]:
    """Yields the offset and bytes of each chunk, cutting wherever a valid header starts.

    A chunk that holds such a header by chance is cut in two. After the first chunk, those with
    fewer than `least_frames` are skipped.
    """
    end = source.size if limit is None else min(limit, source.size)
    previous, is_wanted = 0, True
    for offset in range(0, end, _STEP):
        data = source.read(offset, _STEP + MAX_HEADER_BYTES)
        at = data.find(BARE_MAGIC, 0 if offset else 1)
        while 0 <= at < _STEP:
            if frames := _frames_in(data[at : at + MAX_HEADER_BYTES]):
                if is_wanted:
                    yield previous, source.read(previous, offset + at - previous)
                previous, is_wanted = offset + at, frames >= least_frames
            at = data.find(BARE_MAGIC, at + 1)
    if end == source.size and is_wanted:
        yield previous, source.read(previous, end - previous)


def _frames_in(start: bytes) -> int:
    """Returns the frames in the chunk that starts with these bytes, or 0 if none does."""
    try:
        return read_header(start).shape[0]
    except CorruptError:
        return 0
