"""Kaldi's script files, which have an id on each line and then where its data is.

That may be an ark, an HDF5 dataset, a file of its own or, in a `wav.scp`, a command.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from featstore.errors import (
    CorruptError,
    FeatstoreError,
    MissingFileError,
    WrongKindError,
    quoted,
    warn,
    without_place,
)
from featstore.format.blocks import BARE_MAGIC, resembles_header
from featstore.groups import LeftOut
from featstore.idset import IdSet
from featstore.sources import foreign, kaldi_ark, npy
from featstore.sources.choices import Choices
from featstore.sources.context import Context, SourceFile, explain_if_empty
from featstore.sources.dense import Dense, scan_dense
from featstore.sources.files import ask_once, borrow_plain, read_lines, refuse_pointer
from featstore.sources.hdf5.signature import is_hdf5
from featstore.sources.references import References, missing
from featstore.sources.values import (
    FileScan,
    Item,
    with_versions,
)
from featstore.storage.access import exists
from featstore.storage.changes import FileVersion, blaming_changes
from featstore.storage.location import Location, redact
from featstore.storage.source import Source

_FIELDS = re.compile(r"([^ \t\xa0]+)[ \t\xa0]*(.*)", re.DOTALL)


class ScpLine(NamedTuple):
    origin: str
    id: str
    text: str

    def target(self) -> str:
        """Returns the rest of the line, which may hold spaces. A command is refused, not run."""
        if not self.text:
            raise CorruptError(f"{self.origin}: there is no path after the id {quoted(self.id)}.")
        if self.text == "-" or "|" in (self.text[0], self.text[-1]):
            raise WrongKindError(
                f"{self.origin}: {quoted(redact(self.text))} is a shell pipe, and featstore runs "
                "no commands. Run it yourself, and list the files that it writes."
            )
        if "\0" in self.text:
            raise CorruptError(f"{self.origin}: this is not text.")
        return self.text


def read_scp(location: Location) -> Iterator[ScpLine]:
    for origin, line in read_lines(location):
        if match := _FIELDS.match(line):
            yield ScpLine(origin, match[1], match[2])


_MAGICS = {BARE_MAGIC: "lilcom", npy.NPY_MAGIC: "npy", kaldi_ark.BINARY: "object"}
_SEPARATOR = re.compile(r"[\W_]")
_KEY_BYTE = re.compile(rb"[0-9a-zE-Z_.-]")  # Floats from 8 to 2,048 end with the bytes A to D.
_STALE_ADVICE = (
    "The list is probably older than the ark: make it again, or convert the ark itself. To give "
    "the arrays other ids, use --rename."
)
_KEYED_OBJECT = re.compile(rb"\s*[^\s\0\[]+(?: \0B|[ \t]+\[)")


def scan_scp(
    file: SourceFile, context: Context, finish: Callable[[ScpLine, Item], Item] | None = None
) -> FileScan:
    """Scans an scp file. `finish` may change each line's item, or raise an error to fail it."""
    context.choices.allow_only("an scp file", "rows", "time_axis", "transpose")
    return explain_if_empty(_scan_lines(file.location, context, finish), file, context.choices)


def _scan_lines(
    location: Location, context: Context, finish: Callable[[ScpLine, Item], Item] | None
) -> FileScan:
    for line in read_scp(location):
        try:
            for found in scan_line(line, context.choices, context.references, location):
                yield finish(line, found) if finish and isinstance(found, Item) else found
        except FeatstoreError as error:
            cause = f"{line.origin}: {without_place(str(error), line.origin)}"
            yield LeftOut(line.id, cause, is_failure=True)


def scan_line(
    line: ScpLine, choices: Choices, references: References, scp: Location | None = None
) -> FileScan:
    """Yields the array that one line names, or its rows. Raises an error if it cannot be found.

    `scp` is the file that has the line, unless the line comes from a manifest.
    """
    target, ranges = kaldi_ark.split_ranges(line.target())
    version, inner = _find(target, references)
    with blaming_changes([version]):
        yield from with_versions(_scan_target(line, version, inner, ranges, choices, scp), version)


def _scan_target(
    line: ScpLine,
    version: FileVersion,
    inner: str | None,
    ranges: list[int | None],
    choices: Choices,
    scp: Location | None,
) -> FileScan:
    """`inner` is what follows the path and a colon: an offset, or the name of a dataset."""
    location = version.location
    if inner is None:
        with borrow_plain(location) as source:
            refuse_pointer(source)
            kind = _kind_of_whole_file(source)
    else:
        kind = "dataset" if _is_hdf5_file(version) else "offset"
    if kind == "dataset" and inner and not ranges:
        from featstore.sources.hdf5.datasets import scan_dataset

        yield from scan_dataset(line.id, line.origin, location, inner, choices)
        return
    if kind == "lilcom" and not ranges:
        yield npy.llc_item(line.id, line.origin, location, choices)
        return
    if kind == "ark":
        found = _only_entry(line, location)
    elif kind == "npy":
        found = npy.read_matrix(location)
    elif kind == "offset" and inner and re.fullmatch("[0-9]{1,15}", inner):
        found = kaldi_ark.read_object(f"{line.origin}: {location}", location, int(inner))
        _check_key(line, location, int(inner), scp)
    elif kind in ("object", "lilcom"):
        found = kaldi_ark.read_object(f"{line.origin}: {location}", location)
    else:
        raise WrongKindError(f"{location}: expected file.ark:offset, file.h5:dataset or a file.")
    yield from scan_dense(line.id, kaldi_ark.restrict(found, ranges), choices)


