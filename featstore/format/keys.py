"""Storage keys: `offset,size,size,...`."""

import re
from collections.abc import Iterable
from itertools import accumulate

from featstore.errors import UsageError, quoted
from featstore.format.limits import MAX_CHUNK_BYTES, MAX_CHUNKS

_NUMBER = re.compile(r"[0-9]{1,15}")


def format_key(offset: int, sizes: Iterable[int]) -> str:
    return ",".join(map(str, (offset, *sizes)))


def parse_key(key: str) -> list[int]:
    """The offset of each chunk, then the end of the last."""
    parts = key.split(",", MAX_CHUNKS + 1) if isinstance(key, str) else []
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
