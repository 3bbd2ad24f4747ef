"""Checked reads from a store index. The lookups are in native/store_index.h."""

import struct

from featstore.format.blocks import crc32c
from featstore.storage.posix import read_at
from featstore.store.index.format import BLOCK_BITS, HEADER_SIZE, Header, StaleIndexError

_U32 = struct.Struct("<I")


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
