"""Moved to jobs.manifest_repair."""

from featstore.jobs.manifest_repair import RelocateReport, mend_manifest

__all__ = ["RelocateReport", "mend_manifest"]
