"""A deep scan that also tests what no checksum shows: that blocks fit their archive's fields."""

from collections.abc import Iterator
from contextlib import suppress

from featstore.archive.listing import entry_of
from featstore.archive.row_checks import CheckedPack, check_pack
from featstore.archive.scan import Block, Gap, Scanner
from featstore.archive.slot_kinds import (
    Kinds,
    kinds_of_cell,
    kinds_of_record,
    made_up_fields,
)
from featstore.codecs.chunks import find_codec
from featstore.errors import CorruptError, VersionError
from featstore.format.archive_index import Entry, parse_index
from featstore.format.blocks import (
    HEADER_SIZE,
    LEAD_SIZE,
    PACK,
    RECORD,
    SAMPLE,
    Lead,
    crc32c,
    hash_id,
    parse_lead,
)
from featstore.format.fields import Field, FieldKind, Fields, difference, pack_fields
from featstore.format.pack import PackDescriptor, check_columns, parse_pack_descriptor, seal_of
from featstore.format.record import PREFIX_SIZE, Locator, descriptor_size
from featstore.format.row_ids import id_at
from featstore.format.sample import (
    SampleDescriptor,
    SampleKey,
    Slot,
    mark,
    parse_sample_descriptor,
)
from featstore.storage.source import Source

_MAX_MISSING_BYTES = 2**28  # of a pack that was cut short. No writer makes one this large.


class StrictScanner(Scanner):
    """A deep scan that also tests what no checksum shows: that blocks fit the archive's fields.

    It tests each slot while the scan has its bytes in memory, so a remote file is fetched only
    once.
    """

    def __init__(self, source: Source) -> None:
        super().__init__(source, deep=True)
        self.holds: bytes | None = None  # RECORD or SAMPLE, from the first intact one on
        self.spoiled: list[Entry] = []  # damaged samples whose descriptors are intact
        self.checked: CheckedPack | None = None  # the last pack. Its rows may be damaged.
        self._by_slot: dict[int, Field] = {}
        # If the field names are lost: the kinds that each slot could be in all samples so far, and
        # in the current one.
        self._possible: list[Kinds] = []
        self._kinds: list[Kinds] = []

    @property
    def made_up(self) -> Fields:
        """Invented fields that fit the intact samples, if no block names the real ones."""
        return () if self.fields else made_up_fields(self._possible)

    @property
    def has_samples(self) -> bool:
        return bool(self.fields or self.spoiled) or self.holds == SAMPLE

    def entries_of(self, index: Block) -> Iterator[Entry]:
        return parse_index(self._read(index.offset, index.end - index.offset)).each()

    def pack_at(self, at: int) -> PackDescriptor:
        size = descriptor_size(at, self._read(at, PREFIX_SIZE), self._end - at)
        return parse_pack_descriptor(at, self._read(at, size), find_codec)

    def cut_pack(self, tail: Gap) -> CheckedPack | None:
        """Returns the pack that a torn tail begins, if it fits the archive."""
        lead = parse_lead(tail.offset, self._read(tail.offset, LEAD_SIZE))
        if lead and lead.kind == PACK and tail.offset + lead.size - tail.end <= _MAX_MISSING_BYTES:
            with suppress(CorruptError, VersionError):
                if isinstance(self._examine_pack(tail.offset, lead), Block):
                    return self.checked
        return None

    def field_at(self, slot: Slot) -> Field | None:
        if self.fields and not self._by_slot:
            self._by_slot = {field.slot: field for field in self.fields}
        return self._by_slot.get(slot.number)

    def faults(self, entry: Entry, key: SampleKey) -> Iterator[tuple[Slot | None, str]]:
        """Yields each damaged slot of a sample with the cause, and None for its descriptor."""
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
        elif found.sample and not (
            self.fields or self.holds == RECORD or self._narrow(self._kinds)
        ):
            return Gap(
                at, found.end, f"the sample at byte {at:,} has other fields.", found.sample.id
            )
        return found

    def _examine_pack(self, at: int, lead: Lead) -> Block | Gap:
        pack, end = self.pack_at(at), at + lead.size
        if not self._has_sought_fields and not self.fields:
            self._has_sought_fields, self.fields = True, self._later_fields(end)
        if self.fields or self.holds == RECORD:
            check_columns(pack, self.fields, find_codec)
        self.checked = check_pack(pack, self._read(pack.payload, end - pack.payload), self.fields)
        kinds = self.checked.kinds
        if self.fields:
            self.holds = SAMPLE
        elif self.holds == RECORD or (self.holds is None and self._is_plain(self.checked)):
            self.holds = RECORD
        elif self._narrow(kinds):
            self.holds = SAMPLE
        else:
            return Gap(at, end, f"the pack at byte {at:,} has other fields.", id_at(pack.ids, 0))
        return Block(at, end, lead.kind, None, None, pack)

    def _is_plain(self, checked: CheckedPack) -> bool:
        """Tells whether a first pack has no field names, from its checksum, which covers them."""
        pack, kinds = checked.pack, checked.kinds
        if len(kinds) > 1 or FieldKind.BYTES in kinds[0]:
            return False
        if pack.offset == HEADER_SIZE or not checked.is_intact.all():
            return True
        descriptor = self._read(pack.offset, pack.payload - pack.offset)
        checksum = crc32c(checked.content(0), crc32c(pack_fields(())))
        return seal_of(pack.offset, descriptor, checksum) == pack.seal

    def _narrow(self, kinds: list[Kinds]) -> bool:
        """Narrows the possible kinds by these slots. Returns False if no fields fit them all."""
        before = self._possible or kinds
        possible = list(map(set.intersection, before, kinds))
        if len(before) != len(kinds) or not (
            possible == self._possible or made_up_fields(possible)
        ):
            return False
        self._possible = possible
        return True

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
