"""Moved to storage.access."""

from featstore.storage.access import (
    check_writable,
    exists,
    is_folder,
    matches,
    may_list,
    move_file,
    real_path,
    remove_folder,
    walk,
    whole_file,
)

__all__ = [
    "check_writable",
    "exists",
    "is_folder",
    "matches",
    "may_list",
    "move_file",
    "real_path",
    "remove_folder",
    "walk",
    "whole_file",
]
