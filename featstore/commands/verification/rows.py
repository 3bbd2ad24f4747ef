"""Names damaged and lost rows. Past a limit it names runs of them, so that memory stays flat."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from featstore.archive.row_checks import CheckedPack
from featstore.commands.verification.findings import Finding
from featstore.format.archive_index import Entry
from featstore.format.fields import Fields
from featstore.format.row_ids import id_at

MAX_NAMED = 100_000  # in one file
IdsOfRun = Callable[[Entry], Sequence[str]]  # none if they are not known


class RowNamer:
    def __init__(self, path: str, ids_of: IdsOfRun) -> None:
        self._path, self._ids_of, self._room = path, ids_of, MAX_NAMED

    def damaged(self, checked: CheckedPack, fields: Fields) -> Iterator[Finding]:
        """One for each damaged field, or one for the row if all of several are."""
        rows = np.flatnonzero(checked.faults.any(axis=1)).tolist()
        names = {field.slot: field.name for field in fields}
        is_sample = bool(fields) or checked.faults.shape[1] > 1
        for number, row in enumerate(rows):
            id, slots = id_at(checked.pack.ids, row), np.flatnonzero(checked.faults[row]).tolist()
            if self._room <= 0 and (others := len(rows) - number - 1):
                cause = f"it is damaged, and so are {others:,} later rows of its pack."
                at = checked.offset_of(row, slots[0])
                yield Finding(self._path, at, id, cause, None, is_sample)
                return
            is_whole = len(slots) == checked.faults.shape[1] > 1
            for slot in slots[:1] if is_whole else slots:
                self._room -= 1
                at, field = checked.offset_of(row, slot), None if is_whole else names.get(slot)
                yield Finding(self._path, at, id, checked.cause(row, slot), field, is_sample)

    def lost(self, entry: Entry, at: int | None, cause: str, is_sample: bool) -> Iterator[Finding]:
        """For a run whose pack no longer says what its ids are."""
        ids = self._ids_of(entry) if self._room > 0 else ()
        self._room -= len(ids)
        if not ids and entry.frames > 1:
            cause += f" The same goes for the {entry.frames - 1:,} rows after it."
        return (Finding(self._path, at, id, cause, None, is_sample) for id in ids or [entry.id])
