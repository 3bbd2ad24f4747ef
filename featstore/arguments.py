"""Checks of arguments that several layers share."""

import operator
from typing import Any

from featstore.errors import UnsupportedError, UsageError


def as_integer(name: str, value: Any, least: int, most: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise UnsupportedError(f"{name} is a whole number, not {value!r}.") from None
    if number < least or (most is not None and number > most):
        allowed = f"at least {least}" if most is None else f"from {least} to {most}"
        raise UsageError(f"{name} must be {allowed}, not {number}.")
    return number
