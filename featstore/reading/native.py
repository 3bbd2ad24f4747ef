"""The fast path: lilcom arrays in local archives, with nothing per chunk in Python."""

from typing import Any

import numpy as np

from featstore.codecs import fallback
from featstore.errors import CorruptError, FeatstoreError
from featstore.format.layout import FLOAT32, Arithmetic, Array
from featstore.legacy.arithmetic import verdict_on
from featstore.native import kernel
from featstore.reading.files import Kind, OpenFile
from featstore.reading.general import GeneralPart
from featstore.reading.requests import Requests
from featstore.storage.handles import HandleCache
from featstore.storage.source import LocalSource

# The kernel's FileKind and Progress.
_ARCHIVE, _BARE_SEPARATE, _BARE_FUSED, _BARE_UNDECIDED = range(4)
_DONE, _WAITING, _DECLINED = range(3)


class NativePart:
    """A batch that the kernel fetches and checks, on threads of its own."""

    def __init__(self, requests: Requests, handles: HandleCache, threads: int = 1) -> None:
        self._requests, self._handles = requests, handles
        self.lengths: list[int] = []  # stays empty if the kernel declines
        if kernel.reads_batches and self._fetch(threads) and (measured := self._batch.measure()):
            self.lengths, self.frame_shape, self.time_axis = measured

    def frame_shapes(self) -> dict[tuple[int, ...], int]:
        return {self.frame_shape: 0}

    def dtypes(self) -> set[np.dtype[Any]]:
        return {FLOAT32}

    def decode(self, rows: Array, pad_value: Array | float) -> None:
        is_direct = rows.dtype == FLOAT32 and rows.flags.aligned
        if not (is_direct and self._batch.decode(rows, float(pad_value))):
            part = GeneralPart(self._requests, self._handles)
            if (part.lengths, list(part.frame_shapes())) != (self.lengths, [self.frame_shape]):
                raise CorruptError(f"{self._requests.place(0)}: the file changed during the read.")
            part.decode(rows, np.asarray(pad_value))

    def _fetch(self, threads: int) -> bool:
        requests = self._requests
        files = requests.by_file()
        if any(location.is_remote for location, _ in files):
            return False
        try:
            self._batch = kernel.native.Batch(
                requests.keys, requests.starts, requests.stops, requests.seals, threads
            )
        except TypeError:  # A key is not text.
            return False
        versions: dict[str, object] = {}
        while files:
            waiting = []
            for location, positions in files:
                try:
                    with self._handles._borrow(location, OpenFile.open) as file:
                        source, kind = file.source, _kernel_kind(file)
                        if kind is None or not isinstance(source, LocalSource):
                            return False
                        if versions.setdefault(location.key, source.version) != source.version:
                            return False  # It changed while we waited for the disk.
                        progress = self._batch.fetch(source.fd, source.size, kind, positions)
                except FeatstoreError:
                    return False
                if progress == _DECLINED:
                    return False
                if progress == _WAITING:
                    waiting.append((location, positions))
            files = waiting
        return True


def _kernel_kind(file: OpenFile) -> int | None:
    if file.kind == Kind.ARCHIVE:
        return _ARCHIVE
    if file.kind == Kind.HDF5:
        return None
    arithmetic = verdict_on(file.source.location.path, file.source.version).arithmetic
    if arithmetic is None:
        # The kernel reads an undecided file's stable chunks as x86 does.
        return _BARE_UNDECIDED if fallback.arithmetic() == Arithmetic.SEPARATE else None
    return _BARE_FUSED if arithmetic == Arithmetic.FUSED else _BARE_SEPARATE
