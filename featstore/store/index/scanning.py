"""Scans the items at some positions of a store index, a page at a time."""

from collections.abc import Callable

import numpy as np

from featstore.format.layout import Array
from featstore.format.listed import Listed
from featstore.format.record import FINGERPRINT
from featstore.groups import Scan
from featstore.reading.stored_columns import Pack, PackedRows
from featstore.reading.stored_groups import ScanRequest, record_groups, row_groups
from featstore.runs import PAGE_RECORDS, stretches
from featstore.storage.handles import HandleCache
from featstore.storage.location import Location
from featstore.store.index.format import Member
from featstore.store.index.reader import StoreIndex

Locate = Callable[[Member], Location]


def pages_of(positions: Array, index: StoreIndex) -> list[Array]:
    """Cuts positions into pages for `scan_page`. A page has only rows, or only records."""
    is_row, pages = index.is_row(positions), list[Array]()
    for first, end in stretches(np.diff(is_row), len(positions)):
        step = end - first if is_row[first] else PAGE_RECORDS
        pages += (positions[at : min(at + step, end)] for at in range(first, end, step))
    return pages


def scan_page(page: Array, locate: Locate, request: ScanRequest, index: StoreIndex) -> Scan:
    """Looks up a page now, and returns a scan of it that no longer needs the index."""
    if index.is_row(page[:1])[0]:
        return row_groups(_look_up_rows(page, locate, request.handles, index), request)
    return record_groups(_look_up_records(page, locate, index), index.fields, request)


def _look_up_records(
    positions: Array, locate: Locate, index: StoreIndex
) -> list[tuple[Location, Listed]]:
    entries, before = index.entries_at(positions), index.entries_at(np.maximum(positions - 1, 0))
    files = [locate(index.members[number]) for number in entries.archives]
    fingerprints, size = entries.fingerprints or b"", FINGERPRINT.size
    records = []
    for n, (id, file) in enumerate(zip(index.ids_at(positions), entries.file_of, strict=True)):
        is_neighbour = before.archives[before.file_of[n]] == entries.archives[file]
        previous_key = before.keys[n] if is_neighbour else ""
        fingerprint = fingerprints[n * size : (n + 1) * size]
        records.append((files[file], Listed(id, entries.keys[n], fingerprint, previous_key)))
    return records


def _look_up_rows(
    positions: Array, locate: Locate, handles: HandleCache, index: StoreIndex
) -> PackedRows:
    entries = index.entries_at(positions)
    assert index.packs and entries.rows
    found, located = index.packs.at(positions), entries.rows
    runs, examples, run_of = np.unique(found.runs, return_index=True, return_inverse=True)
    packs: list[Pack] = []
    numbers: dict[tuple[int, int], int] = {}  # of the packs, by archive and offset
    pack_of_run, first_rows = [], []
    for number, row in zip(runs.tolist(), examples.tolist(), strict=True):
        run, has_attrs = index.packs.run(number)
        archive = entries.archives[entries.file_of[row]]
        if (archive, run.payload) not in numbers:
            numbers[archive, run.payload] = len(packs)
            codings = tuple(located.codings_of(row))
            location = locate(index.members[archive])
            packs.append(Pack(location, run, int(located.seals[row]), codings, has_attrs))
        pack_of_run.append(numbers[archive, run.payload])
        first_rows.append(run.first)
    return PackedRows(
        index.packs.row_ids(positions),
        packs,
        np.array(pack_of_run)[run_of],
        np.array(first_rows)[run_of] + found.rows,
        located.bounds.copy(),
        handles,
    )
