"""Names for ids in formats that cannot hold every id. No two ids get the same name."""

import hashlib
import re
from collections.abc import Container
from itertools import accumulate
from urllib.parse import quote

MAX_HDF5_NAME = 60_000  # bytes; near 64 KiB, HDF5 crashes
_MAX_PART = 200  # bytes; file systems allow 255
_MAX_PATH = 1000
_ODD = re.compile(r"[%\\\0-\x1f\x7f]")


def hdf5_name(id: str, ids: Container[str]) -> str:
    """A slash makes a group, unless another array has that group's name."""
    parts = id.split("/")
    groups = accumulate(parts[:-1], lambda above, part: f"{above}/{part}")
    is_plain = not _ODD.search(id) and not {"", ".", ".."} & set(parts)
    name = id if is_plain and not any(group in ids for group in groups) else _escaped(id)
    return name if len(name.encode()) <= MAX_HDF5_NAME else hashed(id)


def file_name(id: str, is_folder: bool = False) -> str:
    """Without its suffix. A slash makes a folder."""
    parts = id.split("/")
    folders = parts if is_folder else parts[:-1]
    is_plain = (
        not _ODD.search(id)
        and len(id.encode()) <= _MAX_PATH
        and all(0 < len(part.encode()) <= _MAX_PART and part[0] != "." for part in parts)
        and not any(part.lower().endswith((".npy", ".jsonl")) for part in folders)
    )
    if is_plain:
        return id
    return _one_part(id)


def field_name(name: str) -> str:
    """For a dataset in a sample's group, or a file in its folder. A slash makes no level."""
    return _one_part(name) if "/" in name else file_name(name)


def kaldi_key(id: str) -> str:
    is_plain = not _ODD.search(id) and id.isprintable() and " " not in id
    return id if is_plain else quote(id, safe="/")


def hashed(id: str) -> str:
    """Escaping never gives `%%`, so this meets no other name."""
    return f"{_escaped(id)[:100]}%%{hashlib.sha256(id.encode()).hexdigest()[:32]}"


def _one_part(id: str) -> str:
    return name if len(name := _escaped(id)) <= _MAX_PART else hashed(id)


def _escaped(id: str) -> str:
    """It always holds a `%`, which no plain name does."""
    name = quote(id, safe="")
    return name if "%" in name and name[0] != "." else f"%{ord(id[0]):02X}{name[1:]}"
