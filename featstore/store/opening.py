"""What `featstore.open` checks, before it lets a program read a store."""

import warnings

from featstore.errors import FeatstoreWarning, MissingFileError
from featstore.storage.access import may_list
from featstore.storage.location import CacheOptions
from featstore.storage.settings import read_settings
from featstore.store.catalog import Catalog
from featstore.store.index.format import MIXED_FEATURES, UNFINISHED_SHARDS
from featstore.store.losses import find_losses, refuse_losses, unclosed_warnings
from featstore.store.members import Scope
from featstore.store.mixtures import mixture_warning


class DoubtWarning(FeatstoreWarning):
    """A store may not be what was meant, although no array is known to be lost."""


def open_catalog(scope: Scope, cache: CacheOptions | None, allow_missing: bool) -> Catalog:
    """With a fresh index that has no flag set, it looks at nothing else."""
    is_stale = False

    def check() -> None:
        nonlocal is_stale
        is_stale = True
        if not allow_missing:
            refuse_losses(find_losses(scope))

    catalog = Catalog(scope, allow_missing and may_list(scope.root), cache, check)
    members, flags = catalog.members(), catalog.index().flags
    if not members and not read_settings(scope.root):
        raise MissingFileError(
            f"{scope.root}: there are no archives (*.lca) here. Check the path, or make a "
            "store with `featstore extract` or `featstore convert`."
        )
    if is_stale and not allow_missing:
        for message in unclosed_warnings(scope, members):
            warnings.warn(message, DoubtWarning, stacklevel=3)
    if flags & UNFINISHED_SHARDS and not allow_missing:
        refuse_losses(find_losses(scope))
    may_be_mixed = is_stale or flags & MIXED_FEATURES
    if may_be_mixed and (mixture := mixture_warning(scope, (member.name for member in members))):
        warnings.warn(mixture, DoubtWarning, stacklevel=3)
    return catalog
