"""Reads with the Python planners, which otherwise only explain the kernel's failures.

They must fail exactly where the kernel does, or an error would name the wrong cause.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np

from featstore.format.layout import Array
from featstore.reading.kernel_pipeline import RowKeyPipeline
from featstore.reading.requests import Requests


class _Planned(RowKeyPipeline):
    def decode_joined(self, joined: Array, items: Sequence[int]) -> None:
        """The planners return a sample's cells as values, which the kernel cannot join."""
        lengths = self.measure().lengths
        outs = np.split(joined, np.cumsum([lengths[item] for item in items], dtype=int))
        self.decode(None, (), None, dict(zip(items, outs, strict=False)), joined.dtype)


@contextmanager
def planning_in_python() -> Iterator[None]:
    def planned(fields: Sequence[Requests], threads: int) -> list[_Planned]:
        return list(map(_Planned, fields))

    with patch("featstore.reading.read.kernel_pipelines", planned):
        yield
