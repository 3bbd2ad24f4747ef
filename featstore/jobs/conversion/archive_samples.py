"""The samples of a featstore archive, as a source. Cells are read now, and the rest by a worker."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial

from featstore.archive.descriptor_pages import PAGE_RECORDS
from featstore.archive.fetch import RECOVER
from featstore.archive.fetch_sample import fetch_sample_descriptor
from featstore.errors import CorruptError, FeatstoreError, placed, quoted
from featstore.format.archive_index import Entry
from featstore.format.blocks import hash_id
from featstore.format.fields import Field, Fields
from featstore.format.layout import Array
from featstore.format.record import RecordFingerprint
from featstore.format.sample import Slot, parse_cell, parse_sample_key
from featstore.reading.files import OpenFile
from featstore.reading.read import fetch_slice, run_plans
from featstore.reading.requests import Requests
from featstore.runs import bounded_runs
from featstore.sources.items import LeftOut, SourceItem, SourceSample
from featstore.storage.handles import default_cache
from featstore.storage.location import Location
from featstore.storage.source import ByteRange, Plan

_PAGE_BYTES = 2**20


def archive_samples(
    location: Location, fields: Fields, entries: Iterable[Entry]
) -> Iterator[SourceSample | LeftOut]:
    """One that is damaged costs only itself."""
    for page in bounded_runs(entries, _listed_bytes, PAGE_RECORDS, _PAGE_BYTES):
        keys, ids = [entry.key for entry in page], [entry.id for entry in page]
        requests = Requests([location], [0] * len(page), keys, ids=ids)
        results = run_plans(requests, default_cache(), partial(_fetch, fields, page))
        for id, found in zip(ids, results, strict=True):
            if isinstance(found, FeatstoreError):
                yield LeftOut(id, str(found), is_failure=True)
            else:
                yield found[1]


def _listed_bytes(entry: Entry) -> int:
    """Those of the descriptor, the cells and the locators."""
    with suppress(CorruptError):  # Reading the sample will report it.
        offset, slots = parse_sample_key(entry.key)
        payloads = sum(slot.end - slot.bounds[0] for slot in slots if not slot.is_cell)
        return slots[-1].end - offset - payloads
    return 0


def _fetch(
    fields: Fields, page: list[Entry], file: OpenFile, requests: Requests, item: int
) -> Plan[SourceSample]:
    entry, location = page[item], requests.location(item)
    place = f"{location}: sample {quoted(entry.id)}"
    expected = RecordFingerprint(hash_id(entry.id.encode()), entry.checksum)
    sample = yield from fetch_sample_descriptor(
        place, file.source.size, entry.key, fields, expected
    )
    slots = [slot for slot in sample.slots if slot.is_cell]
    ranges = [ByteRange(slot.offset, slot.end - slot.offset) for slot in slots]
    cells = dict(zip((s.number for s in slots), (yield ranges) if slots else (), strict=True))
    values: dict[str, SourceItem | Array | bytes] = {}
    for field in fields:
        slot, origin = sample.slots[field.slot], f"{place}, field {quoted(field.name)}"
        if locator := sample.locators[field.slot]:
            layout = locator.layout
            values[field.name] = SourceItem(
                entry.id,
                origin,
                partial(fetch_slice, location, slot.key, locator.fingerprint),
                layout.shape,
                layout.dtype,
                frame_shape=layout.frame_shape,
            )
        else:
            values[field.name] = _value(origin, field, slot, cells[field.slot], sample.seal)
    return SourceSample(entry.id, place, fields, values, sample.attrs)


def _value(place: str, field: Field, slot: Slot, cell: bytes, seal: int) -> Array | bytes:
    try:
        value = parse_cell(slot.offset, cell, seal)
        if field.is_array or field.is_string != bool(value.ndim):
            raise CorruptError(f"its value at byte {slot.offset:,} is not {field.kind.phrase}.")
    except FeatstoreError as error:
        raise placed(error, place, RECOVER if isinstance(error, CorruptError) else "") from None
    return value.tobytes() if field.is_string else value
