"""Tells a rerun of a conversion from one that adds other sources to the store."""

import hashlib
import json
from collections.abc import Iterable
from itertools import islice
from typing import Any

from featstore.errors import UsageError, quoted
from featstore.jobs.blocks import ids_of_items
from featstore.jobs.claim import Terms
from featstore.sources.items import Listed
from featstore.storage.location import Location
from featstore.storage.settings import changes_in
from featstore.store.catalog import Catalog
from featstore.store.members import Scope

NAMED_FILES = "the files that were named"  # the first job's fingerprint, in the store's settings
_PAGE = 4096


def name_of_input(terms: Terms) -> str:
    """Under which a store records a later job's sources, with the options that it had."""
    text = json.dumps([terms.sources[NAMED_FILES], terms.attrs["conversion"]], sort_keys=True)
    return f"added {hashlib.sha256(text.encode()).hexdigest()[:32]}"


def negotiate(
    dest: Location, items: Iterable[Listed] | None, earlier: dict[str, Any], terms: Terms
) -> Terms:
    """New sources may not give an id that the store has. Without `items`, they replace it."""
    known, name = earlier.get("sources", {}), name_of_input(terms)
    has_same_files = known.get(NAMED_FILES) == terms.sources[NAMED_FILES]
    options = earlier.get("attrs", {}).get("conversion")
    if (
        has_same_files
        and isinstance(options, dict)
        and not changes_in(options, terms.attrs["conversion"])
    ):
        return terms
    if name not in known and items is not None and (id := _first_held(dest, items)):
        if has_same_files:
            return terms  # The job names the option that differs.
        raise UsageError(
            f"{dest}: it has {quoted(id)} already, so its sources have changed since it was "
            "started, or these repeat its ids. Add --replace to store the new values, or choose "
            "another destination."
        )
    others = {file: stamp for file, stamp in terms.sources.items() if file != NAMED_FILES}
    return Terms(terms.attrs, others | {name: ""}, is_guest=True)


def _first_held(dest: Location, items: Iterable[Listed]) -> str | None:
    index = Catalog(Scope(dest), is_live=True).index()
    ids = (id for item in items for id in ids_of_items([(item.id, item)]))
    while index.count and (page := list(islice(ids, _PAGE))):
        for id, position in zip(page, index.find(page), strict=True):
            if position >= 0:
                return id
    return None
