"""Makes groups of the records and of the packed rows that an index lists, without their values."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from featstore.archive.fetch import RECOVER, fetch_description, fits_kind, layout_of_cell
from featstore.archive.packs import by_pack, fetch_pack, read_listed
from featstore.codecs.chunks import find_codec
from featstore.codecs.rows import is_as_is
from featstore.errors import (
    CorruptError,
    FeatstoreError,
    UsageError,
    placed,
    quoted,
    raise_if_out_of_resources,
)
from featstore.format.archive_index import Entry
from featstore.format.blocks import hash_id
from featstore.format.fields import Field, Fields, origin_of
from featstore.format.layout import Array, Layout
from featstore.format.listed import Listed
from featstore.format.pack import (
    PackDescriptor,
    RowRun,
    check_columns,
    parse_layouts,
    parse_parameters,
)
from featstore.format.record import FINGERPRINT
from featstore.format.row_ids import Strings, id_at, texts_of
from featstore.groups import PIECE_BYTES, Column, Group, LeftOut, Scan
from featstore.reading.assembly import reject_wrong_kind
from featstore.reading.chained import Fetched
from featstore.reading.fetching import Failures
from featstore.reading.files import OpenFile
from featstore.reading.read import read, run_plans
from featstore.reading.requests import FieldRead, Requests, RowCoding
from featstore.reading.stored_columns import (
    Pack,
    PackedRows,
    RecordColumn,
    RowColumn,
    listed_requests,
    numbered,
)
from featstore.runs import PAGE_BYTES, PAGE_RECORDS, bounded_runs, stretches
from featstore.storage.handles import HandleCache
from featstore.storage.location import Location
from featstore.storage.source import Plan, Source

Takes = Callable[[str], object] | None  # whether an id is wanted; None takes them all
_RowAttrs = bytes | list[bytes]  # JSON, for all the rows or for each
_TEXT_RATIO = 32  # the assumed ratio of compressed text, whose true size is not listed
_COMPACT_JSON = json.JSONEncoder(separators=(",", ":"))


@dataclass(frozen=True)
class ScanRequest:
    """What a scan asks of one store."""

    fields: Fields  # as the groups show them
    stored: Mapping[str, Field]  # as the archives have them, by the name that is shown
    handles: HandleCache
    with_attrs: bool
    root: str = ""  # the path of a group that spans several archives

    def group(
        self, path: str, ids: range | Strings, columns: Mapping[str, Column], attrs: bytes | Strings
    ) -> Group:
        describe = partial(origin_of, path, self.fields)
        return Group(ids, self.fields, columns, attrs, path, describe)


def scan_entries(
    source: Source,
    entries: Iterable[Entry],
    archive_fields: Fields,
    request: ScanRequest,
    takes: Takes,
) -> Scan:
    """Scans the items that an archive's own index lists."""
    for is_pack, own in by_pack(entries):
        if is_pack:
            yield from _scan_pack(source, own, archive_fields, request, takes)
            continue
        records, previous_key = [], ""
        for entry in own:
            if takes is None or takes(entry.id):
                fingerprint = FINGERPRINT.pack(hash_id(entry.id.encode()), entry.checksum)
                listed = Listed(entry.id, entry.key, fingerprint, previous_key)
                records.append((source.location, listed))
            previous_key = entry.key
        yield from record_groups(records, archive_fields, request)


# Records and samples


_Described = tuple[list[Any], list[Array | None]]  # one field's layouts, and its cells


