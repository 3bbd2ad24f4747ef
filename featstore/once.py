"""Moved to lazy."""

from featstore.lazy import cached_property

__all__ = ["cached_property"]
