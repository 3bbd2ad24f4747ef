"""Walks an Ogg file's pages, since decoders pass over those that are lost or damaged."""

import struct
import zlib

from featstore.audio.file import AudioFile, Stream

_HEADER = struct.Struct("<5xB8xIIIB")
_FIRST, _LAST = 2, 4
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def streams(file: AudioFile, at: int) -> list[Stream]:
    """One for each link of a chain."""
    found, start = [], at
    expected: dict[int, int] = {}  # the next page's number, for each unfinished track
    while file.read(at, 4) == b"OggS":
        file.require(at + _HEADER.size)
        flags, track, number, checksum, count = _HEADER.unpack(file.read(at, _HEADER.size))
        size = _HEADER.size + count + sum(file.read(at + _HEADER.size, count))
        file.require(at + size)
        page = file.read(at, size)
        if _checksum(page[:22] + bytes(4) + page[26:]) != checksum:
            raise file.damaged(at, "the page's checksum is wrong")
        if flags & _FIRST and track in expected:
            raise file.truncated(f"the stream before byte {at:,} has no last page")
        if not flags & _FIRST and expected.get(track) != number:
            raise file.damaged(at, "a page is missing")
        expected[track], at = number + 1, at + size
        if flags & _LAST:
            del expected[track]
        if not expected:
            found.append(Stream("ogg", [range(start, at)]))
            start = at = file.after_tags(at)
    if expected and file.size - at >= _HEADER.size:
        raise file.damaged(at, "no page starts there")
    if expected or (at < file.size and b"OggS".startswith(file.read(at, 4))):
        raise file.truncated("its last page is missing")
    file.account_for_rest(at)
    return found


def _checksum(page: bytes) -> int:
    """Ogg's CRC is zlib's with the bits in the other order, and nothing inverted."""
    mirrored = zlib.crc32(page.translate(_MIRRORED), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return int.from_bytes(mirrored.to_bytes(4, "little").translate(_MIRRORED), "big")
