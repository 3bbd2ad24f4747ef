"""Reads a store or an archive from start to end, as groups of items.

A scan reads descriptors, a page at a time, and no values: its columns read those when asked. An
item that cannot be described is a `LeftOut` failure, and costs only itself. The values of a group
take about `PIECE_BYTES` at most, unless it has only one item.
"""

import json
import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, compress, pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np

from featstore.archive.fetch import RECOVER, fetch_descriptor, fetch_sample_descriptor
from featstore.archive.listing import list_archive
from featstore.archive.packs import by_pack, fetch_pack, read_listed
from featstore.codecs.chunks import find_codec
from featstore.codecs.rows import is_as_is
from featstore.errors import (
    CorruptError,
    FeatstoreError,
    MissingFileError,
    UsageError,
    placed,
    quoted,
    raise_if_out_of_resources,
    warn,
)
from featstore.format.archive_index import Entry
from featstore.format.blocks import hash_id
from featstore.format.fields import PLAIN, PLAIN_FIELDS, Field, Fields, make_fields
from featstore.format.layout import Array
from featstore.format.limits import MAX_PACK_SLOTS
from featstore.format.pack import (
    PackDescriptor,
    RowRun,
    check_columns,
    parse_layouts,
    parse_parameters,
)
from featstore.format.record import FINGERPRINT, Descriptor, RecordFingerprint, parse_key
from featstore.format.row_ids import Strings, id_at, texts_of
from featstore.format.sample import SampleDescriptor, parse_cell, parse_sample_key
from featstore.groups import PIECE_BYTES, Column, Group, LeftOut, Scan
from featstore.reading.files import OpenFile
from featstore.reading.read import run_plans
from featstore.reading.requests import Requests
from featstore.runs import PAGE_BYTES, PAGE_RECORDS, bounded_runs
from featstore.storage.access import backend_of, open_source
from featstore.storage.changes import FileVersion
from featstore.storage.handles import HandleCache, default_cache
from featstore.storage.location import Location
from featstore.storage.source import ByteRange, Plan, Source
from featstore.store.catalog import Catalog
from featstore.store.index.reader import PackedIndex, StoreIndex
from featstore.store.store import Store, samples_of
from featstore.store.stored_columns import (
    Coding,
    Pack,
    PackedRows,
    RecordColumn,
    RowColumn,
    StoredValue,
    describe_item,
    describe_value,
    numbered,
)
from featstore.store.view import View

T = TypeVar("T")
Takes = Callable[[str], object] | None  # whether an id is wanted; None takes them all
_RowAttrs = bytes | list[bytes]  # JSON, for all the rows or for each
_GROUP_ROWS = 2**14  # as many as the largest pack that a writer makes
_TEXT_RATIO = 32  # the assumed ratio of compressed text, whose true size is not listed
_COMPACT_JSON = json.JSONEncoder(separators=(",", ":"))


def scan(
    store: Store,
    takes: Takes = None,
    fields: Sequence[str] | None = None,
    with_attrs: bool = True,
    follows: bool = False,
) -> Scan:
    """Scans a store, a view, one field or a join, in its own order.

    `fields` names the fields to include, by default all. Without attributes, a scan of packed
    rows reads nothing but the store's index. If an archive is compacted or replaced meanwhile,
    its items fail, unless the scan `follows` them to where they are now. A join cannot follow.
    """
    shown = fields_of(store)
    names = [field.name for field in shown] if fields is None else fields
    if shown != PLAIN_FIELDS:
        kinds = {field.name: field.kind for field in shown}
        shown = make_fields({name: kinds[name] for name in names})
    scans = []
    for part in samples_of(store).parts:
        chosen = {name: part.fields[name] for name in names if name in part.fields}
        if chosen or with_attrs:
            request = _Request(shown, chosen, part.view.handles, with_attrs)
            found = _scan_view(part.view, request, takes, part.contents)
            scans.append(_following(found, part.view, request, takes) if follows else found)
    return scans[0] if len(scans) == 1 else _side_by_side(scans)


