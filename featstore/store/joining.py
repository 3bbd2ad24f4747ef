"""`featstore.join`: the fields of several stores, side by side under their ids."""

from collections.abc import Hashable, Iterator, Mapping

import numpy as np

from featstore.errors import UnknownIdError, UnsupportedError, UsageError, quoted
from featstore.format.fields import check_names
from featstore.format.layout import Array
from featstore.storage.folders import real_path
from featstore.store.samples import FieldGroup, Samples
from featstore.store.store import Store, samples_of, view_of
from featstore.store.view import View

_PAGE = 4096


def join(*parts: Store | Mapping[str, Store], how: str = "left") -> Store:
    """One store of samples, in the order of the first part. Nothing is rewritten.

    A part is a store of samples, or a dict from a field's name to a store of plain arrays.
    An id of the first that another lacks is an error, or with `how="inner"`, is left out.
    """
    if how not in ("left", "inner"):
        raise UsageError(f"how is 'left' or 'inner', not {how!r}.")
    groups = [group for part in parts for group in _groups(part)]
    if not groups:
        raise UsageError("join needs at least one store.")
    _check_fields(groups)
    groups = _on_one_snapshot(groups)
    first = groups[0].view
    places = [None, *(_places(first, group, how) for group in groups[1:])]
    is_kept = np.ones(len(first), bool)
    for found in places:
        is_kept &= True if found is None else found >= 0
    kept = None if is_kept.all() else np.flatnonzero(is_kept)
    aligned = []
    for group, found in zip(groups, places, strict=True):
        positions = kept if found is None else found[is_kept]
        view = group.view if positions is None else group.view.select(positions)
        pinned = view.contents if group.contents is None else group.contents
        aligned.append(FieldGroup(view, group.fields, pinned))
    return Store._of(aligned[0].view, Samples(aligned))


def _groups(part: Store | Mapping[str, Store]) -> Iterator[FieldGroup]:
    if isinstance(part, Store):
        if (samples := samples_of(part)) is None:
            raise UsageError(
                f"{part!r} holds plain arrays, which need a field's name: give {{'name': store}}."
            )
        yield from samples.groups
        return
    if not isinstance(part, Mapping):
        raise UnsupportedError(
            f"join takes stores and dicts of them, not {quoted(part)}. Use featstore.open."
        )
    for name, store in part.items():
        if not isinstance(store, Store):
            raise UnsupportedError(
                f"the field {quoted(name)} needs a store, not {quoted(store)}. Use featstore.open."
            )
        if store.fields:
            raise UsageError(
                f"the field {quoted(name)} needs plain arrays, and {store!r} holds samples. Give "
                "the store by itself, or one field of it with `store.field(name)`."
            )
        view = view_of(store)
        yield FieldGroup(view.of_field(None), {name: view.field})


def _check_fields(groups: list[FieldGroup]) -> None:
    owners: dict[str, View] = {}
    for group in groups:
        for name in group.fields:
            if name in owners:
                raise UsageError(
                    f"the field {quoted(name)} is in both {owners[name].catalog.scope.root} and "
                    f"{group.view.catalog.scope.root}. Give one another name, as in "
                    f"{{'other': store.field({quoted(name)})}}."
                )
            owners[name] = group.view
    check_names(Samples(groups).kinds)


def _on_one_snapshot(groups: list[FieldGroup]) -> list[FieldGroup]:
    """Parts of one store are read separately, so one could get old values and another new ones.

    They must start from the same contents, and none may follow its archives when they change.
    """
    parts: dict[Hashable, list[int]] = {}
    for number, group in enumerate(groups):
        scope = group.view.catalog.scope
        places = scope.folders or (scope.files.values() if scope.files else [scope.root])
        parts.setdefault(frozenset(map(real_path, places)), []).append(number)
    groups = list(groups)
    for numbers in (numbers for numbers in parts.values() if len(numbers) > 1):
        first = groups[numbers[0]].view.catalog
        for number in numbers:
            view = groups[number].view
            if view.catalog.contents != first.contents:
                raise UsageError(
                    f"{first.scope.root} has changed between the two times that it was opened, so "
                    "a join would mix old and new values. Open it once, and join views of that."
                )
            pinned = View(view.catalog.pinned(), view.handles, view.selection, view.field)
            groups[number] = groups[number]._replace(view=pinned)
    return groups


def _places(first: View, group: FieldGroup, how: str) -> Array | None:
    """Where the group has each id of `first`, or -1. None if all are in the same places."""
    view, count = group.view, len(first)
    places = np.empty(count, np.int64)
    for start in range(0, count, _PAGE):
        page = range(start, min(start + _PAGE, count))
        ids = first.ids_at(page)
        is_in_step = page.stop <= len(view) and view.ids_at(page) == ids
        places[start : page.stop] = page if is_in_step else view.find(ids)
    if how != "inner" and len(missing := np.flatnonzero(places < 0)):
        raise UnknownIdError(
            f"{view.catalog.scope.root}: the field {quoted(next(iter(group.fields)))} lacks "
            f"{len(missing):,} of the first store's ids, such as "
            f"{quoted(first.ids_at([int(missing[0])])[0])}. To leave those out, give how='inner'."
        )
    return None if len(view) == count and np.array_equal(places, np.arange(count)) else places
