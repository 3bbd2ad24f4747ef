"""Goes through a store's samples in bounded memory, with every kind of field seen as an array."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from featstore.archive.descriptor_pages import PAGE_RECORDS
from featstore.archive.fetch import RECOVER
from featstore.codecs.decoding import Slice
from featstore.codecs.lossless import ZSTD_PLANES
from featstore.commands.stored_rows import RowBlock, Takes, ids_in, stretches, stretches_at
from featstore.errors import CorruptError, FeatstoreError, UsageError, placed, quoted
from featstore.format.fields import Field, Fields, check_known
from featstore.format.layout import Array, Layout
from featstore.format.limits import MAX_CELL_BYTES
from featstore.format.record import Descriptor
from featstore.format.sample import SampleDescriptor, parse_cell, parse_sample_key
from featstore.reading.files import OpenFile
from featstore.reading.read import decode_slice, fetch_slice, run_plans
from featstore.reading.requests import Requests
from featstore.runs import bounded_runs
from featstore.sources.items import Fetch
from featstore.storage.location import Location
from featstore.storage.source import ByteRange, Plan
from featstore.store.store import Store, view_of
from featstore.store.view import View

_PAGE_BYTES = 2**20  # Attributes and small values take many times that once they are parsed.


class StoredField(NamedTuple):
    """A number is a 0-d array, and text or bytes a run of uint8."""

    field: Field
    layout: Layout
    size: int  # on disk
    key: str | None  # of one that is no cell
    fetch: Fetch
    cell: Array | None = None  # the value itself, if it is small

    def read(self, start: int | None = None, stop: int | None = None) -> Array:
        if self.cell is None:
            return decode_slice(self.fetch(start, stop))
        return self.cell[start:stop] if self.cell.shape else self.cell


class StoredSample(NamedTuple):
    id: str
    path: str
    attrs: dict[str, Any]
    fields: list[StoredField]


def named_fields(fields: Fields, names: Sequence[str], place: Location) -> Fields:
    """Those that `--field` names, or all."""
    if names and not fields:
        raise UsageError(
            f"{place} holds plain arrays, so it has no field {quoted(names[0])}. Leave out --field."
        )
    by_name = {field.name: field for field in fields}
    check_known("--field", names, by_name)
    return tuple(by_name[name] for name in dict.fromkeys(names)) or fields


def stored_samples(
    store: Store, fields: Fields, takes: Takes = None
) -> Iterator[tuple[str, StoredSample | FeatstoreError]]:
    view = view_of(store)
    for stretch in stretches(view, takes):
        yield from samples_in(view, stretch, fields, takes)


def samples_in(
    view: View, stretch: RowBlock | range, fields: Fields, takes: Takes = None
) -> Iterator[tuple[str, StoredSample | FeatstoreError]]:
    if isinstance(stretch, RowBlock):
        yield from ((id, _of_row(stretch, row, fields)) for row, id in enumerate(stretch.ids))
        return
    sized = _with_sizes(view, filter(takes, ids_in(view, stretch)))
    for run in bounded_runs(sized, lambda pair: pair[1], PAGE_RECORDS, _PAGE_BYTES):
        page = [id for id, _ in run]
        yield from zip(page, _unpacked(view, page, fields), strict=True)


def look_up(view: View, id: str, fields: Fields) -> StoredSample | FeatstoreError:
    (stretch,) = stretches_at(view, np.array(view.positions_of([id])))
    return next(samples_in(view, stretch, fields))[1]


def _unpacked(
    view: View, ids: Sequence[str], fields: Fields
) -> list[StoredSample | FeatstoreError]:
    found = run_plans(view.by_id(ids), view.handles, partial(_plan, fields))
    return [one if isinstance(one, FeatstoreError) else one[1] for one in found]


def _of_row(block: RowBlock, row: int, fields: Fields) -> StoredSample | FeatstoreError:
    stored = []
    try:
        for field in fields:
            layout, size = block.layout(field), int(block.sizes(field)[row])
            if field.is_array:
                fetch = partial(block.fetch, field, row)
                stored.append(StoredField(field, layout, size, block.key(field, row), fetch))
                continue
            cell = block.value(field, row)
            layout = layout._replace(shape=cell.shape, chunk_frames=max(cell.size, 1))
            fetch = partial(_fetch_cell, str(block.location), layout, cell)
            stored.append(StoredField(field, layout, size, None, fetch, cell))
        return StoredSample(block.ids[row], str(block.location), block.attrs(row), stored)
    except FeatstoreError as error:
        return error.with_traceback(None)


def _with_sizes(view: View, ids: Iterator[str]) -> Iterator[tuple[str, int]]:
    while run := list(islice(ids, PAGE_RECORDS)):
        yield from zip(run, map(_size_in_memory, view.by_id(run).keys), strict=True)


def _size_in_memory(key: str) -> int:
    try:
        offset, slots = parse_sample_key(key)
    except FeatstoreError:  # Reading the sample will report it.
        return _PAGE_BYTES
    heads = (slot.end if slot.is_cell else slot.bounds[0] for slot in slots)
    return slots[0].offset - offset + sum(heads) - sum(slot.offset for slot in slots)


def _plan(fields: Fields, file: OpenFile, requests: Requests, item: int) -> Plan[StoredSample]:
    """The cells follow the descriptor, so asking for them together costs no further request."""
    place, key = requests.place(item), requests.keys[item]
    describing = file.describe_sample(requests, item)
    heads = next(describing)  # It has checked the key.
    slots = parse_sample_key(key).slots
    cells = [slots[field.slot] for field in fields if slots[field.slot].is_cell]
    answers = yield [*heads, *(ByteRange(slot.offset, slot.end - slot.offset) for slot in cells)]
    try:
        describing.send(answers[: len(heads)])
    except StopIteration as end:
        sample: SampleDescriptor = end.value
    contents, location, stored = iter(answers[len(heads) :]), requests.location(item), []
    for field in fields:
        slot, named = slots[field.slot], f"{place}, field {quoted(field.name)}"
        size = slot.end - slot.offset
        if record := sample.record(field.slot):
            fetch: Fetch = partial(_fetch_record, field, location, record)
            one = StoredField(field, record.locator.layout, size, record.key, fetch)
        else:
            try:
                cell = parse_cell(slot.offset, next(contents), sample.seal)
            except FeatstoreError as error:
                raise placed(error, named, RECOVER * isinstance(error, CorruptError)) from None
            layout = Layout(cell.shape, cell.dtype, 0, MAX_CELL_BYTES, ZSTD_PLANES)
            one = StoredField(
                field, layout, size, None, partial(_fetch_cell, named, layout, cell), cell
            )
        if not _is_of_its_kind(one):
            raise CorruptError(f"{named}: its value is not {field.kind.phrase}. {RECOVER}")
        stored.append(one)
    return StoredSample(sample.id, str(location), sample.attrs, stored)


def _is_of_its_kind(one: StoredField) -> bool:
    if one.field.is_string:
        return len(one.layout.shape) == 1 and one.layout.dtype == np.uint8
    return bool(one.layout.shape) == one.field.is_array


def _fetch_record(
    field: Field, location: Location, record: Descriptor, start: int | None, stop: int | None
) -> Slice:
    try:
        return fetch_slice(location, record.key, record.locator.fingerprint, start, stop)
    except FeatstoreError as error:
        raise placed(error, f"field {quoted(field.name)}") from None


def _fetch_cell(
    place: str, layout: Layout, cell: Array, start: int | None, stop: int | None
) -> Slice:
    start, stop = layout.clip(start, stop)
    return Slice(place, layout, start, stop, values=cell.reshape(-1)[start:stop])