def scan_archive(version: FileVersion, takes: Takes = None) -> Scan:
    """Scans one archive by its own index. Opening it as a store would read its store's index."""
    location = version.location
    with closing(open_source(location)) as source:
        listing = list_archive(source)
        if listing.damage:
            cause = f"{location}: {listing.damage.cause} Arrays may be missing."
            yield LeftOut(str(location), f"{cause} Run `featstore verify`.", is_failure=True)
        if listing.end < source.size:
            torn = f"its last {source.size - listing.end:,} bytes, a write that has not ended"
            yield LeftOut(str(location), torn)
        fields = listing.fields
        request = _Request(fields, {field.name: field for field in fields}, default_cache(), True)
        # An archive that its writer has open may grow. Its records are checked by fingerprint.
        versions = (version,) if listing.is_closed else ()
        for found in _scan_entries(source, listing.entries(), fields, request, takes):
            yield replace(found, versions=versions) if isinstance(found, Group) else found


def fields_of(store: Store) -> Fields:
    """Returns the fields that the groups of a store, a view or a join have."""
    parts = samples_of(store).parts
    kinds = {name: field.kind for part in parts for name, field in part.fields.items()}
    return PLAIN_FIELDS if PLAIN.name in kinds else make_fields(kinds)


def archives_of(store: Store) -> list[Location]:
    """Returns the archives that a store, a view or a join reads from."""
    catalogs = [part.view.catalog for part in samples_of(store).parts]
    found = (one.scope.locate(member.name) for one in catalogs for member in one.members())
    return list({location.key: location for location in found}.values())


@dataclass(frozen=True)
class _Request:
    """What a scan asks of one store."""

    fields: Fields  # as the groups show them
    stored: Mapping[str, Field]  # as the archives have them, by the name that is shown
    handles: HandleCache
    with_attrs: bool

    @property
    def noun(self) -> str:
        return "array" if self.fields == PLAIN_FIELDS else "sample"

    def group(
        self, path: str, ids: range | Strings, columns: Mapping[str, Column], attrs: bytes | Strings
    ) -> Group:
        describe = partial(describe_item, path, self.noun)
        return Group(ids, self.fields, columns, attrs, path, describe)


