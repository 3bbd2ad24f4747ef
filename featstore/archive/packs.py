"""Reads a pack's descriptor, the rows that an index lists, and single rows by their keys."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np

from featstore.archive.fetch import CHECK_KEY, RECOVER, check_bounds, other_array_error
from featstore.codecs.blocks import EncodedPack
from featstore.codecs.chunks import find_codec
from featstore.codecs.decoding import Slice
from featstore.codecs.rows import SLACK, RowDecoder, damaged_slots, decode_rows, decode_string
from featstore.errors import CorruptError, FeatstoreError, placed, placing
from featstore.format.archive_index import Entry
from featstore.format.blocks import CHECKSUM_SIZE, crc32c
from featstore.format.fields import Fields, pack_fields
from featstore.format.layout import Array, Layout
from featstore.format.pack import (
    LOCATOR_SIZE,
    STRING_CODEC,
    PackDescriptor,
    PackHead,
    RowRun,
    pack_descriptor,
    pack_layout,
    parse_head,
    parse_layouts,
    parse_pack_descriptor,
    parse_pack_locator,
    parse_parameters,
    parse_run_key,
)
from featstore.format.row_ids import RowIds, chosen_ids, id_at, texts_of
from featstore.native import kernel
from featstore.runs import PAGE_IDS
from featstore.storage.source import ByteRange, Plan, Source, run_plan

_CACHED_HEADS = 64
# Each pack's layouts, parameters and bounds, by the offset and the bytes of its locator.
_heads: dict[tuple[int, bytes], tuple[bytes, bytes, Array]] = {}


def describe_pack(offset: int, pack: EncodedPack, fields: Fields) -> tuple[PackDescriptor, bytes]:
    """Returns the descriptor of a pack that starts at `offset`, parsed and as bytes."""
    layouts, parameters, contents, sizes, _ = zip(*pack.columns, strict=True)
    shared = b"".join(len(own).to_bytes(4, "little") + own for own in parameters)
    head = PackHead(b"".join(map(pack_layout, layouts)), shared, np.stack(sizes, axis=1))
    checksum = crc32c(pack_fields(fields))
    for content in contents:
        checksum = kernel.native.crc32c(content, checksum)
    data, seal = pack_descriptor(
        offset, pack.ids, pack.attrs, head, checksum, kernel.native.pack_label
    )
    attrs, row_attrs = (pack.attrs, None) if isinstance(pack.attrs, bytes) else (b"", pack.attrs)
    return PackDescriptor(pack.ids, attrs, row_attrs, head, seal, offset, offset + len(data)), data


def entry_of_rows(pack: PackDescriptor, rows: range) -> Entry:
    key = RowRun(pack.offset, pack.payload, rows.start).key
    return Entry(id_at(pack.ids, rows.start), key, len(rows), pack.seal)


def rows_of(run: Entry) -> range:
    first = parse_run_key(run.key).first
    return range(first, first + run.frames)


def runs_in(mask: Array) -> list[range]:
    """Returns the stretches in which the mask is true."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return list(map(range, edges[::2], edges[1::2]))


def entries_of_kept(pack: PackDescriptor, is_kept: Array) -> Iterator[Entry]:
    """Yields an entry for each run of kept rows."""
    runs = runs_in(is_kept)
    ids = texts_of(chosen_ids(pack.ids, np.array([rows.start for rows in runs], np.int64)))
    for id, rows in zip(ids, runs, strict=True):
        yield Entry(id, RowRun(pack.offset, pack.payload, rows.start).key, len(rows), pack.seal)


def fetch_pack(run: RowRun, seal: int) -> Plan[PackDescriptor]:
    """Fetches and checks a pack's descriptor. The caller adds the file's name to any error."""
    (data,) = yield [ByteRange(run.offset, run.payload - run.offset)]
    pack = parse_pack_descriptor(run.offset, data, find_codec)
    if (pack.payload, pack.seal) != (run.payload, seal):
        raise CorruptError(f"another pack lies at byte {run.offset:,}, so the file was rewritten.")
    return pack


class ListedPack(NamedTuple):
    """A pack, and which of its rows some index entries list."""

    pack: PackDescriptor
    is_listed: Array

    @property
    def ids(self) -> RowIds:
        return chosen_ids(self.pack.ids, np.flatnonzero(self.is_listed))


def by_pack(entries: Iterable[Entry]) -> Iterator[tuple[bool, list[Entry]]]:
    """Yields each pack's runs together, with True, and the records between packs, with False.

    Scattered removals cut a pack into thousands of runs, which must not each read its descriptor.
    """

    def pack_of(entry: Entry) -> tuple[str, int] | None:
        return (entry.key.rpartition(",")[0], entry.checksum) if entry.is_pack else None

    for pack, neighbours in groupby(entries, pack_of):
        while page := list(islice(neighbours, None if pack else PAGE_IDS)):
            yield pack is not None, page


