"""Release 1's pickles look for `ConversionReport` here."""

from featstore.jobs.report import ConversionReport

__all__ = ["ConversionReport"]
