"""Kaldi's script files, which have an id on each line and then where its data is.

That may be an ark, an HDF5 dataset, a file of its own or, in a `wav.scp`, a command.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from featstore import errors
from featstore.errors import CorruptError, FeatstoreError, MissingFileError, WrongKindError, quoted
from featstore.format.blocks import BARE_MAGIC, resembles_header
from featstore.idset import IdSet
from featstore.sources import foreign, kaldi_ark, npy
from featstore.sources.choices import Choices
from featstore.sources.context import Context, SourceFile
from featstore.sources.dense import Dense, scan_dense
from featstore.sources.files import ask_once, borrow_plain, failure, read_lines, refuse_pointer
from featstore.sources.hdf5.signature import is_hdf5
from featstore.sources.references import References, missing
from featstore.sources.values import FileScan, Item, with_versions
from featstore.storage.access import exists
from featstore.storage.changes import FileVersion, blaming_changes
from featstore.storage.location import Location, redact
from featstore.storage.source import Source

_FIELDS = re.compile(r"([^ \t\xa0]+)[ \t\xa0]*(.*)", re.DOTALL)
_RANGES = re.compile(r"(.*)\[(?:(\d+):(\d+)|:?)(?:,(?:(\d+):(\d+)|:?))?\]", re.DOTALL)
_ROW_SLACK = 3  # Kaldi lets a row range end this far past the matrix, for rounded segment times.
_KEYED_OBJECT = re.compile(rb"\s*[^\s\0\[]+(?: \0B|[ \t]+\[)")
_SEPARATOR = re.compile(r"[\W_]")
_STALE_ADVICE = (
    "The list is probably older than the ark: make it again, or convert the ark itself. To give "
    "the arrays other ids, use --rename."
)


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


def scan_scp(
    file: SourceFile, context: Context, finish: Callable[[ScpLine, Item], Item] | None = None
) -> FileScan:
    """Scans an scp file. `finish` may change each line's item, or raise an error to fail it."""
    context.choices.allow_only("an scp file", "rows", "time_axis", "transpose")
    for line in read_scp(file.location):
        try:
            for found in scan_line(line, context.choices, context.references, file.location):
                yield finish(line, found) if finish and isinstance(found, Item) else found
        except FeatstoreError as error:
            yield failure(line.origin, errors.without_place(str(error), line.origin), line.id)


def scan_line(
    line: ScpLine, choices: Choices, references: References, scp: Location | None = None
) -> FileScan:
    """Returns a scan of the array that one line names. Raises an error if it cannot be found.

    `scp` is the file that has the line, unless the line comes from a manifest.
    """
    target, ranges = _split_ranges(line.target())
    version, inner = _find(target, references)  # `inner` is an offset, or the name of a dataset.
    location = version.location
    with blaming_changes([version]), borrow_plain(location) as source:
        is_dataset = inner and ask_once(is_hdf5, source)
        if is_dataset and not ranges:
            from featstore.sources.hdf5.datasets import scan_dataset

            scan = scan_dataset(line.id, location, inner, choices, references)
        elif not inner and not ranges and source.start.startswith(BARE_MAGIC):
            scan = iter([npy.llc_item(line.id, line.origin, location, choices)])
        elif not inner or (not is_dataset and re.fullmatch("[0-9]{1,15}", inner)):
            dense = _at_offset(line, source, int(inner), scp) if inner else _whole(line, source)
            scan = scan_dense(line.id, _restrict(dense, ranges), choices)
        else:
            raise _wrong_target(location)
    return with_versions(scan, version)


def _wrong_target(location: Location) -> WrongKindError:
    return WrongKindError(f"{location}: expected file.ark:offset, file.h5:dataset or a file.")


