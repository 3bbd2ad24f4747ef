"""Work that is put off until its first use, in ways that survive a fork: imports and properties."""

import importlib
import os
import sys
from functools import cached_property as _standard  # noqa: TID251
from typing import TYPE_CHECKING, Any

from featstore.errors import MissingExtraError, UsageError

_loaded: set[str] = set()
_under_way: dict[object, tuple[int, str]] = {}  # the process and the module of each import

__all__ = ["cached_property", "load", "require"]

# Before Python 3.12, the standard property holds one lock for all objects of a class while it
# computes a value. A child that was forked just then would wait for ever on its own first use.
if TYPE_CHECKING or sys.version_info >= (3, 12):
    cached_property = _standard
else:

    class cached_property(_standard):
        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            if instance is None:
                return self
            return vars(instance).setdefault(self.attrname, self.func(instance))


def load(module: str) -> Any:
    """Imports a module on first use, and returns it.

    A process that is forked during another thread's import inherits half a module and its lock, and
    would wait for that lock for ever. So readers import what they need when they are made, and a
    child that was forked during one of these imports is refused any further one.
    """
    if module in _loaded and (found := sys.modules.get(module)):
        return found
    for process, other in list(_under_way.values()):
        if process != os.getpid():
            raise UsageError(
                f"cannot import {module}: this process was forked while another thread was "
                f"importing {other}. Import that module before you start threads."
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
    """Imports a module of an optional extra, or says what to install."""
    try:
        return load(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {error.name or module}: run `pip install '.[{extra}]'` "
            "in featstore's checkout."
        ) from error
