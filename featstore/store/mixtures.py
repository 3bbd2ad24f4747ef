"""Moved to store.members."""

from featstore.store.members import describes_features, disagreement, mixture_warning

__all__ = ["describes_features", "disagreement", "mixture_warning"]
