"""Tells what a source file is by its content, whatever its name."""

import re
from contextlib import suppress

from featstore.errors import CorruptError
from featstore.format import header
from featstore.legacy.hdf5_signature import is_hdf5
from featstore.legacy.text import encoding_of, open_bytes
from featstore.storage.source import Source, with_block_cache

_MAGICS = {
    header.BARE_MAGIC: "lilcom",
    b"\x93NUMPY": "npy",
    b"PK\3\4": "npz",
    b"PK\5\6": "npz",
    b"PAR1": "parquet",
    b"\0B": "kaldi object",
}
_PATTERNS = {
    "manifest": r'\{\s*"|\[\s*[{\]]|(?:(?:#.*|---)\n\s*)*-\s+[{\w"\'].*:',
    # A binary object, a text matrix or vector, or a line of integers.
    "ark": r"[^\s\0]+(?: \0B|[ \t]+\[|[ \t]+[-\d][-\d \t]*$)",
    "scp": r"[^\s\0]+[ \t\xa0]+[^\s\0][^\0]*\Z",
}
_NAMED_KINDS = {".scp": "scp"} | dict.fromkeys((".json", ".jsonl", ".yaml", ".yml"), "manifest")
_SAMPLE = 4096


def kind_of(source: Source) -> str:
    """One of the values of `_MAGICS`, the keys of `_PATTERNS`, "archive", "hdf5" or "other"."""
    if header.resembles_header(source.start):
        return "archive"
    for magic, kind in _MAGICS.items():
        if source.start.startswith(magic):
            return kind
    source = with_block_cache(source)
    if is_hdf5(source):
        return "hdf5"
    sample = b"\0"
    with suppress(CorruptError), open_bytes(source) as stream:
        sample = stream.read1(_SAMPLE)
    text = re.sub("\r\n?", "\n", sample.decode(encoding_of(sample), "replace")).lstrip()
    # Malformed text can pass for another kind, so a name that tells gets the better error.
    suffix = "." + source.location.basename.removesuffix(".gz").rpartition(".")[2].lower()
    if "\0" not in text and suffix in _NAMED_KINDS:
        return _NAMED_KINDS[suffix]
    kinds = (k for k, pattern in _PATTERNS.items() if re.match(pattern, text, re.MULTILINE))
    return next(kinds, "ark" if suffix == ".ark" and "\0" not in text else "other")
