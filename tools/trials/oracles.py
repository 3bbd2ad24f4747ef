"""What h5py, Kaldi's reader or lilcom reads from a file, under the ids that `convert` gives."""

from collections.abc import Iterator
from pathlib import Path

import h5py
import hdf5plugin  # noqa: F401
import kaldi_native_io
import lilcom
import numpy as np

from featstore.format.layout import Array


def read_with_its_own_library(path: Path) -> dict[str, Array]:
    if path.suffix == ".ark":
        with kaldi_native_io.SequentialFloatMatrixReader(f"ark:{path}") as reader:
            return {key: np.array(values) for key, values in reader}
    if path.suffix == ".llc":
        return {path.stem: lilcom.decompress(path.read_bytes())}
    with h5py.File(path, locking=False) as file:
        return {id: a.astype(a.dtype.newbyteorder("=")) for id, a in _datasets(file, "")}


def _datasets(group: h5py.Group, prefix: str) -> Iterator[tuple[str, Array]]:
    for name, item in group.items():
        if isinstance(item, h5py.Group):
            yield from _datasets(item, f"{prefix}{name}/")
        elif item is not None and item.dtype.kind in "biufc":
            yield prefix + name, np.asarray(item[()])
        elif item is not None and isinstance(h5py.check_vlen_dtype(item.dtype), np.dtype):
            yield from ((f"{prefix}{name}/{n}", part) for n, part in enumerate(item[()].flat))
