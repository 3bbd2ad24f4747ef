"""Moved to lazy."""

from featstore.lazy import load, require

__all__ = ["load", "require"]
