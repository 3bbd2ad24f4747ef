"""A deep scan that also tests what no checksum shows: that blocks fit their archive's fields."""

from collections.abc import Iterator

from featstore.archive.listing import entry_of
from featstore.archive.scan import Block, Gap, Scanner
from featstore.archive.slot_kinds import (
    Kinds,
    kinds_of_cell,
    kinds_of_record,
    made_up_fields,
)
from featstore.errors import CorruptError
from featstore.format.archive_index import Entry, parse_index
from featstore.format.blocks import LEAD_SIZE, RECORD, SAMPLE, Lead, parse_lead
from featstore.format.checksum import hash_id
from featstore.format.descriptor import PREFIX_SIZE, descriptor_size
from featstore.format.fields import Field, FieldKind, Fields, difference
from featstore.format.locator import Locator
from featstore.format.sample import (
    SampleDescriptor,
    SampleKey,
    Slot,
    mark,
    parse_sample_descriptor,
)
from featstore.storage.source import Source


class StrictScanner(Scanner):
    """It tests each slot while the scan has its bytes at hand, so a URL is fetched only once."""

    def __init__(self, source: Source) -> None:
        super().__init__(source, deep=True)
        self.holds: bytes | None = None  # RECORD or SAMPLE, from the first intact one on
        self.spoiled: list[Entry] = []  # damaged samples whose descriptors are intact
        self._by_slot: dict[int, Field] = {}
        # While the names are lost: what each slot could be in all samples so far, and in this one.
        self._possible: list[Kinds] = []
        self._kinds: list[Kinds] = []

    @property
    def made_up(self) -> Fields:
        """Fields that fit the intact samples, if no block names them."""
        return () if self.fields else made_up_fields(self._possible)

    @property
    def has_samples(self) -> bool:
        return bool(self.fields or self.spoiled) or self.holds == SAMPLE

    def entries_of(self, index: Block) -> Iterator[Entry]:
        return parse_index(self._read(index.offset, index.end - index.offset)).each()

    def field_at(self, slot: Slot) -> Field | None:
        if self.fields and not self._by_slot:
            self._by_slot = {field.slot: field for field in self.fields}
        return self._by_slot.get(slot.number)

    def faults(self, entry: Entry, key: SampleKey) -> Iterator[tuple[Slot | None, str]]:
        """Each damaged part of a sample and the cause. The descriptor is no slot."""
        try:
            if (lead := parse_lead(key.offset, self._read(key.offset, LEAD_SIZE))) is None:
                raise CorruptError(f"no intact block starts at byte {key.offset:,}.")
            self._descriptor_at(key.offset, lead)
        except CorruptError as error:
            yield None, str(error)
        for slot in key.slots:
            try:
                self._check_slot(
                    slot, entry.checksum, mark(hash_id(entry.id.encode()), entry.checksum)
                )
            except CorruptError as error:
                yield slot, str(error)

    def _examine(self, at: int, lead: Lead, is_doubted: bool) -> Block | Gap:
        found = super()._examine(at, lead, is_doubted)
        if isinstance(found, Block) and found.kind in (RECORD, SAMPLE):
            self.holds = self.holds or found.kind
            if found.kind != self.holds and (own := found.descriptor or found.sample):
                cause = f"the block at byte {at:,} mixes plain arrays and samples in one archive."
                return Gap(at, found.end, cause, own.id)
        return found

    def _examine_sample(self, at: int, lead: Lead) -> Block | Gap:
        self._kinds = []
        found = super()._examine_sample(at, lead)
        if isinstance(found, Gap):
            self.spoiled.append(entry_of(self._descriptor_at(at, lead)))
        elif found.sample and not self.fields and self.holds != RECORD:
            before = self._possible or self._kinds
            possible = list(map(set.intersection, before, self._kinds))
            is_alike = possible == self._possible or made_up_fields(possible)
            if len(before) != len(self._kinds) or not is_alike:
                cause = f"the sample at byte {at:,} has other fields."
                return Gap(at, found.end, cause, found.sample.id)
            self._possible = possible
        return found

    def _check_slot(self, slot: Slot, seal: int, expected: int) -> Locator | None:
        named = field.kind if (field := self.field_at(slot)) else None
        if locator := None if slot.is_cell else super()._check_slot(slot, seal, expected):
            kinds = kinds_of_record(self._read, slot, locator.layout, named)
        else:
            kinds = kinds_of_cell(self._read, slot, seal)
        if named is None:
            self._kinds.append(kinds)
        elif named not in kinds:
            is_garbled = named is FieldKind.TEXT and FieldKind.BYTES in kinds
            wanted = "valid UTF-8" if is_garbled else named.phrase
            raise CorruptError(f"its value at byte {slot.offset:,} is not {wanted}.")
        return locator

    def _fields_at(self, at: int, lead: Lead) -> Fields:
        fields = super()._fields_at(at, lead)
        is_settled = self.fields or self.holds
        if is_settled and (problem := difference(fields, self.fields, "the archive")):
            raise CorruptError(f"the archive index at byte {at:,} {problem}.")
        return fields

    def _descriptor_at(self, at: int, lead: Lead) -> SampleDescriptor:
        size = descriptor_size(at, self._read(at, PREFIX_SIZE), lead.size)
        return parse_sample_descriptor(at, self._read(at, size))