def _check_key(line: ScpLine, ark: Location, offset: int, scp: Location | None) -> None:
    """Refuses an offset that leads to another id's array, as in an scp that is older than its ark.

    An scp may also rename its arrays. So another key counts against the line only if the ark has
    the line's id elsewhere, or if the scp gives that key another place in the same ark.
    """
    id = line.id.encode(errors="surrogatepass")
    with borrow_plain(ark) as source:
        before = kaldi_ark.bytes_before(source, offset, len(id) + kaldi_ark.MAX_BLANKS)
        # Nothing marks where a key starts, so this short cut must not take the key 11-a for 1-a.
        tail = before.rstrip(b" \t")[-len(id) - 1 :]
        if not offset or (tail.endswith(id) and (tail == id or not _KEY_BYTE.match(tail))):
            return
        found = ask_once(kaldi_ark.ArkKeys, source)
        key = found.key_before(source, offset)
    if key == line.id:
        return
    if key is None:
        if offset < found.end:
            raise CorruptError(f"{ark}: no array starts at byte {offset:,}. {_STALE_ADVICE}")
        return  # The file has no keys.
    target, ranges = kaldi_ark.split_ranges(line.text)
    is_listed_here = is_listed_elsewhere = False
    if scp:
        with borrow_plain(scp) as source:
            places = ask_once(_places, source)
        is_listed_here = f"{key} {target}" in places
        is_listed_elsewhere = not is_listed_here and f"{key} {target.rpartition(':')[0]}" in places
    if line.id in found.keys or is_listed_elsewhere:
        raise CorruptError(
            f"{ark}: the array at byte {offset:,} is {quoted(key)}, not {quoted(line.id)}. "
            f"{_STALE_ADVICE}"
        )
    is_meant = ranges or is_listed_here or _has_affixes(line.id, key) or _has_affixes(key, line.id)
    if scp and not is_meant:
        # The message names no id, so that it shows only once.
        warn(
            f"{scp} gives its arrays other ids than their arks do. If it does not rename them on "
            "purpose, it is older than the arks, and the arrays are stored under wrong ids."
        )


def _has_affixes(longer: str, shorter: str) -> bool:
    """Returns whether one id is the other with words added, as in `sp0.9-utt1` or `utt1_0001`."""
    return _SEPARATOR.sub(" ", f" {shorter} ") in _SEPARATOR.sub(" ", f" {longer} ")


def _places(scp: Source) -> IdSet:
    """Returns each id of an scp file joined with its ark, and also with its ark and offset."""
    places = IdSet()
    for line in read_scp(scp.location):
        target, _ = kaldi_ark.split_ranges(line.text)
        places.add(f"{line.id} {target}")
        places.add(f"{line.id} {target.rpartition(':')[0]}")
    return places


@lru_cache(256)
def _is_hdf5_file(version: FileVersion) -> bool:
    with borrow_plain(version.location) as source:
        return is_hdf5(source)


def _kind_of_whole_file(source: Source) -> str:
    """Returns a value of `_MAGICS`, "hdf5" or "ark". A file of a foreign format is refused."""
    for magic, kind in _MAGICS.items():
        if source.start.startswith(magic):
            return kind
    if is_hdf5(source):
        return "hdf5"
    if _KEYED_OBJECT.match(source.read(0, 4096)):
        return "ark"
    named = None
    if b"\0" in source.start and not resembles_header(source.start):
        named = foreign.kind_by_name(source.location.basename)
    if source.start.startswith(b"PK") and named != foreign.TORCH:
        named = "a zip file"
    if other := foreign.kind_by_content(source) or named:
        raise WrongKindError(foreign.cannot_read(source.location, other))
    return "object"  # in text, such as a line of integers


def _only_entry(line: ScpLine, location: Location) -> Dense:
    """Returns the array in an ark that is named without an offset, which must hold only one."""
    entries = list(islice(kaldi_ark.read_ark(location), 2))
    if len(entries) != 1:
        raise WrongKindError(
            f"{location}: this ark holds several arrays, and the line does not say at which byte "
            f"{quoted(line.id)} is, as in file.ark:12. Convert the ark itself."
        )
    return entries[0][1]


def _find(target: str, references: References) -> tuple[FileVersion, str | None]:
    """Splits `path:inner`. A path may hold colons too, so each is tried until a file exists."""
    start = target.find("/", target.index("://") + 3) if "://" in target else 0
    colons = [at for at in range(max(start, 1), len(target) - 1) if target[at] == ":"]
    for at in colons:
        with suppress(MissingFileError, WrongKindError):
            return references.archive(target[:at]), target[at + 1 :]
    if not exists(location := references.locate(target)):
        raise missing(references.locate(target[: colons[-1]]) if colons else location)
    try:
        version = references.note(location)
    except OSError:  # a link that leads nowhere
        raise missing(location) from None
    if version is None:
        with borrow_plain(location) as source:
            version = FileVersion.of(source)
    return version, None
