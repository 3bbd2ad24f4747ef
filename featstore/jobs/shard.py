"""Moved to jobs.claim."""

from featstore.jobs.claim import Shard

__all__ = ["Shard"]
