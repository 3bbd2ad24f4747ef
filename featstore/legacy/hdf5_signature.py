"""Tells an HDF5 file by its content, without importing h5py."""

from featstore.storage.source import Source

_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"


def is_hdf5(source: Source) -> bool:
    """The signature is at 0, or after a user block of 512 bytes times a power of two."""
    if source.start.startswith(_HDF5_MAGIC):
        return True
    offsets = (512 << shift for shift in range(12))
    return any(source.read(at, 8) == _HDF5_MAGIC for at in offsets if at < source.size)
