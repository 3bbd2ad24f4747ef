"""Lookups in a store index, in Python. native/store_index.h does the same."""

import struct
from collections.abc import Sequence

from featstore.errors import CorruptError
from featstore.format.checksum import crc32c
from featstore.format.layout import Array
from featstore.format.locator import FINGERPRINT
from featstore.format.sample import parse_sample_key
from featstore.storage.posix import read_at
from featstore.store.index.format import BLOCK_BITS, HEADER_SIZE, ROW, Header, StaleIndexError

_U32 = struct.Struct("<I")
_RANGE = struct.Struct("<II")


class IndexBytes:
    """Reads from the file, and tests each block before its first use."""

    def __init__(self, fd: int, header: Header) -> None:
        self._fd, self.at = fd, header.sections()
        self.table = self._read(self.at.table, self.at.end)
        if crc32c(self.table) != header.table_checksum:
            raise StaleIndexError("its table of checksums is damaged.")
        self._is_tested = bytearray(len(self.table) // 4)

    def read(self, offset: int, size: int) -> bytes:
        self.test(offset, size)
        return self._read(offset, offset + size)

    def test(self, offset: int, size: int) -> None:
        if offset < HEADER_SIZE or offset + size > self.at.table:
            raise StaleIndexError("it points outside itself.")
        for number in range(offset >> BLOCK_BITS, ((offset + size - 1) >> BLOCK_BITS) + 1):
            if not self._is_tested[number]:
                block = self.at.block(number)
                (expected,) = _U32.unpack_from(self.table, 4 * number)
                if crc32c(self._read(block.start, block.stop)) != expected:
                    raise StaleIndexError(f"its block {number} is damaged.")
                self._is_tested[number] = 1

    def _read(self, start: int, stop: int) -> bytes:
        try:
            data = read_at(self._fd, start, stop - start)
            if len(data) < stop - start:
                raise StaleIndexError("it was cut short.")
        except OSError:  # On NFS, a replaced file's descriptors go stale.
            raise StaleIndexError("it was replaced.") from None
        return data


class PythonTables:
    def __init__(self, data: IndexBytes, header: Header, archives: int) -> None:
        self._read, self._at = data.read, data.at
        self._header, self._archives = header, archives

    def find(self, ids: Sequence[bytes], hashes: Sequence[int], /) -> list[int]:
        return list(map(self._find, ids, hashes))

    def ids(self, positions: Sequence[int], /) -> list[str]:
        try:
            return [self._read(row[0], row[5]).decode() for row in map(self._row, positions)]
        except UnicodeDecodeError:
            raise StaleIndexError("an id is not UTF-8.") from None

    def entries(self, positions: Sequence[int], /) -> tuple[list[int], list[int], list[str], bytes]:
        numbers: dict[int, int] = {}
        file_of, keys, fingerprints = [], [], []
        for text, id_hash, key_size, checksum, archive, id_size in map(self._row, positions):
            file_of.append(numbers.setdefault(archive, len(numbers)))
            keys.append(self._read(text + id_size, key_size).decode("latin-1"))
            fingerprints.append(FINGERPRINT.pack(id_hash, checksum))
        return list(numbers), file_of, keys, b"".join(fingerprints)

    def frames_in_slot(self, slot: int, frames: Array, /) -> None:
        for position in range(len(frames)):
            (key,) = self.entries([position])[2]
            try:
                frames[position] = parse_sample_key(key).slots[slot].frames
            except (CorruptError, IndexError):  # Reading the sample reports it.
                frames[position] = 0

    def gather(self, offsets: Array, sizes: Array, joined: Array, /) -> None:
        joined.data[:] = b"".join(map(self._read, offsets.tolist(), sizes.tolist()))

    def _find(self, id: bytes, id_hash: int) -> int:
        bucket = self._at.buckets + 4 * (id_hash >> (64 - self._header.bucket_bits))
        for slot in range(*_RANGE.unpack(self._read(bucket, 8))):
            position: int = _U32.unpack(self._read(self._at.order + 4 * slot, 4))[0]
            row = self._row(position)
            if row[1] == id_hash and self._read(row[0], row[5]) == id:
                return position
        return -1

    def _row(self, position: int) -> tuple[int, ...]:
        row = ROW.unpack(self._read(self._at.rows + ROW.size * position, ROW.size))
        if position >= self._header.arrays or row[4] >= self._archives:
            raise StaleIndexError("it points outside itself.")
        return row
