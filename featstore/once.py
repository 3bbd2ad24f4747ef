"""A property that is worked out on first use.

Before Python 3.12, that of functools holds one lock for all of a class's objects meanwhile. A child
that was forked just then would wait for ever on its own first use.
"""

import sys
from functools import cached_property as _standard  # noqa: TID251
from typing import TYPE_CHECKING, Any

__all__ = ["cached_property"]

if TYPE_CHECKING or sys.version_info >= (3, 12):
    cached_property = _standard
else:

    class cached_property(_standard):
        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            if instance is None:
                return self
            return vars(instance).setdefault(self.attrname, self.func(instance))
