"""A store index that lists packed rows, and perhaps records among them."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np

from featstore.format.blocks import crc32c
from featstore.format.layout import Array
from featstore.format.record import FINGERPRINT
from featstore.format.row_ids import Strings
from featstore.store.index.format import Header
from featstore.store.index.pack_tables import PackTables, distinct, merged
from featstore.store.index.reader import IndexEntries, Positions, StoreIndex

_PAGE = 2**14


class PackedIndex(StoreIndex):
    """The methods that it overrides count records alone, and these count rows too."""

    def _count_rows(self, header: Header) -> int:
        start = header.sections().packs
        sizes = np.array([min(member.size, 2**62) for member in self.members], np.int64)
        self.packs = PackTables(self.gather, start, header.packs_size, header.arrays, sizes)
        return self.packs.rows

    def find(self, ids: Iterable[object]) -> list[int]:
        ids = list(ids)
        positions = self.packs.find(_as_strings(ids))
        if self.records:
            positions = np.maximum(positions, self._find_records(ids))
        found: list[int] = positions.tolist()
        return found

    def ids_at(self, positions: Positions) -> list[str]:
        is_row, runs, rows, records = self.packs.at(np.asarray(positions, np.int64))
        return merged(~is_row, super().ids_at(records), self.packs.ids(runs[is_row], rows[is_row]))

    def entries_at(self, positions: Positions) -> IndexEntries:
        wanted = np.asarray(positions, np.int64)
        found = self.packs.at(wanted)
        records = super().entries_at(found.records)
        if len(found.records) == len(wanted):
            return records
        archives, keys = self.packs.archives(found), [""] * len(wanted)
        fingerprints = None
        if records.keys:
            archives[~found.is_row] = np.take(records.archives, records.file_of)
            keys = merged(~found.is_row, records.keys, keys[len(records.keys) :])
            packed = np.zeros(len(wanted), f"V{FINGERPRINT.size}")
            packed[~found.is_row] = np.frombuffer(records.fingerprints or b"", packed.dtype)
            fingerprints = packed.tobytes()
        used, file_of = distinct(archives, len(self.members))
        rows = self.packs.rows_at(wanted, found, file_of)
        return IndexEntries(used, file_of.tolist(), keys, fingerprints, rows)

    def lengths(self) -> Array:
        return self.packs.lengths(0, super().lengths())

    def frames_in_slot(self, slot: int) -> Array:
        return self.packs.lengths(slot, super().frames_in_slot(slot))

    def have_equal_frames(self, slots: Sequence[int]) -> bool:
        return self.packs.have_equal_frames(slots) and super().have_equal_frames(slots)

    def lengths_at(self, position: int) -> list[int]:
        if rows := self.entries_at([position]).rows:
            slots = [field.slot for field in self.fields if field.is_array] if self.fields else [0]
            return [rows.columns[slot][0][0].layout.frames for slot in sorted(slots)]
        return super().lengths_at(int(self.packs.at(np.array([position])).records[0]))

    def ids_checksum(self, positions: Array | None) -> int:
        chosen = b"" if positions is None else positions.astype("<u4").tobytes()
        return crc32c(chosen, self.packs.ids_checksum)

    def repeats(self, suspects: Array) -> Iterator[tuple[int, int]]:
        """Pairs of positions with one id, where one is a row. `suspects` are `PackSection`'s."""
        if overlap := self.packs.overlap():
            yield overlap
        hashes, positions = suspects >> np.uint64(32), suspects.astype(np.uint32).astype(np.int64)
        start = 0
        while start < len(suspects):
            stop = int(hashes.searchsorted(hashes[start : start + _PAGE][-1], "right"))
            seen: dict[str, int] = {}
            for id, position in zip(
                self.ids_at(positions[start:stop]), positions[start:stop].tolist(), strict=True
            ):
                if seen.setdefault(id, position) != position:
                    yield seen[id], position
            start = stop
        records = (
            np.arange(at, min(at + _PAGE, self.records)) for at in range(0, self.records, _PAGE)
        )
        for page, find in chain(
            ((self.packs.positions_of_records(numbers), self.packs.find) for numbers in records),
            (
                (np.array(run), self.packs.find_numbered)
                for run in self.packs.named_beside_numbered()
            ),
        ):
            others = find(_as_strings(self.ids_at(page)))
            yield from zip(page[others >= 0].tolist(), others[others >= 0].tolist(), strict=True)

    def _find_records(self, ids: list[object]) -> Array:
        return self.packs.positions_of_records(np.array(super().find(ids), np.int64))


def _as_strings(ids: Iterable[object]) -> Strings:
    """What cannot be an id becomes a byte that is in none."""
    return Strings.of(
        [id.encode(errors="surrogatepass") if isinstance(id, str) and id else b"\xff" for id in ids]
    )
