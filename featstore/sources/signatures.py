"""Tells what a source file is by its content, whatever its name."""

import re
from contextlib import suppress
from itertools import islice

from featstore.errors import CorruptError
from featstore.format import blocks
from featstore.sources.hdf5.signature import is_hdf5
from featstore.sources.kaldi.scp import read_scp
from featstore.sources.lhotse.manifests import Manifest
from featstore.sources.pointers import POINTER, pointer_cause
from featstore.sources.text import encoding_of, open_bytes, read_lines
from featstore.storage.access import with_block_cache
from featstore.storage.location import Location
from featstore.storage.source import Source

LISTS = ("scp", "manifest")
UNCLEAR = "text"  # It has URLs and starts as a list does, but is not clearly one.

_MAGICS = {
    blocks.BARE_MAGIC: "lilcom",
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
_NESTED_NUMBERS = re.compile(r"\S+\s[-+.e\d\s]*;[-+.e\d\s;]*")  # Kaldi's pairs, in text
# What prose does not put after a line's first word: a URL alone, a pipe, or the path of a file.
_TARGET = re.compile(
    r"""[\w+.:-]+://\S*[^\s.,;)>"']
    | .*\|
    | (?!.*://) (?: [^\s/]*/\S+ | .*\.\w+ ) (?::\S+)? (?:\[[\d:,]*\])?""",
    re.VERBOSE,
)
# Nor does an id look like a label, a bullet, a heading or a setting's name.
_NO_ID = re.compile(r"\W+|[#;<\[].*|.*[:=]|\d+[.)]")


def source_kind(source: Source) -> str:
    """As `guess_kind`, but safe to act on: only what is clearly a list may name URLs."""
    kind = guess_kind(source)
    if kind not in LISTS or _suffix(source.location) in _NAMED_KINDS:
        return kind
    try:
        if any(
            _NESTED_NUMBERS.fullmatch(line) for _, line in islice(read_lines(source.location), 1)
        ):
            return "ark"
        has_urls = any("://" in line.replace("\\/", "/") for _, line in read_lines(source.location))
        return UNCLEAR if has_urls and not _is_all_list(source.location, kind) else kind
    except CorruptError:
        return UNCLEAR


def guess_kind(source: Source) -> str:
    """From its start: a value of `_MAGICS`, a key of `_PATTERNS`, or one of those named below."""
    if blocks.resembles_header(source.start):
        return "archive"
    for magic, kind in _MAGICS.items():
        if source.start.startswith(magic):
            return kind
    source = with_block_cache(source)
    if pointer_cause(source):
        return POINTER
    if is_hdf5(source):
        return "hdf5"
    sample = b"\0"
    with suppress(CorruptError), open_bytes(source) as stream:
        sample = stream.read1(_SAMPLE)
    text = re.sub("\r\n?", "\n", sample.decode(encoding_of(sample), "replace")).lstrip()
    # Malformed text can pass for another kind, so a name that tells gets the better error.
    suffix = _suffix(source.location)
    if "\0" not in text and suffix in _NAMED_KINDS:
        return _NAMED_KINDS[suffix]
    kinds = (k for k, pattern in _PATTERNS.items() if re.match(pattern, text, re.MULTILINE))
    return next(kinds, "ark" if suffix == ".ark" and "\0" not in text else "other")


def unclear_cause(location: Location) -> str:
    return (
        f"{location}: this text has URLs, but not all its lines are those of an scp file or a "
        "manifest, so none was fetched. If it is one, end its name with .scp or .jsonl."
    )


def _is_all_list(location: Location, kind: str) -> bool:
    if kind == "manifest":
        return sum(1 for _ in Manifest(location).entries()) > 0
    return all(
        _TARGET.fullmatch(line.text) and not _NO_ID.fullmatch(line.id)
        for line in read_scp(location)
    )


def _suffix(location: Location) -> str:
    return "." + location.basename.removesuffix(".gz").rpartition(".")[2].lower()