def _whole(line: ScpLine, source: Source) -> Dense:
    """Returns the array in a file that is named without an offset, which must hold only one."""
    location, start = source.location, source.start
    refuse_pointer(source)
    if start.startswith(npy.NPY_MAGIC):
        return npy.read_matrix(location)
    if start.startswith((kaldi_ark.BINARY, BARE_MAGIC)):
        return kaldi_ark.read_object(f"{line.origin}: {location}", location)
    if is_hdf5(source):
        raise _wrong_target(location)
    if _KEYED_OBJECT.match(source.read(0, 4096)):
        if len(entries := list(islice(kaldi_ark.read_ark(location), 2))) != 1:
            raise WrongKindError(
                f"{location}: this ark holds several arrays, and the line does not say at which "
                f"byte {quoted(line.id)} is, as in file.ark:12. Convert the ark itself."
            )
        return entries[0][1]
    is_binary = b"\0" in start and not resembles_header(start)
    named = foreign.kind_by_name(location.basename) if is_binary else None
    if start.startswith(b"PK") and named != foreign.TORCH:
        named = "a zip file"
    if other := foreign.kind_by_content(source) or named:
        raise WrongKindError(foreign.cannot_read(location, other))
    return kaldi_ark.read_object(f"{line.origin}: {location}", location)  # in text


def _at_offset(line: ScpLine, source: Source, offset: int, scp: Location | None) -> Dense:
    """Returns the array at an offset, unless it is another id's, as after the ark was made again.

    An scp may also rename its arrays. So another key counts against the line only if the ark has
    the line's id elsewhere, or if the scp gives that key another place in the same ark.
    """
    ark, location = ask_once(kaldi_ark.Ark, source), source.location
    dense, key = ark.read(f"{line.origin}: {location}", source, offset, line.id)
    if key == line.id:
        return dense
    if key is None:
        raise CorruptError(f"{location}: no array starts at byte {offset:,}. {_STALE_ADVICE}")
    target, ranges = _split_ranges(line.text)
    is_listed_here = is_listed_elsewhere = False
    if scp:
        with borrow_plain(scp) as scp_source:
            places = ask_once(_places, scp_source)
        is_listed_here = f"{key} {target}" in places
        is_listed_elsewhere = not is_listed_here and f"{key} {target.rpartition(':')[0]}" in places
    if line.id in ark.keys or is_listed_elsewhere:
        raise CorruptError(
            f"{location}: the array at byte {offset:,} is {quoted(key)}, not {quoted(line.id)}. "
            f"{_STALE_ADVICE}"
        )
    is_meant = ranges or is_listed_here or _has_affixes(line.id, key) or _has_affixes(key, line.id)
    if scp and not is_meant:
        # The message names no id, so that it shows only once.
        errors.warn(
            f"{scp} gives its arrays other ids than their arks do. If it does not rename them on "
            "purpose, it is older than the arks, and the arrays are stored under wrong ids."
        )
    return dense


def _has_affixes(longer: str, shorter: str) -> bool:
    """Returns whether one id is the other with words added, as in `sp0.9-utt1` or `utt1_0001`."""
    return _SEPARATOR.sub(" ", f" {shorter} ") in _SEPARATOR.sub(" ", f" {longer} ")


def _places(scp: Source) -> IdSet:
    """Returns each id of an scp file joined with its ark, and also with its ark and offset."""
    places = IdSet()
    for line in read_scp(scp.location):
        target, _ = _split_ranges(line.text)
        places.add(f"{line.id} {target}")
        places.add(f"{line.id} {target.rpartition(':')[0]}")
    return places


def _split_ranges(target: str) -> tuple[str, list[int | None]]:
    """Splits `[first:last]` or `[first:last,first:last]` off the end of an scp entry."""
    if match := _RANGES.fullmatch(target):
        return match[1], [int(n) if n else None for n in match.groups()[1:]]
    return target, []


def _restrict(dense: Dense, ranges: list[int | None]) -> Dense:
    """Returns the part of an array that Kaldi's ranges select. They include their ends."""
    corner, shape = [0] * len(dense.shape), list(dense.shape)
    for axis, (first, last) in enumerate(zip(ranges[::2], ranges[1::2], strict=True)):
        if first is None or last is None:
            continue
        size = shape[axis] if axis < len(shape) else 0
        if not first <= last < size + (_ROW_SLACK if axis == 0 else 0) or first >= size:
            raise CorruptError(f"{dense.origin}: {first}:{last} is outside its shape {shape}.")
        corner[axis], shape[axis] = first, min(last + 1, size) - first
    return dense.window(corner, shape) if ranges else dense


def _find(target: str, references: References) -> tuple[FileVersion, str]:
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
    return version, ""
