"""Storage keys: `offset,size,size,...`, and perhaps `@` and a check of the record.

Without its check, a key names only a place. Indexes hold keys in that form, since they have each
record's checksum anyway, and Lhotse's own reader parses no other.
"""

import re
from collections.abc import Iterable
from itertools import accumulate

from featstore.errors import UsageError, quoted
from featstore.format.layout import Layout
from featstore.format.limits import MAX_CHUNK_BYTES, MAX_CHUNKS

_NUMBER = re.compile(r"[0-9]{1,15}")
_CHECK = re.compile(r"@[0-9a-f]{8}")
_CHECK_SIZE = 9


def format_key(offset: int, sizes: Iterable[int]) -> str:
    return ",".join(map(str, (offset, *sizes)))


def with_check(key: str, check: int) -> str:
    return f"{key}@{check:08x}"


def split_check(key: str) -> tuple[str, int | None]:
    """The key without its check, and the check if it has one."""
    if isinstance(key, str) and _CHECK.fullmatch(key[-_CHECK_SIZE:]):
        return key[:-_CHECK_SIZE], int(key[1 - _CHECK_SIZE :], 16)
    return key, None


def is_parsed_by_lhotse(layout: Layout) -> bool:
    """Whether the array's key goes without a check, so that Lhotse's own reader can take it."""
    return layout.codec.name == "lilcom"


def parse_key(key: str) -> list[int]:
    """The offset of each chunk, then the end of the last."""
    parts = split_check(key)[0].split(",", MAX_CHUNKS + 1) if isinstance(key, str) else []
    if len(parts) > MAX_CHUNKS + 1:
        problem = f"it names over {MAX_CHUNKS:,} chunks"
    elif len(parts) < 2 or not all(map(_NUMBER.fullmatch, parts)):
        problem = "a key is text such as '96,36911,8707': an offset, then each chunk's size"
    else:
        numbers = list(map(int, parts))
        if min(numbers[1:]) >= 1 and max(numbers[1:]) <= MAX_CHUNK_BYTES:
            return list(accumulate(numbers))
        problem = f"a chunk has 1 to {MAX_CHUNK_BYTES:,} bytes"
    raise UsageError(
        f"malformed storage key {quoted(key)}: {problem}. To read by id, use featstore.open."
    )
