"""Bare archives, which are lilcom chunks back to back, and which arithmetic decodes them."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, islice

import numpy as np

from featstore.archive.fetch import check_bounds
from featstore.codecs import lilcom
from featstore.codecs.decoding import Slice
from featstore.codecs.lilcom import LILCOM, MAX_HEADER_BYTES, ChunkHeader, Outcome, read_header
from featstore.errors import ArithmeticWarning, CorruptError, warn
from featstore.format.blocks import BARE_MAGIC
from featstore.format.dtypes import FLOAT32
from featstore.format.layout import Arithmetic, Array, Layout
from featstore.native import kernel
from featstore.runs import PAGE_BYTES, bounded_runs
from featstore.storage.access import backend_of
from featstore.storage.source import ByteRange, Plan, Source


def chunked_layout(origin: str, first: bytes, last: bytes, count: int) -> Layout:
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
            f"{origin}: the key matches no array: {error} Check that the key belongs to this file."
        ) from None
    return layout


def fetch_bare(
    origin: str, source: Source, bounds: Sequence[int], start: int | None, stop: int | None
) -> Plan[Slice]:
    """Plans the reads for frames of an array. `bounds` are its chunks' offsets, and their end."""
    check_bounds(origin, bounds, source.size)
    base, whole = bounds[0], len(bounds) == 2 or (not start and stop is None)
    heads = [ByteRange(a, min(b - a, MAX_HEADER_BYTES)) for a, b in (bounds[:2], bounds[-2:])]
    if whole:
        (data,) = yield [ByteRange(base, bounds[-1] - base)]
        first, last = (data[at - base : at - base + size] for at, size in heads)
    else:
        first, last = yield heads
    layout = chunked_layout(origin, first, last, len(bounds) - 1)
    start, stop = layout.clip(start, stop)
    wanted = layout.chunks_of(start, stop)
    if wanted and not whole:
        base = bounds[wanted.start]
        (data,) = yield [ByteRange(base, bounds[wanted.stop] - base)]
    chunks = [data[bounds[i] - base : bounds[i + 1] - base] for i in wanted]
    arithmetic = arithmetic_of(source, lambda: chunks)
    return Slice(origin, layout._replace(arithmetic=arithmetic), start, stop, chunks)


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
    for offset in range(0, end, PAGE_BYTES):
        data = source.read(offset, PAGE_BYTES + MAX_HEADER_BYTES)
        at = data.find(BARE_MAGIC, 0 if offset else 1)
        while 0 <= at < PAGE_BYTES:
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


LONG_FRAMES = 40
_MAX_PROBES = 64
_RUN_CHUNKS, _RUN_VALUES = 256, 2**18
_BLOWN_UP = 16  # times the other arithmetic's largest value
_OTHER = {Arithmetic.SEPARATE: Arithmetic.FUSED, Arithmetic.FUSED: Arithmetic.SEPARATE}

Chunk = tuple[bytes, ChunkHeader]


@dataclass
class Verdict:
    """What is known about which processor's arithmetic a file's lilcom chunks need.

    Stock chunks predict with weights that sum to more than one, so the wrong rounding grows from
    frame to frame (see spec/lilcom.md). A long chunk then blows up, which is evidence. A short one
    may look fine, which is not. A verdict outlives the file's handles.
    """

    arithmetic: Arithmetic | None = None
    has_searched: bool = False
    has_warned: bool = False

    def settle(
        self, name: str, chunks: Sequence[bytes], search: Callable[[], Iterable[bytes]]
    ) -> Arithmetic:
        """Returns the arithmetic for these chunks. If they do not tell, it tries `search`'s."""
        if self.arithmetic:
            return self.arithmetic
        unstable = list(_unstable(chunks))
        found = _first_evidence(unstable)
        if unstable and not found and not self.has_searched:
            found = _first_evidence(_unstable(search()))
            self.has_searched = True
        self.arithmetic = self.arithmetic or found
        if not self.arithmetic and not self.has_warned and _has_doubt(unstable):
            self.has_warned = True
            warn(
                f"{name}: its lilcom chunks decode differently on x86 and on Arm, and none shows "
                "which wrote them. This machine's way is used: if the file comes from the other "
                "kind of processor, convert it there.",
                ArithmeticWarning,
            )
        return self.arithmetic or lilcom.local_arithmetic()


@lru_cache(maxsize=65_536)
def verdict_on(path: str, version: Hashable) -> Verdict:
    return Verdict()


def _unstable(chunks: Iterable[bytes]) -> Iterator[Chunk]:
    for chunk in chunks:
        try:
            header = read_header(chunk)
        except CorruptError:  # Decoding the chunk will report it.
            continue
        if header.is_unstable:
            yield chunk, header


def _first_evidence(chunks: Iterable[Chunk]) -> Arithmetic | None:
    long = (chunk for chunk in chunks if chunk[1].shape[0] >= LONG_FRAMES)
    return next(filter(None, map(_evidence, islice(long, _MAX_PROBES))), None)


def _evidence(chunk: Chunk) -> Arithmetic | None:
    step, own = 2.0 ** chunk[1].tick_power, lilcom.local_arithmetic()
    if (values := lilcom.decode_whole(*chunk, own)) is None:
        return None
    peak = _peak(values)
    other_peak = _peak(lilcom.decode_whole(*chunk, _OTHER[own]))
    if min(peak, other_peak) > step * 2**36:
        return None  # Both blow up: the chunk is damaged.
    if other_peak > _BLOWN_UP * max(peak, step):
        return own
    return _OTHER[own] if peak > _BLOWN_UP * max(other_peak, step) else None


def _has_doubt(chunks: Sequence[Chunk]) -> bool:
    runs = bounded_runs(chunks, lambda chunk: math.prod(chunk[1].shape), _RUN_CHUNKS, _RUN_VALUES)
    return any(map(_any_differs, runs))


def _any_differs(chunks: Sequence[Chunk]) -> bool:
    """Returns whether the two arithmetics differ by more than half a step in an intact chunk."""
    *starts, end = accumulate((math.prod(header.shape) for _, header in chunks), initial=0)
    both = np.zeros((2, end), np.float32)
    spans = list(zip(chunks, map(slice, starts, [*starts[1:], end]), strict=True))
    is_intact = np.ones(len(chunks), bool)
    for is_fused, out in zip((False, True), both, strict=True):
        tasks = [(chunk, 0, header.shape[0], is_fused, out[at]) for (chunk, header), at in spans]
        is_intact &= np.array(kernel.native.decode(tasks)) != Outcome.MALFORMED
    with np.errstate(invalid="ignore", over="ignore"):
        peaks = np.maximum.reduceat(np.abs(both[0] - both[1]), starts)
        half_steps = [2.0**header.tick_power / 2 for _, header in chunks]
        return bool((is_intact & ~(peaks <= half_steps)).any())


def _peak(values: Array | None) -> float:
    peak = math.nan if values is None else float(np.abs(values).max())
    return math.inf if math.isnan(peak) else peak
