"""Imports the packages that are optional, or too slow to load for every program.

A process that is forked during another thread's import inherits half a module and its lock, and
would wait for that lock for ever. So readers import what they need when they are made, and a child
that was forked during one of these imports all the same is refused further ones.
"""

import importlib
import os
import sys
from typing import Any

from featstore.errors import MissingExtraError, UsageError

_loaded: set[str] = set()
_under_way: dict[object, tuple[int, str]] = {}  # the process and the module of each import


def load(module: str) -> Any:
    """Imports a module on first use, and returns it."""
    if module in _loaded and (found := sys.modules.get(module)):
        return found
    for process, other in list(_under_way.values()):
        if process != os.getpid():
            raise UsageError(
                f"cannot import {module}: this process was forked while another thread was "
                f"importing {other}. Open stores and make readers before you start threads."
            )
    token = object()
    try:
        _under_way[token] = os.getpid(), module
        found = importlib.import_module(module)
    finally:
        _under_way.pop(token, None)
    _loaded.add(module)
    return found


def require(module: str, extra: str) -> Any:
    """As `load`, for a module of an optional extra. Says what to install if it is missing."""
    try:
        return load(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {error.name or module}: run `pip install '.[{extra}]'` "
            "in featstore's checkout."
        ) from error
