"""Fetches one field of a sample, or what describes it, without the bytes of the others."""

from featstore.archive.fetch import RECOVER, check_bounds, check_slot_locator, fetch_record
from featstore.codecs.decoding import Slice
from featstore.codecs.lossless import ZSTD_PLANES
from featstore.errors import CorruptError, FeatstoreError, placed, quoted
from featstore.format.fields import Field, Fields
from featstore.format.layout import Array, Layout
from featstore.format.limits import MAX_CELL_BYTES, MAX_DESCRIPTOR_BYTES
from featstore.format.record import Descriptor, Locator, RecordFingerprint
from featstore.format.sample import (
    SampleDescriptor,
    SampleKey,
    Slot,
    mark,
    parse_cell,
    parse_sample_descriptor,
    parse_sample_key,
)
from featstore.storage.source import ByteRange, Plan


def fetch_field(
    place: str,
    file_size: int,
    key: str,
    field: Field,
    ends: tuple[int | None, int | None],
    expected: RecordFingerprint,
) -> Plan[Slice]:
    """The checksum of `expected` is the sample's seal."""
    slot = _parsed(place, key, field.slot + 1).slots[field.slot]
    if not slot.is_cell:
        return (yield from fetch_record(place, file_size, slot.bounds, *ends, expected, slot))
    check_bounds(place, slot.bounds, file_size)
    (data,) = yield [ByteRange(slot.offset, slot.end - slot.offset)]
    value = _cell(place, slot, data, expected)
    layout = _layout_of(value)
    start, stop = layout.clip(*ends)
    return Slice(place, layout, start, stop, values=value.reshape(-1)[start:stop])


def fetch_field_descriptor(
    place: str, file_size: int, key: str, field: Field, expected: RecordFingerprint
) -> Plan[Descriptor]:
    """A cell is described as a lossless array with no parts, since it has no storage key."""
    parsed = _parsed(place, key, field.slot + 1)
    slot = parsed.slots[field.slot]
    check_bounds(place, slot.bounds, file_size)
    size = (slot.end if slot.is_cell else slot.bounds[0]) - slot.offset
    label, head = yield [_label_range(place, parsed), ByteRange(slot.offset, size)]
    sample = _described(place, key, parsed, label, expected)
    if slot.is_cell:
        layout = _layout_of(_cell(place, slot, head, expected))
        locator = Locator(layout, (), (), mark(*expected), 0, 0, 0)
    else:
        locator = check_slot_locator(place, slot, head, expected)
    return Descriptor(sample.id, sample.attrs, locator, slot.bounds[0])


def fetch_sample_descriptor(
    place: str, file_size: int, key: str, fields: Fields, expected: RecordFingerprint
) -> Plan[SampleDescriptor]:
    parsed = _parsed(place, key, len(fields))
    check_bounds(place, parsed.slots[-1].bounds, file_size)
    slots = [slot for slot in parsed.slots if not slot.is_cell]
    ranges = [ByteRange(slot.offset, slot.bounds[0] - slot.offset) for slot in slots]
    label, *heads = yield [_label_range(place, parsed), *ranges]
    sample = _described(place, key, parsed, label, expected)
    names = {field.slot: field.name for field in fields}
    locators: list[Locator | None] = [None] * len(parsed.slots)
    for slot, head in zip(slots, heads, strict=True):
        named = f"{place}, field {quoted(names.get(slot.number))}"
        locators[slot.number] = check_slot_locator(named, slot, head, expected)
    return sample._replace(locators=locators)


def _parsed(place: str, key: str, least_slots: int) -> SampleKey:
    try:
        if len((parsed := parse_sample_key(key)).slots) < least_slots:
            raise CorruptError("its index entry has too few fields.")
    except CorruptError as error:
        raise placed(error, place, RECOVER) from None
    return parsed


def _label_range(place: str, key: SampleKey) -> ByteRange:
    if not 0 < (size := key.slots[0].offset - key.offset) <= MAX_DESCRIPTOR_BYTES:
        raise CorruptError(f"{place}: its index entry is malformed. {RECOVER}")
    return ByteRange(key.offset, size)


def _described(
    place: str, key: str, parsed: SampleKey, label: bytes, expected: RecordFingerprint
) -> SampleDescriptor:
    try:
        sample = parse_sample_descriptor(parsed.offset, label)
    except CorruptError as error:
        raise placed(error, place, "Run `featstore verify`.") from None
    if (sample.key, sample.seal) != (key, expected.checksum):
        raise CorruptError(
            f"{place}: another sample lies at byte {parsed.offset:,}, so the file was rewritten. "
            "Open the store again."
        )
    return sample


def _cell(place: str, slot: Slot, data: bytes, expected: RecordFingerprint) -> Array:
    try:
        return parse_cell(slot.offset, data, expected.checksum)
    except FeatstoreError as error:
        raise placed(error, place, RECOVER if isinstance(error, CorruptError) else "") from None


def _layout_of(cell: Array) -> Layout:
    return Layout(cell.shape, cell.dtype, 0, MAX_CELL_BYTES, ZSTD_PLANES)
