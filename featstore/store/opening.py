"""Moved to store.catalog."""

from featstore.store.catalog import DoubtWarning, open_catalog

__all__ = ["DoubtWarning", "open_catalog"]
