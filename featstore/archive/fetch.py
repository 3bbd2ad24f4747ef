"""Fetches a slice of a record by its key, checking everything before it is decoded."""

from collections.abc import Sequence
from itertools import pairwise

from featstore.codecs.decoding import Slice
from featstore.codecs.table import find_codec
from featstore.errors import CorruptError, FeatstoreError, UsageError, placed
from featstore.format.blocks import crc32c
from featstore.format.limits import MAX_DESCRIPTOR_BYTES
from featstore.format.record import (
    ENTRY,
    Descriptor,
    Locator,
    RecordFingerprint,
    entries_for,
    format_key,
    locator_reach,
    parse_descriptor,
    parse_entries,
    parse_locator,
)
from featstore.format.sample import Slot, mark, parse_slot_locator
from featstore.storage.source import ByteRange, Plan

# A slice of a record with one part takes all of it at once if it is this small. Otherwise it takes
# this much with the locator, which is most often the whole table of chunks.
_WHOLE_BYTES, _TABLE_BYTES = 2**14, 2**10

RECOVER = "Restore the file from a copy, or run `featstore recover`."
_VERIFY = "Check that the key belongs to this file, or run `featstore verify`."


def fetch_record(
    place: str,
    file_size: int,
    bounds: Sequence[int],
    start: int | None,
    stop: int | None,
    expected: RecordFingerprint | None,
    slot: Slot | None = None,
    check: int | None = None,
) -> Plan[Slice]:
    """One read for a whole array, and for a slice two, or three with a long table of chunks.

    With `slot`, the array is that field of the expected sample. `check` is the key's.
    """
    check_bounds(place, bounds, file_size)
    first, total = bounds[0], bounds[-1] - bounds[0]
    reach = first - slot.offset if slot else min(locator_reach(len(bounds) - 1), first)
    ahead = 0
    if (not start and stop is None) or (len(bounds) == 2 and total <= _WHOLE_BYTES):
        ahead = total
    elif len(bounds) == 2:
        ahead = _TABLE_BYTES
    (head,) = yield [ByteRange(first - reach, reach + ahead)]
    if len(head) < reach + ahead:  # A remote file's size may be unknown until now.
        check_bounds(place, bounds, first - reach + len(head))
    if slot and expected:
        locator = check_slot_locator(place, slot, head[:reach], expected)
    else:
        locator = _check_locator(place, bounds, head[:reach], expected)
    if check not in (None, locator.check):
        raise other_array_error(place)
    layout = locator.layout
    start, stop = layout.clip(start, stop)
    if not (wanted := layout.chunks_of(start, stop)):
        return Slice(place, layout, start, stop)

    def fetch(offset: int, size: int) -> Plan[bytes]:
        if offset + size <= ahead:
            return head[reach + offset : reach + offset + size]
        (data,) = yield [ByteRange(first + offset, size)]
        if len(data) < size:
            check_bounds(place, bounds, first + offset + len(data))
        return data

    checksums = locator.checksums[wanted.start : wanted.stop]
    edges = [bound - first for bound in bounds[wanted.start : wanted.stop + 1]]
    if layout.has_table:
        if layout.chunk_count * ENTRY.size >= total:
            raise CorruptError(f"{place}: the record is smaller than its table of chunks.")
        entries = yield from fetch(*entries_for(wanted))
        try:
            edges, checksums = parse_entries(entries, wanted, layout, locator.digest, total)
        except CorruptError as error:
            raise placed(error, place, RECOVER) from None
    data = yield from fetch(edges[0], edges[-1] - edges[0])
    chunks = [data[begin - edges[0] : end - edges[0]] for begin, end in pairwise(edges)]
    for number, chunk, at, checksum in zip(wanted, chunks, edges, checksums, strict=False):
        if (found := crc32c(chunk)) != checksum:
            raise CorruptError(
                f"{place}: chunk {number} at byte {first + at:,} is damaged: its checksum is "
                f"{found:08x}, not {checksum:08x}. {RECOVER}"
            )
    return Slice(place, layout, start, stop, chunks)


def fetch_descriptor(
    place: str, file_size: int, bounds: Sequence[int], expected: RecordFingerprint | None
) -> Plan[Descriptor]:
    check_bounds(place, bounds, file_size)
    reach = min(locator_reach(len(bounds) - 1) + 512, bounds[0])  # Most labels fit in 512 bytes.
    (data,) = yield [ByteRange(bounds[0] - reach, reach)]
    size = _check_locator(place, bounds, data, expected).descriptor_size
    if not size:
        raise UsageError(f"{place}: this is a field of a sample. Open its store to describe it.")
    if reach < size <= min(MAX_DESCRIPTOR_BYTES, bounds[0]):
        (data,) = yield [ByteRange(bounds[0] - size, size)]
    data = data[-size:]
    try:
        return parse_descriptor(bounds[0] - len(data), data, find_codec)
    except FeatstoreError as error:
        raise placed(error, place, "Run `featstore verify`.") from None


def other_array_error(place: str) -> CorruptError:
    """For a key whose check fails."""
    return CorruptError(
        f"{place}: another array lies where this key points, so the file was written again after "
        "the key was made. Use the keys or the manifest of the later run, or read by id."
    )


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


def check_slot_locator(place: str, slot: Slot, data: bytes, expected: RecordFingerprint) -> Locator:
    try:
        return parse_slot_locator(slot, data, mark(*expected), find_codec)
    except FeatstoreError as error:
        raise placed(error, place, RECOVER if isinstance(error, CorruptError) else "") from None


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
