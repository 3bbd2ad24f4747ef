"""What descriptors say about an item: `ArrayInfo`, `SampleInfo`, and the same for a packed row."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from featstore.archive.fetch import RECOVER
from featstore.archive.packs import fetch_pack
from featstore.errors import CorruptError, FeatstoreError, placed
from featstore.format.blocks import CHECKSUM_SIZE
from featstore.format.fields import Fields
from featstore.format.layout import Array
from featstore.format.pack import PackDescriptor, RowRun, format_row_key, parse_run_key
from featstore.format.record import Descriptor, Locator
from featstore.format.sample import SampleDescriptor, Slot
from featstore.reading.files import OpenFile
from featstore.reading.read import run_plans
from featstore.reading.requests import Requests
from featstore.runs import bounded_runs
from featstore.storage.handles import HandleCache
from featstore.storage.location import Location
from featstore.storage.source import Plan
from featstore.store.index.reader import PackedIndex

_PACKS_AT_ONCE, _BYTES_AT_ONCE = 256, 2**22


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


class DescribedRow(NamedTuple):
    """A packed row, which has no descriptor of its own, in the terms of a record or a sample."""

    location: Location
    id: str
    attrs: dict[str, Any]
    seal: int
    bounds: list[int]
    locators: list[Locator]  # by slot
    keys: list[str]

    def as_record(self, slot: int) -> tuple[Location, Descriptor]:
        found = self.locators[slot], self.bounds[slot], self.keys[slot]
        return self.location, Descriptor(self.id, self.attrs, *found)

    def as_sample(self, fields: Fields) -> tuple[Location, SampleDescriptor]:
        arrays = {field.slot for field in fields if field.is_array}
        slots = [
            Slot(n, self.bounds[n], self.bounds[n : n + 2], one.layout.frames if n in arrays else 1)
            for n, one in enumerate(self.locators)
        ]
        locators = [one if n in arrays else None for n, one in enumerate(self.locators)]
        return self.location, SampleDescriptor(
            self.id, self.attrs, self.seal, "", slots, locators, self.keys
        )


def describe_rows(
    index: PackedIndex, requests: Requests, positions: Array, ids: list[str], handles: HandleCache
) -> Iterator[tuple[int, DescribedRow | FeatstoreError]]:
    """Describes each item of the requests that is a row. Only attributes cost a read."""
    rows, found = requests.rows, index.packs.at(positions)
    assert rows

    def describe(item: int, run: RowRun, pack: PackDescriptor | None) -> DescribedRow:
        row, seal = run.first + int(found.rows[item]), int(rows.seals[item])
        bounds, locators, keys = rows.bounds[item].tolist(), [], []
        for slot, (codings, coding_of) in enumerate(rows.columns):
            size = bounds[slot + 1] - bounds[slot] - CHECKSUM_SIZE
            locators.append(Locator(codings[coding_of[item]].layout, [size], [], 0, 0, seal, 0))
            keys.append(format_row_key(run.payload, row, slot, seal))
        attrs = pack.attrs_of(row) if pack else {}
        return DescribedRow(requests.location(item), ids[item], attrs, seal, bounds, locators, keys)

    items_of: dict[int, list[int]] = {}
    for item in rows.order.tolist():
        items_of.setdefault(int(found.runs[item]), []).append(item)
    runs = [(*index.packs.run(number), items) for number, items in items_of.items()]
    for page in bounded_runs(
        runs, lambda one: one[0].payload - one[0].offset, _PACKS_AT_ONCE, _BYTES_AT_ONCE
    ):
        with_attrs = [(run, items[0]) for run, has_attrs, items in page if has_attrs]
        packs = _fetch_packs(requests, with_attrs, handles)
        for run, has_attrs, items in page:
            pack = next(packs) if has_attrs else None
            for item in items:
                try:
                    if isinstance(pack, FeatstoreError):
                        raise type(pack)(*pack.args)
                    yield item, describe(item, run, pack)
                except FeatstoreError as error:
                    advice = RECOVER if isinstance(error, CorruptError) else ""
                    yield item, placed(error, requests.origin(item), advice)


def _fetch_packs(
    requests: Requests, runs: list[tuple[RowRun, int]], handles: HandleCache
) -> Iterator[PackDescriptor | FeatstoreError]:
    """Fetches the descriptor of each run's pack. Each run comes with one of its items."""
    assert requests.rows
    seals = [int(requests.rows.seals[item]) for _, item in runs]

    def plan(_: OpenFile, own: Requests, number: int) -> Plan[PackDescriptor]:
        return fetch_pack(parse_run_key(own.keys[number]), seals[number])

    own = Requests.in_files(
        [requests.location(item) for _, item in runs], [run.key for run, _ in runs]
    )
    return (
        one if isinstance(one, FeatstoreError) else one[1] for one in run_plans(own, handles, plan)
    )
