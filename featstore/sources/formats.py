"""The table of source formats: how to recognise each by its content, and how to scan it."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from featstore.errors import (
    CorruptError,
    FeatstoreError,
    MissingExtraError,
    UsageError,
    raise_if_out_of_resources,
)
from featstore.format.blocks import BARE_MAGIC, resembles_header
from featstore.groups import LeftOut, Scan
from featstore.sources import foreign, kaldi_ark, kaldi_folder, npy, pytorch, safetensors, tables
from featstore.sources.choices import Choices
from featstore.sources.context import LISTS, OTHER, PART, UNCLEAR, Context, ScanFile, SourceFile
from featstore.sources.files import POINTER, open_bytes, pointer_cause, read_lines
from featstore.sources.hdf5.signature import is_hdf5
from featstore.sources.kaldi_scp import read_scp
from featstore.sources.lhotse.manifests import Manifest
from featstore.sources.references import References
from featstore.sources.values import FileScan, in_groups, with_prefix, with_versions
from featstore.storage.access import with_block_cache
from featstore.storage.changes import blaming_changes
from featstore.storage.location import Location
from featstore.storage.source import Source

_HEAD_BYTES, _TEXT_BYTES = 512, 4096
_LOCAL_ITEMS = 64  # The objects of a larger group live long enough to cause full collections.
_TEXT_PATTERNS = {
    "manifest": r'\{\s*"|\[\s*[{\]]|(?:(?:#.*|---)\n\s*)*-\s+[{\w"\'].*:',
    # A binary object, a text matrix or vector, or a line of integers.
    "ark": r"[^\s\0]+(?: \0B|[ \t]+\[|[ \t]+[-\d][-\d \t]*$)",
    "scp": r"[^\s\0]+[ \t\xa0]+[^\s\0][^\0]*\Z",
}
_LIST_SUFFIXES = {".scp": "scp"} | dict.fromkeys((".json", ".jsonl", ".yaml", ".yml"), "manifest")
_NESTED_NUMBERS = re.compile(r"\S+\s[-+.e\d\s]*;[-+.e\d\s;]*")  # Kaldi's pairs, in text
# What follows the id in an scp file, but not the first word in prose: a URL, a pipe or a path.
_SCP_TARGET = re.compile(
    r"""[\w+.:-]+://\S*[^\s.,;)>"']
    | .*\|
    | (?!.*://) (?: [^\s/]*/\S+ | .*\.\w+ ) (?::\S+)? (?:\[[\d:,]*\])?""",
    re.VERBOSE,
)
# First words that are not ids: labels, bullets, headings and the names of settings.
_NOT_AN_ID = re.compile(r"\W+|[#;<\[].*|.*[:=]|\d+[.)]")


class Format(NamedTuple):
    """A row of `FORMATS`."""

    kind: str  # as `featstore info` shows it
    suffixes: tuple[str, ...]  # A file with such a name and other content is reported as damaged.
    magic: bytes | None  # a pattern for the file's start, or None if `guess_kind` has a test
    scan: ScanFile | None  # None if it takes a higher layer, so that the caller must supply it
    is_certain: bool = True  # False if other files can begin in the same way by chance


def _scan_hdf5(file: SourceFile, context: Context) -> FileScan:
    from featstore.sources.hdf5 import datasets, samples  # They import h5py, which is slow.

    if context.choices.samples:
        return context.shared(samples.GroupedFiles).scan(file.location, context.stem(file))
    return context.explain_if_empty(datasets.scan_datasets(file, context), file)


# The first row whose pattern matches decides, so those with weak patterns come last.
FORMATS = [
    Format("pt", (".pt", ".pth"), foreign.PYTORCH_START, pytorch.scan),
    Format("safetensors", (".safetensors",), foreign.SAFETENSORS_START, safetensors.scan),
    Format("arrow", (".arrow", ".feather"), foreign.ARROW_START, tables.scan_table),
    Format("npy", (".npy",), npy.NPY_MAGIC, tables.scan_npy),
    Format("npz", (".npz",), b"PK\3\4|PK\5\6", npy.scan_npz),
    Format("parquet", (".parquet",), b"PAR1", tables.scan_table),
    Format("lilcom", (".llc",), BARE_MAGIC, npy.scan_llc, is_certain=False),
    Format("kaldi object", (), kaldi_ark.BINARY, kaldi_ark.scan_object, is_certain=False),
    Format("archive", (".lca",), None, None),
    Format("hdf5", (".h5", ".hdf5"), None, _scan_hdf5),
    Format("manifest", (), None, None, is_certain=False),
    Format("ark", (".ark",), None, kaldi_ark.scan_ark, is_certain=False),
    Format("scp", (), None, kaldi_folder.scan_list, is_certain=False),
]


