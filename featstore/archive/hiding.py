"""Moved to archive.index_chain."""

from featstore.archive.index_chain import check_changeable, check_hideable, hide, removal_blocks

__all__ = ["check_changeable", "check_hideable", "hide", "removal_blocks"]
