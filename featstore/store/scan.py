"""Reads a store or an archive from start to end, as groups of items.

A scan reads layouts, a page at a time, and no arrays: its columns read those when asked. An
item that cannot be described is a `LeftOut` failure, and costs only itself. The values of a group
take about `PIECE_BYTES` at most, unless it has only one item.
"""

from collections import ChainMap
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from featstore.archive.listing import list_archive
from featstore.format.fields import Fields, with_slots
from featstore.format.limits import MAX_PACK_SLOTS
from featstore.format.row_ids import Strings
from featstore.groups import Group, LeftOut, Scan
from featstore.reading.stored_groups import ScanRequest, Takes, compact_attrs, scan_entries
from featstore.storage.access import open_source
from featstore.storage.changes import FileVersion
from featstore.storage.handles import default_cache
from featstore.storage.location import Location
from featstore.storage.settings import CACHE, read_settings
from featstore.store.catalog import Catalog
from featstore.store.chain import Chain, renamed
from featstore.store.index.format import spans_of
from featstore.store.index.scanning import pages_of, scan_page
from featstore.store.members import Scope
from featstore.store.samples import Part
from featstore.store.store import Store, samples_of
from featstore.store.view import View

_GROUP_ROWS = 2**14  # as many as the largest pack that a writer makes


def scan(
    store: Store,
    takes: Takes = None,
    fields: Sequence[str] | None = None,
    with_attrs: bool = True,
) -> Scan:
    """Scans a store, a view, one field or a join, in its own order.

    `fields` names the fields to include, by default all. Without attributes, a scan of packed
    rows reads nothing but the store's index. If an archive is compacted or replaced meanwhile,
    its items fail.
    """
    shown = fields_of(store, fields)

    def scan_part(part: Part) -> Scan:
        if isinstance(part.view, Chain):
            return chain.from_iterable(scan_part(renamed(run, part)) for run in part.view.runs())
        chosen = {one.name: part.fields[one.name] for one in shown if one.name in part.fields}
        root = str(part.view.catalog.scope.root)
        request = ScanRequest(shown, chosen, part.view.handles, with_attrs, root)
        return _scan_view(part.view, request, takes)

    names = {field.name for field in shown}
    parts = [part for part in samples_of(store).parts if with_attrs or names & part.fields.keys()]
    scans = list(map(scan_part, parts))
    return scans[0] if len(scans) == 1 else _side_by_side(scans)


def scan_archive(
    version: FileVersion, takes: Takes = None, caches: dict[str, Catalog] | None = None
) -> Scan:
    """Scans one archive by its own index. Opening it as a store would read its store's index.

    Of a cache's archive, it scans the entries that win in its folder. `caches` keeps each folder's
    catalog, so that its archives give every id once even while the cache fills.
    """
    location = version.location
    with closing(open_source(location)) as source:
        listing = list_archive(source)
        if listing.damage:
            cause = f"{location}: {listing.damage.cause} Arrays may be missing."
            yield LeftOut(str(location), f"{cause} Run `featstore verify`.", is_failure=True)
        if listing.end < source.size:
            torn = f"its last {source.size - listing.end:,} bytes, a write that has not ended"
            yield LeftOut(str(location), torn)
        if listing.is_cache:
            yield from _scan_winners(location, takes, {} if caches is None else caches)
            return
        fields = listing.fields
        request = ScanRequest(fields, {one.name: one for one in fields}, default_cache(), True)
        # An archive that its writer has open may grow. Its records are checked by fingerprint.
        versions = (version,) if listing.is_closed else ()
        for found in scan_entries(source, listing.entries(), fields, request, takes):
            yield replace(found, versions=versions) if isinstance(found, Group) else found


def _scan_winners(archive: Location, takes: Takes, caches: dict[str, Catalog]) -> Scan:
    root, name = archive.parent, archive.basename
    if CACHE not in read_settings(root):  # It was copied out of its cache.
        catalog = Catalog(Scope(root, {name: archive}))
    else:
        catalog = caches[root.key] = caches.get(root.key) or Catalog(Scope(root))
    span = spans_of(catalog.members()).get(name, range(0))
    return scan(Store(catalog, default_cache()).select(slice(span.start, span.stop)), takes)


def fields_of(store: Store, names: Sequence[str] | None = None) -> Fields:
    """Returns the fields that the groups of a store, a view or a join have, or the named ones."""
    shown = samples_of(store).fields
    return with_slots({name: shown[name].kind for name in (shown if names is None else names)})


def archives_of(store: Store) -> list[Location]:
    """Returns the archives that a store, a view or a join reads from."""
    catalogs = [view.catalog for view in samples_of(store).sources]
    found = (one.scope.locate(member.name) for one in catalogs for member in one.members())
    return list({location.key: location for location in found}.values())


def in_stored_order(store: Store) -> Store:
    """Returns the same items in the order in which they are stored, which is quickest to scan."""
    selection = samples_of(store).first.selection
    return store if selection is None else store.select(np.argsort(selection))


def _scan_view(view: View, request: ScanRequest, takes: Takes) -> Scan:
    """Scans one store of a join, or the only one, by the positions in its index."""
    catalog, step = view.catalog, min(_GROUP_ROWS, MAX_PACK_SLOTS // len(view.fields))
    for start in range(0, len(view), step):
        own = np.arange(start, min(start + step, len(view)))
        if takes:
            own = own[np.fromiter(map(takes, view.ids_at(own)), bool, len(own))]
        positions = np.asarray(view.in_catalog(own), np.int64)
        for page in catalog.ask(partial(pages_of, positions)):
            yield from catalog.ask(partial(scan_page, page, catalog.location, request))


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
        attrs = Strings.of([compact_attrs(dict(own)) for own in each])
    return replace(groups[0], columns=columns, encoded_attrs=attrs)
