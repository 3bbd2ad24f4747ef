"""The record of moves: what remains of an archive that `compact` has deleted (spec/upkeep.md).

It says which id each of the archive's keys belonged to, and which archives took its place. The
store knows where an id is now, so the record stays true through later replacements and compactions.
"""

import gzip
import json
import os
import shutil
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from featstore import system
from featstore.archive.fetch import fetch_record
from featstore.archive.listing import list_archive
from featstore.archive.packs import fetch_pack, ids_of
from featstore.codecs.chunks import find_codec
from featstore.errors import (
    CorruptError,
    FeatstoreError,
    MissingFileError,
    VersionError,
    WrongKindError,
    storage_error,
)
from featstore.format.archive_index import Entry
from featstore.format.fields import PLAIN, as_stored
from featstore.format.pack import format_row_key, parse_layouts, parse_run_key
from featstore.format.record import parse_key, with_check
from featstore.format.row_ids import texts_of
from featstore.format.sample import check_of_fields, is_sample_key, parse_sample_key
from featstore.storage.access import backend_of, exists, open_source, walk, whole_file
from featstore.storage.location import Location
from featstore.storage.settings import INDEX_NAME, SETTINGS_NAME
from featstore.storage.source import Source, run_plan

_VERSION = 1


class KeyOwner(NamedTuple):
    """The array that a key belongs to."""

    key: str  # with its check, whatever the codec
    id: str
    field: str
    shape: str  # as JSON, which is null if the array's locator is damaged


def record_moves(archive: Location, successors: Sequence[Location]) -> None:
    """Writes the record durably. Call it before the successors are moved into the store."""
    record, names = _record_of(archive), [successor.basename for successor in successors]
    lines = _lines_of_archive(archive)
    head = {"version": _VERSION, "successors": _successor_names(archive) + names} | next(lines)
    with whole_file(record) as file:
        system.copy_mode(archive.path, file.fileno())
        with gzip.GzipFile("", "wb", 6, file, 0) as packed:
            for line in chain([head], lines):
                packed.write(json.dumps(line, separators=(",", ":")).encode() + b"\n")
        # An earlier archive may have had this name, and manifests may still hold its keys.
        with suppress(FileNotFoundError), open(record.path, "rb") as earlier:
            shutil.copyfileobj(earlier, file)


def was_compacted(archive: Location) -> bool:
    """Returns whether a local archive of this name has a record of moves."""
    return backend_of(archive).is_local and exists(_record_of(archive))


def is_in_record(archive: Location) -> bool:
    """Returns whether the file starts as one that `compact` recorded under its name did."""
    with suppress(CorruptError, WrongKindError):  # `verify` reports that by itself.
        first = [line[1:3] for line in islice(_lines_of_archive(archive), 1, 2)]
        with _lines_of_record(archive) as lines:
            return any(isinstance(line, list) and line[1:3] in first for line in lines)
    return False


def recorded_entries(archive: Location) -> Iterator[Entry]:
    """Yields the records and samples of compacted archives of this name, without their frames."""
    if was_compacted(archive):
        with _lines_of_record(archive) as lines:
            for id, key, checksum, _ in (line for line in lines if isinstance(line, list)):
                if isinstance(key, str):
                    yield Entry(id, key, 0, checksum)


def successors_of(archive: Location) -> list[Location]:
    """Returns the archives that now hold what was written under this name, oldest first."""
    # Some were compacted in turn, and a compaction that was killed may never have moved one in.
    return list(filter(exists, _later_names(archive)))


def ids_held_elsewhere(archive: Location, current: Location) -> Iterator[str]:
    """Yields the ids that were written under this name, and that upkeep left to other archives.

    Those are its successors, and whichever have an id that was replaced or dropped as a duplicate.
    `current` is the one that a writer has open.
    """
    names, taken_out = [archive, *_later_names(archive)], set[str]()
    for name in filter(was_compacted, names):
        with _lines_of_record(name) as lines:
            for line in lines:
                if isinstance(line, list):
                    taken_out.update(_ids_of_line(line))
    for own in filter(exists, names):
        with closing(open_source(own)) as source:
            taken_out.update(ids_of(source, list_archive(source).hidden))
    for own in filter(exists, names):
        for id in ids_in(own):
            taken_out.discard(id)
            if own.key != current.key:
                yield id
    is_local = backend_of(archive).is_local
    if taken_out and is_local and (store := store_of(Path(system.real_path(archive.path)))):
        for name_in_store in walk(Location(store), ".lca"):
            with suppress(FeatstoreError):  # The store lacks the ids of such an archive too.
                yield from filter(taken_out.__contains__, ids_in(Location(store / name_in_store)))


def ids_in(archive: Location) -> Iterator[str]:
    """Yields the ids of an archive's records and rows, except those that were removed."""
    with closing(open_source(archive)) as source:
        yield from ids_of(source, list_archive(source).entries())


def _later_names(archive: Location) -> list[Location]:
    """Returns an archive's successors and theirs, oldest first, whether they exist or not."""
    found, seen = [], {archive.basename}
    pending = _successor_names(archive)
    while pending:
        if (name := pending.pop()) not in seen:
            seen.add(name)
            found.append(archive.parent.join(name))
            pending += _successor_names(found[-1])
    return found[::-1]