def _scan_view(view: View, request: _Request, takes: Takes, contents: int | None = None) -> Scan:
    """Scans one store of a join, or the only one, by the positions in its index."""
    contents = view.contents if contents is None else contents
    archive_fields = view.catalog.index().fields

    def ask(question: Callable[[Any], T]) -> T:
        return view.catalog.ask(question, contents)

    def records_at(positions: Array) -> Iterator[_Record]:
        for start in range(0, len(positions), PAGE_RECORDS):
            yield from ask(partial(_look_up_records, view, positions[start : start + PAGE_RECORDS]))

    step = min(_GROUP_ROWS, MAX_PACK_SLOTS // len(archive_fields))
    for start in range(0, len(view), step):
        positions = np.arange(start, min(start + step, len(view)))
        if view.selection:
            positions = view.selection.positions[positions].astype(np.int64)
        if takes:
            ids = view.ids_at(np.arange(start, start + len(positions)), contents)
            positions = positions[np.fromiter(map(takes, ids), bool, len(ids))]
        is_row = ask(partial(_which_are_rows, positions))
        for first, end in _stretches(np.diff(is_row), len(positions)):
            if is_row[first]:
                rows = ask(partial(_look_up_rows, view, positions[first:end]))
                yield from _row_groups(rows, request, str(view.catalog.scope.root))
            else:
                yield from _record_groups(records_at(positions[first:end]), archive_fields, request)


def _following(scanned: Scan, view: View, request: _Request, takes: Takes) -> Scan:
    """Passes on a scan. If an archive has been replaced, it scans the remaining ids anew."""
    for found in scanned:
        id = found.id(0) if isinstance(found, Group) else found.origin
        if successor := _successor(view, id):
            break
        yield found
    else:
        return
    root = view.catalog.scope.root
    warn(f"{root}: archives were replaced meanwhile. The rest is read from the new ones.")
    now = View(successor, view.handles)
    for start in range(view.find([id])[0], len(view), _GROUP_ROWS):
        ids = view.ids_at(range(start, min(start + _GROUP_ROWS, len(view))))
        ids = list(filter(takes, ids))
        positions = np.array(now.find(ids), np.int64)
        for gone in compress(ids, positions < 0):
            yield LeftOut(gone, f"{root}: the store no longer has it.", is_failure=True)
        rest = now.select(positions[positions >= 0])
        yield from _following(_scan_view(rest, request, None), rest, request, None)


def _successor(view: View, id: str) -> Catalog | None:
    """Returns the store as it is now, if an item's archive is gone or has been replaced."""
    catalog = view.catalog
    (archive,) = catalog.ask(lambda index: index.entries_at(index.find([id])).archives)
    member = catalog.members()[archive]
    with suppress(FeatstoreError):  # Reading the item will report the cause.
        with suppress(MissingFileError):
            if not backend_of(catalog.scope.root).is_local or not catalog.was_replaced(member):
                return None
        now = catalog.successor([member])
        return now if now and now.index().fields == view.fields else None
    return None


def _scan_entries(
    source: Source,
    entries: Iterable[Entry],
    archive_fields: Fields,
    request: _Request,
    takes: Takes,
) -> Scan:
    for is_pack, own in by_pack(entries):
        if is_pack:
            yield from _scan_pack(source, own, archive_fields, request, takes)
        else:
            records = (
                _Record(
                    entry.id,
                    source.location,
                    entry.key,
                    RecordFingerprint(hash_id(entry.id.encode()), entry.checksum),
                    before.key if before else "",
                )
                for before, entry in pairwise(chain([None], own))
                if entry and (takes is None or takes(entry.id))
            )
            yield from _record_groups(records, archive_fields, request)


def _which_are_rows(positions: Array, index: StoreIndex) -> Array:
    if isinstance(index, PackedIndex):
        return index.packs.at(positions).is_row
    return np.zeros(len(positions), bool)


def _stretches(is_cut: Array, count: int) -> Iterable[tuple[int, int]]:
    """Returns the ends of each stretch of `count` items. `is_cut[n]` cuts after item n."""
    return pairwise([0, *(np.flatnonzero(is_cut) + 1).tolist(), count]) if count else ()


# Records and samples


class _Record(NamedTuple):
    """A record or a sample, as an index lists it."""

    id: str
    location: Location
    key: str
    fingerprint: RecordFingerprint
    previous_key: str  # of the record before it in its archive, or empty if that is unknown


class _Described(NamedTuple):
    record: _Record
    encoded_attrs: bytes
    values: list[StoredValue]  # in the order of the request's fields


def _look_up_records(view: View, positions: Array, index: StoreIndex) -> list[_Record]:
    entries, before = index.entries_at(positions), index.entries_at(np.maximum(positions - 1, 0))
    files = [view.catalog.location(index.members[number]) for number in entries.archives]
    fingerprints = FINGERPRINT.iter_unpack(entries.fingerprints or b"")
    records = []
    for n, (id, fingerprint) in enumerate(zip(index.ids_at(positions), fingerprints, strict=True)):
        file = entries.file_of[n]
        is_neighbour = before.archives[before.file_of[n]] == entries.archives[file]
        previous_key = before.keys[n] if is_neighbour else ""
        records.append(
            _Record(id, files[file], entries.keys[n], RecordFingerprint(*fingerprint), previous_key)
        )
    return records


def _record_groups(records: Iterable[_Record], archive_fields: Fields, request: _Request) -> Scan:
    """Describes records, a page at a time. The request may want only some of `archive_fields`."""
    size_of = _record_descriptor_size if archive_fields == PLAIN_FIELDS else _sample_descriptor_size
    for page in bounded_runs(records, size_of, PAGE_RECORDS, PAGE_BYTES):
        requests = Requests.in_files([one.location for one in page], [one.key for one in page])
        results = run_plans(
            requests, request.handles, partial(_describe, page, archive_fields, request)
        )
        pending: list[_Described] = []
        pending_bytes = 0
        for record, result in zip(page, results, strict=True):
            found = None if isinstance(result, FeatstoreError) else result[1]
            size = sum(value.layout.nbytes for value in found.values) if found else 0
            if pending and (
                found is None
                or record.location is not pending[0].record.location
                or pending_bytes + size > PIECE_BYTES
            ):
                yield _record_group(pending, request)
                pending, pending_bytes = [], 0
            if found:
                pending.append(found)
                pending_bytes += size
            elif isinstance(result, FeatstoreError):
                raise_if_out_of_resources(result)
                yield LeftOut(record.id, str(result), is_failure=True)
        if pending:
            yield _record_group(pending, request)


def _record_group(items: list[_Described], request: _Request) -> Group:
    location = items[0].record.location
    columns = {
        name: RecordColumn(location, request.handles, field, [item.values[n] for item in items])
        for n, (name, field) in enumerate(request.stored.items())
    }
    each = [item.encoded_attrs for item in items]
    attrs = each[0] if each.count(each[0]) == len(each) else Strings.of(each)
    ids = Strings.of([item.record.id.encode() for item in items])
    return request.group(str(location), ids, columns, attrs)


def _encoded_attrs(attrs: dict[str, Any]) -> bytes:
    return _COMPACT_JSON.encode(attrs).encode() if attrs else b""


def _record_descriptor_size(record: _Record) -> int:
    """Returns an upper bound: the descriptor lies between the chunks of two records."""
    try:
        start = parse_key(record.key)[0]
        end = parse_key(record.previous_key)[-1] if record.previous_key else 0
    except UsageError:  # Reading the array will report it.
        return PAGE_BYTES
    return start - end if end <= start else start


def _sample_descriptor_size(record: _Record) -> int:
    """Returns the size of the descriptor, the cells and the locators, without parsing the key."""
    try:
        # Each is the second number in its section of the key, or the only one.
        return sum(int(section.split(",", 2)[:2][-1]) for section in record.key.split(";"))
    except ValueError:  # Reading the sample will report it.
        return PAGE_BYTES


def _describe(
    page: list[_Record],
    archive_fields: Fields,
    request: _Request,
    file: OpenFile,
    _: Requests,
    item: int,
) -> Plan[_Described]:
    record = page[item]
    if archive_fields != PLAIN_FIELDS:
        attrs, values = yield from _describe_sample(
            record, archive_fields, request, file.source.size
        )
    else:
        origin = describe_item(str(record.location), "array", record.id)
        bounds = file.bounds(record.key)
        found = yield from fetch_descriptor(origin, file.source.size, bounds, record.fingerprint)
        attrs, values = found.attrs, [_stored_value(found, bounds[-1] - bounds[0])]
    return _Described(record, _encoded_attrs(attrs) if request.with_attrs else b"", values)


def _describe_sample(
    record: _Record, archive_fields: Fields, request: _Request, file_size: int
) -> Plan[tuple[dict[str, Any], list[StoredValue]]]:
    """Reads a sample's descriptor and its cells, which follow it, with one request."""
    path = str(record.location)
    origin = describe_item(path, "sample", record.id)
    describing = fetch_sample_descriptor(
        origin, file_size, record.key, archive_fields, record.fingerprint
    )
    heads = next(describing)  # This has checked the key.
    all_slots = parse_sample_key(record.key).slots
    slots = [all_slots[field.slot] for field in request.stored.values()]
    cells = [ByteRange(slot.offset, slot.end - slot.offset) for slot in slots if slot.is_cell]
    answers = yield [*heads, *cells]
    try:
        describing.send(answers[: len(heads)])
    except StopIteration as end:
        sample: SampleDescriptor = end.value
    contents, values = iter(answers[len(heads) :]), []
    for field, slot in zip(request.stored.values(), slots, strict=True):
        size = slot.end - slot.offset
        try:
            if descriptor := sample.record(field.slot):
                value = _stored_value(descriptor, size)
            else:
                cell = parse_cell(slot.offset, next(contents), sample.seal)
                value = StoredValue.of_cell(record.id, cell, size)
            _check_kind(field, value)
        except FeatstoreError as error:
            advice = RECOVER if isinstance(error, CorruptError) else ""
            raise placed(error, describe_value(path, field, record.id), advice) from None
        values.append(value)
    return sample.attrs, values


def _stored_value(record: Descriptor, size: int) -> StoredValue:
    fingerprint = FINGERPRINT.pack(*record.locator.fingerprint)
    return StoredValue(record.id, record.locator.layout, size, record.key, fingerprint)


def _check_kind(field: Field, value: StoredValue) -> None:
    shape, dtype = value.layout.shape, value.layout.dtype
    if field.is_string:
        fits = len(shape) == 1 and dtype == np.uint8
    else:
        fits = bool(shape) == field.is_array
    if not fits:
        raise CorruptError(f"its value is not {field.kind.phrase}.")


# Packed rows


def _look_up_rows(view: View, positions: Array, index: PackedIndex) -> PackedRows:
    found, entries = index.packs.at(positions), index.entries_at(positions)
    located = entries.rows
    assert located
    runs, examples, run_of = np.unique(found.runs, return_index=True, return_inverse=True)
    packs: list[Pack] = []
    numbers: dict[tuple[int, int], int] = {}  # of the packs, by archive and offset
    pack_of_run, first_rows = [], []
    for number, row in zip(runs.tolist(), examples.tolist(), strict=True):
        run, has_attrs = index.packs.run(number)
        archive = entries.archives[entries.file_of[row]]
        if (archive, run.payload) not in numbers:
            numbers[archive, run.payload] = len(packs)
            columns = (known[column_of[row]] for known, column_of in located.columns)
            codings = tuple(Coding(column.layout, column.parameters) for column in columns)
            location = view.catalog.location(index.members[archive])
            packs.append(Pack(location, run, int(located.seals[row]), codings, has_attrs))
        pack_of_run.append(numbers[archive, run.payload])
        first_rows.append(run.first)
    return PackedRows(
        index.packs.row_ids(found.runs, found.rows),
        packs,
        np.array(pack_of_run)[run_of],
        np.array(first_rows)[run_of] + found.rows,
        located.bounds,
        view.handles,
    )


def _scan_pack(
    source: Source, runs: list[Entry], archive_fields: Fields, request: _Request, takes: Takes
) -> Scan:
    """Scans the runs that an archive's index lists of one pack."""
    try:
        descriptor, is_listed = read_listed(runs, source.read)
        check_columns(descriptor, archive_fields, find_codec)
    except CorruptError as error:
        for run in runs:
            cause = f"{source.location}: {run.frames:,} rows from {quoted(run.id)} on: {error}"
            yield LeftOut(run.id, f"{cause} {RECOVER}", is_failure=True)
        return
    head, count = descriptor.head, descriptor.rows
    layouts, parameters = parse_layouts(head.layouts, find_codec), parse_parameters(head.parameters)
    start = RowRun(descriptor.offset, descriptor.payload)
    codings = tuple(map(Coding, layouts, parameters))
    pack = Pack(source.location, start, descriptor.seal, codings, has_attrs=True)
    offsets, slots = descriptor.payload + head.bounds(), len(codings)
    bounds = np.column_stack([offsets[:-1].reshape(count, slots), offsets[slots::slots]])
    rows = PackedRows(
        descriptor.ids, [pack], np.zeros(count, np.int64), np.arange(count), bounds, request.handles
    )
    if takes:
        is_listed &= np.fromiter(map(takes, texts_of(descriptor.ids)), bool, count)
    numbers = np.flatnonzero(is_listed)
    if len(numbers):
        rows = rows.select(numbers)
        yield from _bounded_groups(rows, _attrs_in_pack(descriptor, numbers), request, "")


def _row_groups(rows: PackedRows, request: _Request, root: str) -> Scan:
    """Cuts rows into groups. `root` is the path of a group that spans several archives."""
    is_in_order = bool((np.diff(rows.pack_of) >= 0).all())
    _, kind_of_pack = numbered(_kind_of(pack, request, is_in_order) for pack in rows.packs)
    for first, end in _stretches(np.diff(kind_of_pack[rows.pack_of]), len(rows)):
        alike = rows.select(np.arange(first, end))
        if not (request.with_attrs and any(pack.has_attrs for pack in alike.packs)):
            yield from _bounded_groups(alike, b"", request, root)
            continue
        attrs, errors = _read_attrs(alike)
        has_failed = np.isin(alike.pack_of, list(errors))
        for start, stop in _stretches(np.diff(has_failed), len(alike)):
            items = np.arange(start, stop)
            if not has_failed[start]:
                own = attrs if isinstance(attrs, bytes) else attrs[start:stop]
                yield from _bounded_groups(alike.select(items), own, request, root)
                continue
            for row in items.tolist():
                id, number = id_at(alike.ids, row), int(alike.pack_of[row])
                origin = describe_item(str(alike.packs[number].location), request.noun, id)
                advice = RECOVER if isinstance(errors[number], CorruptError) else ""
                yield LeftOut(id, str(placed(errors[number], origin, advice)), is_failure=True)


def _kind_of(pack: Pack, request: _Request, is_in_order: bool) -> object:
    """Returns what neighbouring rows must have in common to be in one group."""
    codings = [pack.codings[field.slot] for field in request.stored.values()]
    if not is_in_order:
        return tuple(coding.layout for coding in codings)
    # Only the size of a pack bounds its attributes and its compressed text.
    is_alone = (request.with_attrs and pack.has_attrs) or _has_compressed_text(pack, request)
    return pack.location.key, *codings, pack.run.payload if is_alone else None


def _has_compressed_text(pack: Pack, request: _Request) -> bool:
    strings = (field for field in request.stored.values() if field.is_string)
    return not all(is_as_is(pack.codings[field.slot].parameters) for field in strings)


def _read_attrs(rows: PackedRows) -> tuple[_RowAttrs, dict[int, FeatstoreError]]:
    """Returns the rows' attributes, and the error of each pack that could not be read."""
    found: dict[int, _RowAttrs] = {}
    errors = {}
    order = np.argsort(rows.pack_of, kind="stable")
    rows_of = np.split(order, np.flatnonzero(np.diff(rows.pack_of[order])) + 1)
    wanted = ((number, pack) for number, pack in enumerate(rows.packs) if pack.has_attrs)
    for page in bounded_runs(
        wanted, lambda one: one[1].run.payload - one[1].run.offset, PAGE_RECORDS, PAGE_BYTES
    ):
        packs = [pack for _, pack in page]
        requests = Requests.in_files([pack.location for pack in packs], [""] * len(packs))
        results = run_plans(requests, rows.handles, partial(_fetch_pack, packs))
        for (number, _), result in zip(page, results, strict=True):
            if isinstance(result, FeatstoreError):
                raise_if_out_of_resources(result)
                errors[number] = result
            else:
                found[number] = _attrs_in_pack(result[1], rows.numbers[rows_of[number]])
    each = [found.get(number, b"") for number in range(len(rows.packs))]
    if len(each) == 1 or (isinstance(each[0], bytes) and each.count(each[0]) == len(each)):
        return each[0], errors
    attrs = np.empty(len(rows), object)
    for own_rows, own in zip(rows_of, each, strict=True):
        attrs[own_rows] = np.array(own, object)
    return attrs.tolist(), errors


def _fetch_pack(packs: list[Pack], file: OpenFile, _: Requests, item: int) -> Plan[PackDescriptor]:
    return fetch_pack(packs[item].run, packs[item].seal)


def _attrs_in_pack(pack: PackDescriptor, numbers: Array) -> _RowAttrs:
    if (attrs := pack.row_attrs) is None:
        return pack.attrs
    spans = map(slice, attrs.bounds[numbers].tolist(), attrs.bounds[numbers + 1].tolist())
    return list(map(attrs.data.__getitem__, spans))


def _bounded_groups(rows: PackedRows, attrs: _RowAttrs, request: _Request, root: str) -> Scan:
    """Yields rows of one layout, in groups of equal size that fit in `PIECE_BYTES`."""
    first = rows.packs[0]
    decoded = sum(first.codings[field.slot].layout.nbytes for field in request.stored.values())
    sizes = np.maximum(rows.bounds[:, -1] - rows.bounds[:, 0], decoded)
    if len(rows.packs) > 1 and any(_has_compressed_text(pack, request) for pack in rows.packs):
        sizes *= _TEXT_RATIO
    if not isinstance(attrs, bytes):
        sizes += np.fromiter(map(len, attrs), np.int64, len(attrs))
    total = int(sizes.sum())
    group_of = (np.cumsum(sizes) - sizes) * math.ceil(total / PIECE_BYTES) // total
    is_one_file = len({pack.location.key for pack in rows.packs}) == 1
    path = str(first.location) if is_one_file else root
    for start, stop in _stretches(np.diff(group_of), len(rows)):
        own = rows.select(np.arange(start, stop))
        columns = {name: RowColumn(own, field) for name, field in request.stored.items()}
        own_attrs = attrs if isinstance(attrs, bytes) else Strings.of(attrs[start:stop])
        yield request.group(path, own.ids, columns, own_attrs)


# Joins


def _side_by_side(scans: list[Scan]) -> Scan:
    """Joins the scans of several stores that have the same ids in the same order."""
    heads = [next(one, None) for one in scans]
    while found := [head for head in heads if head is not None]:
        groups = [head for head in found if isinstance(head, Group)]
        if len(groups) < len(found):
            count = 1
            yield next(head for head in found if isinstance(head, LeftOut))
        else:
            count = min(map(len, groups))
            yield _joined([group.select(np.arange(len(group)) < count) for group in groups])
        heads = [
            head.select(np.arange(len(head)) >= count)
            if isinstance(head, Group) and len(head) > count
            else next(one, None)
            for head, one in zip(heads, scans, strict=True)
        ]


def _joined(groups: list[Group]) -> Group:
    """Merges groups that have the same ids. The first wins where attributes have one name."""
    columns = {name: column for group in groups for name, column in group.columns.items()}
    with_attrs = [group for group in groups if group.encoded_attrs != b""] or groups[:1]
    attrs = with_attrs[0].encoded_attrs
    if len(with_attrs) > 1:
        each = [ChainMap(*(one.attrs(n) for one in with_attrs)) for n in range(len(groups[0]))]
        attrs = Strings.of([_encoded_attrs(dict(own)) for own in each])
    return replace(groups[0], columns=columns, encoded_attrs=attrs)