def read_listed(runs: Sequence[Entry], read: Callable[[int, int], bytes]) -> ListedPack:
    """Reads the descriptor of one pack, given the entries of its runs."""
    pack = run_plan(fetch_pack(parse_run_key(runs[0].key), runs[0].checksum), read)
    is_listed = np.zeros(pack.rows, bool)
    for rows in map(rows_of, runs):
        if not rows or rows.stop > pack.rows:
            raise CorruptError(f"the pack at byte {pack.offset:,} lacks rows that an index lists.")
        is_listed[rows.start : rows.stop] = True
    return ListedPack(pack, is_listed)


def ids_of(source: Source, entries: Iterable[Entry]) -> Iterator[str]:
    """Yields the ids of these entries, including those of all their rows."""
    for is_pack, part in by_pack(entries):
        if not is_pack:
            yield from (entry.id for entry in part)
            continue
        with placing(str(source.location), RECOVER):
            yield from texts_of(read_listed(part, source.read).ids)


def readable_ids(source: Source, entries: Iterable[Entry]) -> Iterator[list[str]]:
    """Yields the entries' ids in pages, and leaves out packs too damaged to tell theirs."""
    for _, part in by_pack(entries):
        with suppress(CorruptError):
            yield list(ids_of(source, part))


def damaged_rows(pack: PackDescriptor, payload: Array, seal: int) -> Array:
    """Returns a mask of the slots that fail their checksums, in the shape (rows, columns)."""
    starts, sizes = pack.head.bounds()[:-1], pack.head.sizes.flatten()
    is_damaged, seals = np.zeros(len(starts), bool), np.full(len(starts), seal)
    is_damaged[damaged_slots(payload, starts, sizes, starts + pack.payload, seals)] = True
    return is_damaged.reshape(pack.head.sizes.shape)


def fetch_row(
    origin: str,
    file_size: int,
    key: tuple[int, int, int],
    ends: tuple[int | None, int | None],
    check: int | None,
) -> Plan[Slice]:
    """Fetches a row by its key. That takes two reads, and a third for the first row of a pack."""
    payload, row, column = key
    try:
        if not LOCATOR_SIZE < payload <= file_size:
            raise CorruptError(f"no pack has its rows at byte {payload:,}.")
        (data,) = yield [ByteRange(payload - LOCATOR_SIZE, LOCATOR_SIZE)]
        locator = parse_pack_locator(payload, data)
        if (known := _heads.get((payload, data))) is None:
            start = payload - LOCATOR_SIZE - locator.head_size
            (packed,) = yield [ByteRange(start, locator.head_size)]
            head = parse_head(payload, packed, locator, find_codec)
            if len(_heads) >= _CACHED_HEADS:
                _heads.clear()
            known = head.layouts, head.parameters, head.bounds().astype(np.uint32)
            _heads[payload, data] = known
        layouts, parameters, bounds = known
        columns = len(parse_layouts(layouts, find_codec))
        if column >= columns or (slot := row * columns + column) >= len(bounds) - 1:
            raise CorruptError(f"the pack at byte {payload:,} has no such row.")
    except CorruptError as error:
        raise placed(error, f"{origin}: the key matches no row", CHECK_KEY) from None
    except FeatstoreError as error:
        raise placed(error, origin) from None
    if check not in (None, locator.seal):
        raise other_array_error(origin)
    start, stop = (payload + int(bound) for bound in bounds[slot : slot + 2])
    check_bounds(origin, [start, stop], file_size)
    (data,) = yield [ByteRange(start, stop - start)]
    with placing(origin, RECOVER):
        layout, values = _decoded(data, start, locator.seal, layouts, parameters, column)
    first, last = layout.clip(*ends)
    return Slice(origin, layout, first, last, values=np.atleast_1d(values)[first:last])


@lru_cache(16)
def _decoder(layout: Layout, parameters: bytes) -> RowDecoder:
    return RowDecoder(layout, parameters)


def _decoded(
    slot: bytes, offset: int, seal: int, layouts: bytes, parameters: bytes, column: int
) -> tuple[Layout, Array]:
    layout, own = parse_layouts(layouts, find_codec)[column], parse_parameters(parameters)[column]
    buffer = np.frombuffer(bytes(SLACK) + slot + bytes(SLACK), np.uint8)
    zero, start, size, at, sealed = np.array(
        [[0], [SLACK], [len(slot) - CHECKSUM_SIZE], [offset], [seal]]
    )
    if len(slot) < CHECKSUM_SIZE or damaged_slots(buffer, start, size, at, sealed):
        raise CorruptError(f"its row at byte {offset:,} is damaged.")
    if layout.codec.number == STRING_CODEC:
        values = np.frombuffer(decode_string(own, slot[:-CHECKSUM_SIZE]), np.uint8)
        return layout._replace(shape=values.shape, chunk_frames=max(len(values), 1)), values
    values = np.empty(math.prod(layout.shape), layout.dtype)
    if decode_rows([_decoder(layout, own)], zero, buffer, start, size, values, zero):
        raise CorruptError(f"its row at byte {offset:,} is malformed.")
    return layout, values.reshape(layout.shape)