def store_of(archive: Path) -> Path | None:
    """Returns the nearest folder above the archive that has a store index or settings."""
    names = INDEX_NAME, SETTINGS_NAME
    return next((top for top in archive.parents if any((top / n).exists() for n in names)), None)


def compacted_error(archive: Location) -> MissingFileError:
    """Returns the error for a read by key from an archive that `compact` has deleted."""
    return MissingFileError(
        f"{archive}: `featstore compact` has moved its arrays to another archive, where they have "
        "other keys. Mend a Lhotse manifest with `featstore relocate MANIFEST`, or read by id."
    )


def id_of_copy(entry: Entry) -> str:
    """Returns the id under which a record is kept when a Lhotse writer reuses its id."""
    return f"{entry.id}@{entry.key.partition(',')[0]}"


def key_owners(archive: Location) -> Iterator[KeyOwner]:
    """Yields every key that an archive of this name has or had, newest archive first."""
    if exists(archive):
        yield from _owners(_lines_of_archive(archive))
    if was_compacted(archive):
        with _lines_of_record(archive) as lines:
            yield from _owners(lines)


def _record_of(archive: Location) -> Location:
    return archive.parent.join(f".moves/{archive.basename}.gz")


def _successor_names(archive: Location) -> list[str]:
    if not was_compacted(archive):
        return []
    with _lines_of_record(archive) as lines:
        names = next(lines)["successors"]
        for _ in lines:  # The checksum is at the end.
            pass
        if not isinstance(names, list) or any(name != os.path.basename(name) for name in names):
            raise ValueError("a successor is outside the folder")
        return names


@contextmanager
def _lines_of_record(archive: Location) -> Iterator[Iterator[Any]]:
    record = _record_of(archive)
    try:
        with gzip.open(record.path, "rb") as file:
            head = json.loads(file.readline())
            if head["version"] != _VERSION:
                raise VersionError(
                    f"{record}: it has version {head['version']}: upgrade featstore."
                )
            yield chain([head], map(json.loads, file))
    except VersionError:
        raise
    except (gzip.BadGzipFile, EOFError, zlib.error, ValueError, TypeError, LookupError) as error:
        raise CorruptError(
            f"{record}: this record of where `compact` moved {archive.basename} is damaged: "
            f"{error}. Restore it from a copy. If you delete it, that archive's keys are lost."
        ) from None
    except OSError as error:
        raise storage_error(str(record), "read it", error) from None


def _lines_of_archive(archive: Location) -> Iterator[Any]:
    """Yields the field names, then a line for each record, sample or pack, removed or not."""
    with closing(open_source(archive)) as source:
        listing, packs = list_archive(source), set()
        in_slots = sorted(as_stored(listing.fields), key=lambda field: field.slot)
        yield {"fields": [field.name if field.is_array else None for field in in_slots]}
        copies = {one.id for one in chain(listing.entries(), listing.hidden) if "@" in one.id}
        for entry in chain(listing.entries(), listing.hidden):
            if not entry.is_pack:
                id = id_of_copy(entry) if id_of_copy(entry) in copies else entry.id
                yield [id, entry.key, entry.checksum, _shapes(source, entry.key)]
            elif (run := parse_run_key(entry.key)).offset not in packs:
                packs.add(run.offset)
                with suppress(CorruptError):  # The ids of a damaged pack are lost already.
                    pack = run_plan(fetch_pack(run, entry.checksum), source.read)
                    ids = pack.ids.start if isinstance(pack.ids, range) else texts_of(pack.ids)
                    shapes = [one.shape for one in parse_layouts(pack.head.layouts, find_codec)]
                    yield [ids, [pack.payload, pack.rows], pack.seal, shapes]


def _shapes(source: Source, key: str) -> list[tuple[int, ...] | None]:
    """Returns the shape of a record, or of each slot of a sample. A cell has none."""

    def shape_at(bounds: list[int]) -> tuple[int, ...] | None:
        with suppress(CorruptError):
            plan = fetch_record(str(source.location), source.size, bounds, 0, 0, None)
            return run_plan(plan, source.read).layout.shape
        return None

    if not is_sample_key(key):
        return [shape_at(parse_key(key))]
    return [None if one.is_cell else shape_at(one.bounds) for one in parse_sample_key(key).slots]


def _ids_of_line(line: list[Any]) -> list[str]:
    ids, key = line[:2]
    if not isinstance(key, list):
        return [ids]
    return list(map(str, range(ids, ids + key[1]) if isinstance(ids, int) else ids))


def _owners(lines: Iterator[Any]) -> Iterator[KeyOwner]:
    arrays: dict[int, str] = {}  # the names of the array fields, by slot
    for line in lines:
        if isinstance(line, dict):
            names = line["fields"] or [PLAIN.name]
            arrays = {slot: name for slot, name in enumerate(names) if name is not None}
            continue
        id, key, checksum, shapes = line
        for slot, name in arrays.items():
            shape = json.dumps(shapes[slot])
            if isinstance(key, list):
                for row, own in enumerate(_ids_of_line(line)):
                    yield KeyOwner(format_row_key(key[0], row, slot, checksum), own, name, shape)
            elif is_sample_key(key):
                place = parse_sample_key(key).slots[slot].key
                yield KeyOwner(with_check(place, check_of_fields(id, checksum)), id, name, shape)
            else:
                yield KeyOwner(with_check(key, checksum), id, name, shape)
