"""Builds a store index from the archives' own indexes, with no Python object kept for each id."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import IO

import numpy as np

from featstore.archive.listing import Listing, list_archive
from featstore.errors import DuplicateIdError, FeatstoreWarning, UsageError, quoted
from featstore.format import header as file_header
from featstore.format.archive_index import Entries
from featstore.format.checksum import crc32c, hash_id
from featstore.format.layout import Array
from featstore.reading.threads import run_all
from featstore.storage.location import Location
from featstore.storage.source import open_source
from featstore.store.index_format import (
    HEADER_SIZE,
    MAX_ARRAYS,
    ROW,
    ROW_DTYPE,
    Header,
    Member,
    pack_header,
    pack_members,
)
from featstore.store.members import Scope

_STEP = 2**20
_REMOTE_LISTINGS = 16


def write_index(file: IO[bytes], scope: Scope, archives: Sequence[Member]) -> None:
    """Indexes the first `size` bytes of each archive. `file` is empty, and readable too."""
    file.write(bytes(HEADER_SIZE))
    rows, lengths, members, contents = [], [], [], 0
    for number, (member, listing) in enumerate(
        zip(archives, _listings(scope, archives), strict=True)
    ):
        count = 0
        for block in listing.blocks():
            rows.append(_rows(block, file.tell(), number))
            lengths.append(block.frames.copy())
            contents = crc32c(block.checksums.tobytes(), contents)
            count += len(block.frames)
            file.write(block.text)
        checksum = listing.link.checksum if listing.is_closed else None
        members.append(member._replace(checksum=checksum, arrays=count))

    packed_members = pack_members(members)
    total = sum(member.arrays for member in members)
    if total > MAX_ARRAYS:
        raise UsageError(f"{scope.root}: a store holds at most {MAX_ARRAYS:,} arrays. Split it.")
    header = Header(contents, total, file.tell() - HEADER_SIZE, len(packed_members), 0)
    at = header.sections()
    file.write(bytes(at.rows - file.tell()))
    hashes, filled = np.empty(total, np.uint64), 0
    for part in _drain(rows):
        hashes[filled : filled + len(part)] = part["id_hash"]
        filled += len(part)
        file.write(part.tobytes())
    for part in _drain(lengths):
        file.write(part.tobytes())

    order = np.argsort(hashes).astype("<u4")
    hashes.sort()
    file.flush()
    _refuse_repeats(file.fileno(), at.rows, hashes, order, scope, members)
    file.write(order.data)
    _write_buckets(file, hashes, header.bucket_bits)
    file.write(packed_members)
    file.flush()

    blocks = map(at.block, range((at.end - at.table) // 4))
    checksums = [crc32c(os.pread(file.fileno(), b.stop - b.start, b.start)) for b in blocks]
    table = np.array(checksums, "<u4").tobytes()
    file.write(table)
    file.seek(0)
    file.write(pack_header(header._replace(table_checksum=crc32c(table))))
    file.flush()


def _listings(scope: Scope, archives: Sequence[Member]) -> Iterator[Listing]:
    """Remote archives are listed several at a time, since each takes a few round trips."""
    calls = [partial(_list, scope.locate(member.name), member.size) for member in archives]
    step = _REMOTE_LISTINGS if scope.root.is_remote else 1
    for start in range(0, len(calls), step):
        yield from run_all(calls[start : start + step])


def _list(location: Location, size: int) -> Listing:
    with closing(open_source(location)) as source:
        if file_header.is_bare(source.start):
            _warn(f"{location} is a bare archive, which has no ids, so the store leaves it out.")
            return Listing(str(location), size)
        listing = list_archive(source, size)
    if listing.damage:
        _warn(
            f"{location}: {listing.damage.cause} Arrays may be missing from the store. "
            "Run `featstore verify`."
        )
    return listing


def _warn(message: str) -> None:
    warnings.warn(message, FeatstoreWarning, stacklevel=2)


def _rows(block: Entries, text_offset: int, archive: int) -> Array:
    starts, text = block.starts(), block.text
    spans = zip(starts.tolist(), (starts + block.id_sizes).tolist(), strict=True)
    rows = np.zeros(len(starts), ROW_DTYPE)
    rows["text"] = starts + text_offset
    rows["id_hash"] = np.array([hash_id(text[start:stop]) for start, stop in spans], np.uint64)
    rows["key_size"], rows["id_size"] = block.key_sizes, block.id_sizes
    rows["checksum"], rows["archive"] = block.checksums, archive
    return rows


def _drain(parts: list[Array]) -> Iterator[Array]:
    """Frees each part as the next is taken."""
    parts.reverse()
    while parts:
        yield parts.pop()


def _write_buckets(file: IO[bytes], hashes: Array, bits: int) -> None:
    """For each value of a hash's top bits, where it starts among the sorted hashes."""
    for start in range(0, 2**bits, _STEP):
        tops = np.arange(start, min(start + _STEP, 2**bits), dtype=np.uint64)
        firsts = tops << np.uint64(min(64 - bits, 63))
        file.write(np.searchsorted(hashes, firsts).astype("<u4").data)
    file.write(len(hashes).to_bytes(4, "little"))


def _refuse_repeats(
    fd: int, rows: int, hashes: Array, order: Array, scope: Scope, members: list[Member]
) -> None:
    seen: dict[bytes, tuple[int, int]] = {}
    for slot in np.flatnonzero(hashes[1:] == hashes[:-1]):
        for position in map(int, order[slot : slot + 2]):
            row = ROW.unpack(os.pread(fd, ROW.size, rows + ROW.size * position))
            id = os.pread(fd, row[5], row[0])
            earlier, archive = seen.setdefault(id, (position, row[4]))
            if earlier != position:
                first, second = (scope.locate(members[n].name) for n in sorted((archive, row[4])))
                raise DuplicateIdError(
                    f"the id {quoted(id.decode(errors='replace'))} is in both {first} and "
                    f"{second}. "
                    "Ids must be unique in a store: move one archive away, or open them separately."
                )