def scan_files(
    files: Sequence[SourceFile],
    choices: Choices | None = None,
    references: References | None = None,
    *,
    scanners: Mapping[str, ScanFile] | None = None,
    trust_pt: bool = False,
    store_attrs: dict[str, Any] | None = None,
) -> Scan:
    """Yields the items in source files, and accounts for everything else that the files hold.

    `scanners` supplies the scan functions that the table lacks, by kind. `store_attrs` receives the
    attributes that the files give to a store as a whole. If a file cannot be scanned to its end,
    the rest of it is one failure, and the scan goes on with the next file.
    """
    choices = choices or Choices()
    if is_prefixed := choices.id_from == "source/path":
        choices = replace(choices, id_from=None)
    attrs = {} if store_attrs is None else store_attrs
    context = Context(files, choices, references or References(), trust_pt, attrs)
    scanners = {row.kind: row.scan for row in FORMATS if row.scan} | dict(scanners or {})
    return in_groups(_scan_each(context, scanners, is_prefixed), _LOCAL_ITEMS)


def _scan_each(context: Context, scanners: Mapping[str, ScanFile], is_prefixed: bool) -> FileScan:
    # Parquet files come last, when it is known which of them gave ids to a matrix.
    for file in sorted(context.files, key=lambda file: file.kind == "parquet"):
        try:
            with blaming_changes([file.version] if file.version else []):
                scan = _scan_file(file, context, scanners.get(file.kind))
                yield from with_prefix(scan, f"{file.source}/") if is_prefixed else scan
        except (UsageError, MissingExtraError):
            raise
        except FeatstoreError as error:
            raise_if_out_of_resources(error)
            yield LeftOut(str(file.location), str(error), is_failure=True)


def _scan_file(file: SourceFile, context: Context, scan: ScanFile | None) -> FileScan:
    path = str(file.location)
    if file.refusal:
        yield file.refusal
        return
    assert file.version
    if file.is_newer_kind and (others := context.array_files):
        if file.stem in others:
            reason = f"a second file with the name of {others[file.stem]}"
            yield LeftOut(path, reason, advice="Convert it by itself", holds_numbers=True)
            return
        # The fingerprint of the files leaves it out, so a rerun must compare it separately.
        context.references.remember(file.location.path, file.version)
    if file.kind in LISTS and not file.is_named:
        yield LeftOut(path, "text in a folder; name an scp or a manifest to convert it")
    elif scan and file.kind == "archive":
        yield from scan(file, context)  # An archive may grow, so its scan decides on versions.
    elif scan:
        yield from with_versions(scan(file, context), file.version)
    elif file.kind != PART:
        yield LeftOut(path, "a file of no kind that holds arrays")


def guess_kind(source: Source) -> str:
    """Returns the kind of the format that the file starts like, or else `POINTER` or `OTHER`."""
    source = with_block_cache(source)
    if pointer_cause(source):
        return POINTER
    if resembles_header(source.start):
        return "archive"
    head = source.read(0, _HEAD_BYTES)
    for row in FORMATS:
        if row.magic and re.match(row.magic, head, re.DOTALL):
            return row.kind
    return "hdf5" if is_hdf5(source) else _kind_of_text(source)


def _kind_of_text(source: Source) -> str:
    sample = b"\0"
    with suppress(CorruptError), open_bytes(source) as stream:
        sample = stream.read1(_TEXT_BYTES)
    # Malformed text can pass for another format, so a telling name leads to a better error.
    suffix = _suffix(source.location)
    if suffix in _LIST_SUFFIXES and b" " + kaldi_ark.BINARY not in sample:
        return _LIST_SUFFIXES[suffix]
    # The sample may end inside a character, or go on with an ark's binary values.
    text = re.sub("\r\n?", "\n", sample.decode("utf-8-sig", "replace")).lstrip()
    for kind, pattern in _TEXT_PATTERNS.items():
        if re.match(pattern, text, re.MULTILINE):
            return kind
    return "ark" if suffix == ".ark" and "\0" not in text else OTHER


def source_kind(source: Source) -> str:
    """Like `guess_kind`, but safe to act on: only a file that is clearly a list may name URLs."""
    kind, location = guess_kind(source), source.location
    if kind not in LISTS or _suffix(location) in _LIST_SUFFIXES:
        return kind
    try:
        if any(_NESTED_NUMBERS.fullmatch(line) for _, line in islice(read_lines(location), 1)):
            return "ark"
        has_urls = any("://" in line.replace("\\/", "/") for _, line in read_lines(location))
    except CorruptError:
        if foreign.kind_by_content(source):  # A binary format whose header is text.
            return OTHER
        raise
    return UNCLEAR if has_urls and not _is_all_list(location, kind) else kind


def unclear_cause(location: Location) -> str:
    return (
        f"{location}: this text has URLs, but not all its lines are those of an scp file or a "
        "manifest, so none was fetched. If it is one, end its name with .scp or .jsonl."
    )


def _is_all_list(location: Location, kind: str) -> bool:
    if kind == "manifest":
        with suppress(CorruptError):
            return sum(1 for _ in Manifest(location).entries()) > 0
        return False
    lines = read_scp(location)
    return all(
        _SCP_TARGET.fullmatch(text) and not _NOT_AN_ID.fullmatch(id) for _, id, text in lines
    )


def _suffix(location: Location) -> str:
    return "." + location.basename.removesuffix(".gz").rpartition(".")[2].lower()