def record_groups(
    records: Iterable[tuple[Location, Listed]], archive_fields: Fields, request: ScanRequest
) -> Scan:
    """Describes records, a page at a time. The request may want only some of `archive_fields`."""
    stored = request.stored.items()
    for page in bounded_runs(records, _description_size, PAGE_RECORDS, PAGE_BYTES):
        locations, items = zip(*page, strict=True)
        columns, errors = _describe(locations, items, request)
        attrs = [b""] * len(page)
        if request.with_attrs:
            wanted = [
                n
                for n, item in enumerate(items)
                if n not in errors and (not columns or item.may_have_attrs(columns[0][0][n]))
            ]
            requests = listed_requests([locations[n] for n in wanted], [items[n] for n in wanted])
            planner = partial(_fetch_attrs, [items[n] for n in wanted], archive_fields)
            for n, found in zip(wanted, run_plans(requests, request.handles, planner), strict=True):
                if isinstance(found, FeatstoreError):
                    errors[n] = found
                else:
                    attrs[n] = found[1]
        for own in _runs(locations, [layouts for layouts, _ in columns], errors):
            if error := errors.get(own.start):
                raise_if_out_of_resources(error)
                yield LeftOut(items[own.start].id, str(error), is_failure=True)
                continue
            location, listed, each = locations[own.start], items[own], attrs[own]
            named = {
                name: RecordColumn(location, request.handles, field, listed, found[own], cells[own])
                for (name, field), (found, cells) in zip(stored, columns, strict=True)
            }
            ids = Strings.of([item.id.encode() for item in listed])
            shared = each.count(each[0]) == len(each)
            yield request.group(str(location), ids, named, each[0] if shared else Strings.of(each))


def _description_size(record: tuple[Location, Listed]) -> int:
    try:
        return record[1].description_size()
    except ValueError:
        return PAGE_BYTES


def _runs(
    locations: Sequence[Location], layouts: list[list[Layout]], errors: Failures
) -> Iterator[slice]:
    """Cuts a page at another archive and at `PIECE_BYTES` of values. A failed item is alone."""
    start, total = 0, 0
    for n, (location, *own) in enumerate(zip(locations, *layouts, strict=True)):
        size = 0 if n in errors else sum([layout.nbytes for layout in own])
        is_cut = n in errors or start in errors or location is not locations[start]
        if n > start and (is_cut or total + size > PIECE_BYTES):
            yield slice(start, n)
            start, total = n, 0
        total += size
    yield slice(start, len(locations))


def _describe(
    locations: Sequence[Location], items: Sequence[Listed], request: ScanRequest
) -> tuple[list[_Described], Failures]:
    """Reads each field's layouts and cells, and no frame of any record."""
    requests, scalars = listed_requests(locations, items), set[int]()
    while request.stored:
        reads = []
        for field in request.stored.values():
            is_whole = (n in scalars or item.is_cell(field.slot) for n, item in enumerate(items))
            reads.append(FieldRead(field, None, [None if whole else 0 for whole in is_whole]))
        columns, errors = read(requests, reads, request.handles, partial(_as_described, items))
        # A 0-d array refuses even an empty slice, so it is tried again whole.
        refused = {n for n, error in errors.items() if isinstance(error, UsageError)}
        if refused <= scalars:
            return columns, errors
        scalars |= refused
    return [], {}


def _as_described(items: Sequence[Listed], fetched: Fetched, read: FieldRead) -> _Described:
    field, layouts = read.field, list[Any]([None] * len(items))
    cells: list[Array | None] = [None] * len(items)
    intact = [n for n in range(len(items)) if n not in fetched.errors]
    if not field.is_array and (own := [n for n in intact if items[n].is_cell(field.slot)]):
        for n, cell in zip(own, fetched.values(own, None, False, False), strict=True):
            layouts[n], cells[n] = layout_of_cell(cell), cell
    for n in intact:
        layouts[n] = layouts[n] or fetched.layout_of(n)
    if wrong := [n for n in intact if not (layouts[n] and fits_kind(field, layouts[n]))]:
        reject_wrong_kind(fetched, read, wrong)
    return layouts, cells


def _fetch_attrs(
    items: list[Listed], fields: Fields, file: OpenFile, requests: Requests, n: int
) -> Plan[bytes]:
    origin, expected = origin_of(requests.location(n), fields, items[n].id), requests.fingerprint(n)
    assert expected
    attrs, _ = yield from fetch_description(origin, file.source, items[n].key, fields, expected)
    return compact_attrs(attrs)


