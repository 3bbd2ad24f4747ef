"""Lhotse's bare archives and manifests, read without Lhotse."""
