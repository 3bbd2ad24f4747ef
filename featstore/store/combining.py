"""`featstore.join` puts stores side by side, and `featstore.concat` one after another."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import groupby
from typing import cast

import numpy as np

from featstore.errors import (
    DuplicateIdError,
    UnknownIdError,
    UnsupportedError,
    UsageError,
    quoted,
    warn,
)
from featstore.format.fields import PLAIN, Field, check_names, difference, with_slots
from featstore.format.layout import Array
from featstore.format.row_ids import as_row_ids
from featstore.idset import IdSet
from featstore.runs import PAGE_IDS, PAGE_ROWS
from featstore.storage.access import real_path
from featstore.store.catalog import DoubtWarning
from featstore.store.chain import Chain, chain_of
from featstore.store.members import differing_features
from featstore.store.samples import Part, Samples
from featstore.store.store import Store, samples_of
from featstore.store.view import View
from featstore.types import JoinKind


def join(*parts: Store | Mapping[str, Store], how: JoinKind = "left") -> Store:
    """Returns one store of samples, in the order of the first part. Nothing is rewritten.

    A part is a store of samples, or a dict from a field's name to a store of plain arrays.
    An id of the first that another lacks is an error, or with `how="inner"`, is left out.
    """
    if how not in ("left", "inner"):
        raise UsageError(f"how is 'left' or 'inner', not {how!r}.")
    given = [part for argument in parts for part in _parts_of(argument)]
    if not given:
        raise UsageError("join needs at least one store.")
    _check_names_differ(given)
    given = _on_one_snapshot(given)
    first = given[0].view
    matches = [None, *(_positions_in(part, first, how) for part in given[1:])]
    is_kept = np.ones(len(first), bool)
    for found in matches:
        if found is not None:
            is_kept &= found >= 0
    kept = None if is_kept.all() else np.flatnonzero(is_kept)
    aligned = []
    for (view, fields), found in zip(given, matches, strict=True):
        positions = kept if found is None else found[is_kept]
        aligned.append(Part(view if positions is None else view.select(positions), fields))
    return Store._of(Samples(aligned))


def _parts_of(argument: Store | Mapping[str, Store]) -> Sequence[Part]:
    if isinstance(argument, Store) or not isinstance(argument, Mapping):
        if (samples := samples_of(argument)).is_plain:
            raise UsageError(
                f"{argument!r} holds plain arrays, which need a field's name: give "
                "{'name': store}."
            )
        return samples.parts
    parts = []
    for name, store in cast(Mapping[str, Store], argument).items():
        if not (samples := samples_of(store)).is_plain:
            raise UsageError(
                f"the field {quoted(name)} needs plain arrays, and {store!r} holds samples. Give "
                "the store by itself, or one field of it with `store.field(name)`."
            )
        view, field = samples.source_of(PLAIN.name)
        parts.append(Part(view, {name: field}))
    return parts


def _check_names_differ(parts: list[Part]) -> None:
    owners: dict[str, View] = {}
    for view, fields in parts:
        for name in fields:
            if name in owners:
                raise UsageError(
                    f"the field {quoted(name)} is in both {owners[name].catalog.scope.root} and "
                    f"{view.catalog.scope.root}. Give one another name, as in "
                    f"{{'other': store.field({quoted(name)})}}."
                )
            owners[name] = view
    check_names({name: field.kind for part in parts for name, field in part.fields.items()})


def _on_one_snapshot(parts: list[Part]) -> list[Part]:
    """Pins the parts that may come from the same store to one snapshot of it.

    Parts are read separately, so otherwise one could return old values and another new ones.
    """
    by_store: dict[Hashable, list[View]] = {}
    pinned: set[View] = {view for view, _ in parts if isinstance(view, Chain)}
    for view in (view for view, _ in parts if view not in pinned):
        scope = view.catalog.scope
        paths = scope.folders or (scope.files.values() if scope.files else [scope.root])
        by_store.setdefault(frozenset(map(real_path, paths)), []).append(view)
    for views in by_store.values():
        if len({view.catalog.contents for view in views}) > 1:
            raise UsageError(
                f"{views[0].catalog.scope.root} has changed between the two times that it was "
                "opened, so a join would mix old and new values. Open it once, and join its views."
            )
        if len(views) > 1:
            pinned.update(views)
    return [Part(view.pinned() if view in pinned else view, fields) for view, fields in parts]


def _positions_in(part: Part, first: View, how: str) -> Array | None:
    """Returns the part's position of each id of `first`, or -1. None if no position differs."""
    view, count = part.view, len(first)
    positions = np.empty(count, np.int64)
    for start in range(0, count, PAGE_IDS):
        page = range(start, min(start + PAGE_IDS, count))
        ids = first.ids_at(page)
        is_in_step = page.stop <= len(view) and view.ids_at(page) == ids
        positions[start : page.stop] = page if is_in_step else view.find(ids)
    if how != "inner" and len(missing := np.flatnonzero(positions < 0)):
        raise UnknownIdError(
            f"{view.catalog.scope.root}: the field {quoted(next(iter(part.fields)))} lacks "
            f"{len(missing):,} of the first store's ids, such as "
            f"{quoted(first.ids_at(missing[:1])[0])}. To leave those out, give how='inner'."
        )
    return None if len(view) == count and np.array_equal(positions, np.arange(count)) else positions


