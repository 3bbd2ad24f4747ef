"""Accounts for the bytes of a file that lie outside the object which was read from it."""

from collections.abc import Callable

from featstore.groups import LeftOut

_MAX_PADDING = 2**20


def leftover(
    place: str, read: Callable[[int, int], bytes], start: int, stop: int, what: str
) -> LeftOut | None:
    """Reports the bytes from `start` to `stop`, which lie outside the object that was read.

    Blank padding is only listed. Anything else may be more arrays, and so is a failure.
    """
    if stop <= start:
        return None
    span = f"{stop - start:,} bytes at byte {start:,}"
    if stop - start <= _MAX_PADDING and not read(start, stop - start).strip(b"\0 \t\r\n\x1a"):
        return LeftOut(place, f"{span}, which are blank and no part of its {what}")
    cause = (
        f"{place}: {span} are no part of its {what}, and were not converted. If several were "
        "saved into this file, give each a file of its own."
    )
    return LeftOut(place, cause, is_failure=True)
