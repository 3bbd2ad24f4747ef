"""Moved to archive.fetch."""

from featstore.archive.fetch import fetch_field, fetch_field_descriptor, fetch_sample_descriptor

__all__ = ["fetch_field", "fetch_field_descriptor", "fetch_sample_descriptor"]
