"""Moved to storage.location."""

from featstore.storage.location import CachedLocation, CacheOptions, through

__all__ = ["CacheOptions", "CachedLocation", "through"]
