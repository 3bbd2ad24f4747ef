"""Tells an HDF5 file by its content, without importing h5py."""

from featstore.storage.source import Source

_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"


def is_hdf5(source: Source) -> bool:
    return _superblock(source) is not None


def end_of_hdf5(source: Source) -> int:
    """Returns where the superblock says that the file ends. HDF5 has no call for this."""
    if (start := _superblock(source)) is None:
        return source.size
    block = source.read(start, 128).ljust(128, b"\0")
    # In every version, the base address is two addresses before the end.
    at, size = {0: (24, block[13]), 1: (28, block[13])}.get(block[8], (12, block[9]))
    base, _, end = (int.from_bytes(block[at + n * size :][:size], "little") for n in range(3))
    return start + end - base


def _superblock(source: Source) -> int | None:
    """Returns the offset of the superblock: 0, or 512 times a power of two. None if it has none."""
    if source.start.startswith(_HDF5_MAGIC):
        return 0
    offsets = (512 << shift for shift in range(12))
    return next(
        (at for at in offsets if at < source.size and source.read(at, 8) == _HDF5_MAGIC), None
    )
