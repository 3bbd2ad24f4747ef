"""`ArrayInfo`: what a record's descriptor says."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from featstore.archive.fetch import fetch_descriptor
from featstore.format.descriptor import Descriptor
from featstore.format.layout import Codec
from featstore.reading.files import OpenFile
from featstore.reading.requests import Requests
from featstore.storage.source import Plan


@dataclass(frozen=True)
class ArrayInfo:
    id: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]  # as it reads back
    codec: str  # "lilcom" or "lossless"
    path: str  # a URL is given without its credentials
    key: str
    attrs: dict[str, Any]
    time_axis: int
    tick_power: int | None  # None for a lossless array
    chunk_frames: int

    @classmethod
    def of(cls, path: str, record: Descriptor) -> "ArrayInfo":
        layout = record.locator.layout
        return cls(
            record.id,
            layout.shape,
            layout.dtype,
            layout.codec.name.lower(),
            path,
            record.key,
            record.attrs,
            layout.time_axis,
            layout.tick_power if layout.codec == Codec.LILCOM else None,
            layout.chunk_frames,
        )


def describe(file: OpenFile, requests: Requests, position: int) -> Plan[tuple[str, Descriptor]]:
    key, seal = requests.keys[position], requests.seals[position] if requests.seals else None
    place, source = requests.place(position), file.source
    found = yield from fetch_descriptor(place, source.size, file.bounds(key), seal)
    return str(requests.locations[position]), found
