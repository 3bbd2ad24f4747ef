"""The packed rows of a featstore archive, as a source."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from featstore.archive.fetch import RECOVER
from featstore.archive.packs import fetch_listed, fetch_pack
from featstore.codecs.chunks import find_codec
from featstore.codecs.rows import EncodedRows, damaged_slots
from featstore.errors import CorruptError, FeatstoreError, UsageError, quoted
from featstore.format.archive_index import Entry
from featstore.format.fields import Fields
from featstore.format.layout import Array, Layout
from featstore.format.pack import (
    RowRun,
    check_columns,
    format_row_key,
    parse_layouts,
    parse_parameters,
    parse_run_key,
)
from featstore.format.row_ids import as_row_ids, gathered, texts_of
from featstore.reading.read import fetch_slice
from featstore.sources.choices import Choices
from featstore.sources.handles import read_exactly
from featstore.sources.items import (
    Attrs,
    Convertible,
    LeftOut,
    SourceItem,
    SourceRows,
    SourceSample,
)
from featstore.storage.location import Location
from featstore.storage.source import Source, run_plan


@dataclass(frozen=True)
class StoredPack:
    location: Location
    run: RowRun
    seal: int
    fields: Fields
    layouts: tuple[Layout, ...]
    time_axis: int | None

    def origin(self, id: str, number: int) -> str:
        return f"{self.location}: {'sample' if self.fields else 'array'} {quoted(id)}"

    def item(self, id: str, number: int, attrs: Attrs) -> Convertible:
        place = self.origin(id, number)
        if not self.fields:
            return self._array(id, place, number, 0)._replace(attrs=attrs, time_axis=self.time_axis)
        values: dict[str, SourceItem | Array | bytes] = {}
        for field in self.fields:
            item = self._array(id, f"{place}, field {quoted(field.name)}", number, field.slot)
            if field.is_array:
                values[field.name] = item
            else:
                cell = np.asarray(item.fetch(None, None).values)
                values[field.name] = cell.tobytes() if field.is_string else cell.reshape(())
        return SourceSample(id, place, self.fields, values, attrs)

    def read(self, numbers: Array) -> tuple[list[EncodedRows], Array]:
        """The columns of the rows that are intact, and a mask of those."""
        read = partial(read_exactly, str(self.location), self.location)
        pack = run_plan(fetch_pack(self.run, self.seal), read)
        bounds, width = pack.head.bounds(), len(self.layouts)
        first, end = int(bounds[numbers[0] * width]), int(bounds[(numbers[-1] + 1) * width])
        data = read(pack.payload + first, end - first)
        starts, sizes = bounds[:-1].reshape(-1, width)[numbers] - first, pack.head.sizes[numbers]
        offsets, seals = starts.ravel() + pack.payload + first, np.full(starts.size, pack.seal)
        slots = damaged_slots(
            np.frombuffer(data, np.uint8), starts.ravel(), sizes.ravel(), offsets, seals
        )
        is_intact = np.ones(len(numbers), bool)
        is_intact[[slot // width for slot in slots]] = False
        columns = []
        for slot, parameters in enumerate(parse_parameters(pack.head.parameters)):
            rows = gathered(data, starts[is_intact, slot], sizes[is_intact, slot])
            contents = np.frombuffer(rows.data, np.uint8)
            columns.append(EncodedRows(self.layouts[slot], parameters, contents, rows.sizes))
        return columns, is_intact

    def _array(self, id: str, place: str, number: int, slot: int) -> SourceItem:
        layout = self.layouts[slot]
        key = format_row_key(self.run.payload, number, slot, self.seal)
        fetch = partial(fetch_slice, self.location, key, None)
        return SourceItem(id, place, fetch, layout.shape, layout.dtype)


def archive_rows(
    source: Source, fields: Fields, entry: Entry, stem: str, choices: Choices
) -> Iterator[SourceRows | LeftOut]:
    """For an entry that has the key of a run."""
    try:
        listed = run_plan(fetch_listed(entry), source.read)
        check_columns(listed.pack, fields, find_codec)
    except CorruptError as error:
        cause = f"{source.location}: {entry.frames:,} rows from {quoted(entry.id)} on: {error}"
        yield LeftOut(entry.id, f"{cause} {RECOVER}", is_failure=True)
        return
    pack, rows = listed
    layouts, run = parse_layouts(pack.head.layouts, find_codec), parse_run_key(entry.key)
    table = StoredPack(source.location, run, pack.seal, fields, layouts, choices.time_axis)
    attrs = pack.row_attrs.part(rows.start, rows.stop) if pack.row_attrs else pack.attrs
    block = SourceRows(table, listed.ids, np.arange(rows.start, rows.stop), attrs)
    if choices.datasets:
        block = block.where(list(map(choices.takes, texts_of(block.ids))))
    if block and choices.id_from:
        ids = [choices.id_of(stem, id, "path") for id in texts_of(block.ids)]
        try:
            block = replace(block, ids=as_row_ids(ids))
        except UsageError as error:
            raise FeatstoreError(f"{source.location}: {error}") from None
    if block:
        yield block
