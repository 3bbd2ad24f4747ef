"""`ArrayInfo` and `SampleInfo`: what a descriptor says."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from featstore.format.record import Descriptor
from featstore.storage.location import Location


@dataclass(frozen=True)
class ArrayInfo:
    id: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]  # as it reads back
    codec: str  # "lilcom", "grid" or "lossless"
    path: str  # a URL is given without its credentials
    key: str
    attrs: dict[str, Any]
    time_axis: int
    tick_power: int | None  # None for a lossless array, or one with a relative error
    chunk_frames: int
    relative_error: float | None = None

    @classmethod
    def of(cls, archive: Location, record: Descriptor) -> "ArrayInfo":
        layout = record.locator.layout
        return cls(
            record.id,
            layout.shape,
            layout.dtype,
            layout.codec.name,
            str(archive),
            record.key,
            record.attrs,
            layout.time_axis,
            layout.tick_power if layout.codec.has_step else None,
            layout.chunk_frames,
            layout.relative_error or None,
        )


@dataclass(frozen=True)
class SampleInfo:
    id: str
    path: str
    attrs: dict[str, Any]
    fields: dict[str, ArrayInfo]  # the array fields
