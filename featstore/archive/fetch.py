"""Fetches a slice of a record by its key, checking everything before it is decoded."""

from collections.abc import Sequence
from itertools import pairwise

from featstore.codecs.decoding import Slice
from featstore.codecs.table import find_codec
from featstore.errors import CorruptError, FeatstoreError, placed
from featstore.format.checksum import crc32c
from featstore.format.descriptor import Descriptor, parse_descriptor
from featstore.format.keys import format_key
from featstore.format.limits import MAX_DESCRIPTOR_BYTES
from featstore.format.locator import Locator, RecordFingerprint, locator_reach, parse_locator
from featstore.storage.source import ByteRange, Plan

_VERIFY = "Check that the key belongs to this file, or run `featstore verify`."


def fetch_record(
    place: str,
    file_size: int,
    bounds: Sequence[int],
    start: int | None,
    stop: int | None,
    expected: RecordFingerprint | None,
) -> Plan[Slice]:
    """One read for a whole array, and at most two for a slice."""
    check_bounds(place, bounds, file_size)
    whole = is_whole(bounds, start, stop)
    reach = min(locator_reach(len(bounds) - 1), bounds[0])
    payload = bounds[-1] - bounds[0] if whole else 0
    (data,) = yield [ByteRange(bounds[0] - reach, reach + payload)]
    if len(data) < reach + payload:  # A remote file's size may be unknown until now.
        check_bounds(place, bounds, bounds[0] - reach + len(data))
    locator = _check_locator(place, bounds, data[:reach], expected)
    start, stop = locator.layout.clip(start, stop)
    wanted = locator.layout.chunks_of(start, stop)
    origin = bounds[0] - reach
    if wanted and not whole:
        origin = bounds[wanted.start]
        (data,) = yield [ByteRange(origin, bounds[wanted.stop] - origin)]
    chunks = [data[bounds[i] - origin : bounds[i + 1] - origin] for i in wanted]
    for number, chunk in zip(wanted, chunks, strict=True):
        if (found := crc32c(chunk)) != locator.checksums[number]:
            raise CorruptError(
                f"{place}: chunk {number} at byte {bounds[number]:,} is damaged: its checksum is "
                f"{found:08x}, not {locator.checksums[number]:08x}. Restore the file from a copy, "
                "or run `featstore recover`."
            )
    return Slice(place, locator.layout, start, stop, chunks)


def fetch_descriptor(
    place: str, file_size: int, bounds: Sequence[int], expected: RecordFingerprint | None
) -> Plan[Descriptor]:
    check_bounds(place, bounds, file_size)
    reach = min(locator_reach(len(bounds) - 1) + 512, bounds[0])  # Most labels fit in 512 bytes.
    (data,) = yield [ByteRange(bounds[0] - reach, reach)]
    size = _check_locator(place, bounds, data, expected).descriptor_size
    if reach < size <= min(MAX_DESCRIPTOR_BYTES, bounds[0]):
        (data,) = yield [ByteRange(bounds[0] - size, size)]
    data = data[-size:]
    try:
        return parse_descriptor(bounds[0] - len(data), data, find_codec)
    except FeatstoreError as error:
        raise placed(error, place, "Run `featstore verify`.") from None


def is_whole(bounds: Sequence[int], start: int | None, stop: int | None) -> bool:
    """Whether it is known from the key alone that the slice needs every chunk, or the only one."""
    return len(bounds) == 2 or (not start and stop is None)


def check_bounds(place: str, bounds: Sequence[int], file_size: int) -> None:
    if bounds[-1] <= file_size:
        return
    number = next(i for i, end in enumerate(bounds[1:]) if end > file_size)
    raise CorruptError(
        f"{place}: chunk {number} at byte {bounds[number]:,} needs "
        f"{bounds[number + 1] - bounds[number]:,} bytes, which is past the end of the file at byte "
        f"{file_size:,}. Check that the key belongs to this file and that the copy finished, or "
        "run `featstore recover`."
    )


def _check_locator(
    place: str, bounds: Sequence[int], before: bytes, expected: RecordFingerprint | None
) -> Locator:
    try:
        locator = parse_locator(bounds[0], before, find_codec)
    except CorruptError as error:
        raise CorruptError(f"{place}: the key matches no record: {error} {_VERIFY}") from None
    except FeatstoreError as error:
        raise placed(error, place) from None
    if list(locator.sizes) != [end - begin for begin, end in pairwise(bounds)]:
        key = format_key(bounds[0], locator.sizes[:8])
        raise CorruptError(
            f"{place}: the key matches no record: the one at its offset has key {key}. {_VERIFY}"
        )
    if expected is not None and expected != locator.fingerprint:
        raise CorruptError(
            f"{place}: another array lies at byte {bounds[0]:,}, so the file was rewritten. "
            "Open the store again."
        )
    return locator