def compact_attrs(attrs: dict[str, Any]) -> bytes:
    return _COMPACT_JSON.encode(attrs).encode() if attrs else b""


# Packed rows


def _scan_pack(
    source: Source, runs: list[Entry], archive_fields: Fields, request: ScanRequest, takes: Takes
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
    codings = tuple(map(RowCoding, layouts, parameters))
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
        yield from _bounded_groups(rows, _attrs_in_pack(descriptor, numbers), request)


def row_groups(rows: PackedRows, request: ScanRequest) -> Scan:
    """Cuts rows into groups of one layout."""
    is_in_order = bool((np.diff(rows.pack_of) >= 0).all())
    _, kind_of_pack = numbered(_kind_of(pack, request, is_in_order) for pack in rows.packs)
    for first, end in stretches(np.diff(kind_of_pack[rows.pack_of]), len(rows)):
        alike = rows.select(np.arange(first, end))
        if not (request.with_attrs and any(pack.has_attrs for pack in alike.packs)):
            yield from _bounded_groups(alike, b"", request)
            continue
        attrs, errors = _read_attrs(alike)
        has_failed = np.isin(alike.pack_of, list(errors))
        for start, stop in stretches(np.diff(has_failed), len(alike)):
            items = np.arange(start, stop)
            if not has_failed[start]:
                own = attrs if isinstance(attrs, bytes) else attrs[start:stop]
                yield from _bounded_groups(alike.select(items), own, request)
                continue
            for row in items.tolist():
                id, number = id_at(alike.ids, row), int(alike.pack_of[row])
                origin = origin_of(alike.packs[number].location, request.fields, id)
                advice = RECOVER if isinstance(errors[number], CorruptError) else ""
                yield LeftOut(id, str(placed(errors[number], origin, advice)), is_failure=True)


def _kind_of(pack: Pack, request: ScanRequest, is_in_order: bool) -> object:
    """Returns what neighbouring rows must have in common to be in one group."""
    codings = [pack.codings[field.slot] for field in request.stored.values()]
    if not is_in_order:
        return tuple(coding.layout for coding in codings)
    # Only the size of a pack bounds its attributes and its compressed text.
    is_alone = (request.with_attrs and pack.has_attrs) or _has_compressed_text(pack, request)
    return pack.location.key, *codings, pack.run.payload if is_alone else None


def _has_compressed_text(pack: Pack, request: ScanRequest) -> bool:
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


def _bounded_groups(rows: PackedRows, attrs: _RowAttrs, request: ScanRequest) -> Scan:
    """Yields rows of one layout, in groups of equal size that fit in `PIECE_BYTES`."""
    first = rows.packs[0]
    decoded = sum(first.codings[field.slot].layout.nbytes for field in request.stored.values())
    sizes = np.maximum(rows.sizes, decoded)
    if len(rows.packs) > 1 and any(_has_compressed_text(pack, request) for pack in rows.packs):
        sizes *= _TEXT_RATIO
    if not isinstance(attrs, bytes):
        sizes += np.fromiter(map(len, attrs), np.int64, len(attrs))
    total = int(sizes.sum())
    group_of = (np.cumsum(sizes) - sizes) * math.ceil(total / PIECE_BYTES) // total
    is_one_file = len({pack.location.key for pack in rows.packs}) == 1
    path = str(first.location) if is_one_file else request.root
    for start, stop in stretches(np.diff(group_of), len(rows)):
        own = rows.select(np.arange(start, stop))
        columns = {name: RowColumn(own, field) for name, field in request.stored.items()}
        own_attrs = attrs if isinstance(attrs, bytes) else Strings.of(attrs[start:stop])
        yield request.group(path, own.ids, columns, own_attrs)
