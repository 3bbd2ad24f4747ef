"""An open store, a view or a join as the source of a conversion."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from featstore.errors import FeatstoreError, UnsupportedError, quoted
from featstore.format.row_ids import texts_of
from featstore.reading.read import fetch_slice
from featstore.sources.bundles import Value, sample_of
from featstore.sources.choices import Choices
from featstore.sources.items import LeftOut, Listed, SourceItem, SourceRows, slice_of_array
from featstore.storage.location import Location
from featstore.store.store import Store, samples_of, view_of
from featstore.store.view import View


def archives_of(store: Store) -> list[Location]:
    catalogs = [view.catalog for view in _views(store)]
    found = (
        catalog.scope.locate(member.name) for catalog in catalogs for member in catalog.members()
    )
    return list({location.key: location for location in found}.values())


def items_of(
    store: Store, listed: Iterable[Listed | LeftOut], choices: Choices
) -> Iterator[Listed | LeftOut]:
    """`listed` is what its archives hold. That is quicker, and keeps packs as they are."""
    choices.allow_only("an open store")
    if not _follows_its_archives(store):
        yield from _one_by_one(store)
        return
    view = view_of(store)
    for item in listed:
        if isinstance(item, SourceRows):
            item = item.where(np.array(view.find(texts_of(item.ids))) >= 0)
        is_ours = item.is_failure if isinstance(item, LeftOut) else item and item.id in store
        if is_ours and not (isinstance(item, LeftOut) and view.selection and _is_other(item, view)):
            yield item


def view_settings(store: Store) -> dict[str, Any]:
    """What tells it from another view of the same archives."""
    name = None if store.fields else samples_of(store).source_of("")[1].name or None
    return {"view": [view_of(store).ids_checksum, name, *store.fields]}


def _is_other(failure: LeftOut, view: View) -> bool:
    """Whether it is about an id that the selection leaves out."""
    (position,) = view.catalog.ask(lambda index: index.find([failure.origin]))
    return position >= 0 and view.find([failure.origin]) == [-1]


def _follows_its_archives(store: Store) -> bool:
    """Whether listing those gives its arrays, whole and in order, and perhaps others between."""
    view, *others = _views(store)
    positions = view.selection.positions.astype(np.int64) if view.selection else np.empty(0)
    is_whole = list(samples_of(store).parts[0].fields.items()) == [(f.name, f) for f in view.fields]
    return is_whole and not others and bool((np.diff(positions) > 0).all())


def _one_by_one(store: Store) -> Iterator[Listed | LeftOut]:
    """In the store's own order."""
    if not store.fields and (own := samples_of(store).source_of("")[1]).is_string:
        raise UnsupportedError(f"the field {quoted(own.name)} is no array, so it makes no store.")
    parts = {name: store.field(name) for name in store.fields}
    for id in store.ids:
        try:
            if parts:
                values = {name: _value(part, id) for name, part in parts.items()}
                yield sample_of(id, f"sample {quoted(id)}", values, store.info(id).attrs)
            elif isinstance(value := _value(store, id), SourceItem):
                yield value
            else:
                array = np.asarray(value)
                yield SourceItem(
                    id, quoted(id), partial(slice_of_array, quoted(id), array), (), array.dtype
                )
        except FeatstoreError as error:
            yield LeftOut(id, str(error), is_failure=True)


def _views(store: Store) -> list[View]:
    return [part.view for part in samples_of(store).parts]


def _value(store: Store, id: str) -> Value:
    view, field = samples_of(store).source_of("")
    if not field.is_array:
        return value if isinstance(value := store[id], str | bytes) else np.asarray(value)
    ((location, record),) = view.describe_all([id], field)
    layout, fetch = (
        record.locator.layout,
        partial(fetch_slice, location, record.key, record.locator.fingerprint),
    )
    return SourceItem(
        id, f"{location}: array {quoted(id)}", fetch, layout.shape, layout.dtype, record.attrs
    )