def concat(stores: Iterable[Store]) -> Store:
    """Returns stores, views or joins as one store, in the order given. Nothing is rewritten.

    They must have the same fields, and no id in common. Its `attrs` are those of the first.
    """
    if isinstance(stores, Store) or not isinstance(stores, Iterable):
        raise UnsupportedError("concat takes a list of stores, as in concat([a, b]).")
    stores = list(stores)
    if not stores:
        raise UsageError("concat needs at least one store.")
    if not all(samples.is_plain for samples in list(map(samples_of, stores))):
        # A store to which nothing was written has no fields, and looks like one of plain arrays.
        stores = [store for store in stores if store.fields or len(store)]
    each = list(map(samples_of, stores))
    kinds = [{name: read.field.kind for name, read in one.fields.items()} for one in each]
    for store, own in zip(stores, kinds, strict=True):
        if cause := difference(with_slots(own), with_slots(kinds[0]), repr(stores[0])):
            raise UsageError(
                f"{store!r} {cause}. To take what they share, give `store.field(name)` of each."
            )
    _check_ids_differ(stores)
    if causes := differing_features({repr(store): store.attrs for store in stores}):
        warn(f"concat: these stores hold different features: {causes}.", DoubtWarning)

    # Neighbouring fields that come from the same part in every store are read together.
    parts = []
    for _, group in groupby(kinds[0], lambda name: [id(one.part_of[name]) for one in each]):
        names = list(group)
        fields = {name: Field(name, kinds[0][name], slot) for slot, name in enumerate(names)}
        chain = chain_of([one.part_of[names[0]] for one in each], tuple(fields.values()))
        is_whole = len(names) == len(kinds[0])  # If not, it is pinned as the parts of a join are.
        parts.append(Part(chain if is_whole else chain.pinned(), fields))
    return Store._of(Samples(parts))


def _check_ids_differ(stores: Sequence[Store]) -> None:
    seen = IdSet()
    for number, store in enumerate(stores):
        for start in range(0, len(store), PAGE_ROWS):
            texts = store.ids[start : start + PAGE_ROWS]
            ids = as_row_ids(texts)
            if number and (is_repeat := seen.repeats(ids)).any():
                id = texts[is_repeat.argmax()]
                other = next(earlier for earlier in stores if id in earlier)
                raise DuplicateIdError(
                    f"the id {quoted(id)} is in both {other!r} and {store!r}. Leave it out of one "
                    "with `select`."
                )
            if number < len(stores) - 1:
                seen.update(ids)
