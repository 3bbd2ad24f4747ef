"""The arrays that an `.scp` file lists: in arks, in HDF5 files, or each in a file of its own."""

import re
from contextlib import suppress
from itertools import islice

from featstore.errors import FeatstoreError, MissingFileError, WrongKindError, quoted, without_place
from featstore.sources import foreign
from featstore.sources.choices import Choices
from featstore.sources.formats import guess_kind
from featstore.sources.handles import ask_once, borrow_plain
from featstore.sources.hdf5.signature import is_hdf5
from featstore.sources.items import Found, LeftOut, depending_on
from featstore.sources.kaldi import ark as kaldi
from featstore.sources.kaldi.scp import ScpLine, read_scp
from featstore.sources.npy import llc_item, read_matrix
from featstore.sources.parts import Dense, whole_or_rows
from featstore.sources.pointers import refuse_pointer
from featstore.sources.references import References, missing
from featstore.storage.changes import FileVersion, blaming_changes
from featstore.storage.folders import exists
from featstore.storage.location import Location


def scp_items(location: Location, choices: Choices, files: References) -> Found:
    choices.allow_only("an scp file", "rows", "time_axis", "transpose")
    for line in read_scp(location):
        try:
            yield from line_items(line, choices, files)
        except FeatstoreError as error:
            cause = f"{line.place}: {without_place(str(error), line.place)}"
            yield LeftOut(line.id, cause, is_failure=True)


def line_items(line: ScpLine, choices: Choices, files: References) -> Found:
    target, ranges = kaldi.split_ranges(line.target())
    version, inner = _find(target, files)
    with blaming_changes([version]):
        yield from depending_on(_items(line, version.location, inner, ranges, choices), version)


def _items(
    line: ScpLine, location: Location, inner: str | None, ranges: list[int | None], choices: Choices
) -> Found:
    with borrow_plain(location) as source:
        refuse_pointer(source)
        if inner is None:
            kind = guess_kind(source)
            kind = {"pt": "npz", "safetensors": "other", "arrow": "other"}.get(kind, kind)
        else:
            kind = "hdf5" if ask_once(is_hdf5, source) else "ark"
        if kind in ("other", "npz"):
            named = foreign.kind_by_name(location.basename) if b"\0" in source.start else None
            if kind == "npz" and named != foreign.TORCH:
                named = "a zip file"
            if other := foreign.kind_by_content(source) or named:
                raise WrongKindError(foreign.cannot_read(location, other))
    if kind == "hdf5" and inner is not None and not ranges:
        from featstore.sources.hdf5.items import dataset_items

        yield from dataset_items(line.id, line.place, location, inner, choices)
        return
    if kind == "lilcom" and inner is None and not ranges:
        yield llc_item(line.id, line.place, location, choices)
        return
    if kind == "ark" and inner is None and _is_keyed(location):
        found = _only_entry(line, location)
    elif kind == "npy" and inner is None:
        found = read_matrix(location)
    elif kind != "hdf5" and (inner is None or re.fullmatch("[0-9]{1,15}", inner)):
        offset = None if inner is None else int(inner)
        found = kaldi.read_object(f"{line.place}: {location}", location, offset)
    else:
        raise WrongKindError(f"{location}: expected file.ark:offset, file.h5:dataset or a file.")
    yield from whole_or_rows(line.id, kaldi.restrict(found, ranges), choices)


def _is_keyed(location: Location) -> bool:
    """Rather than a lone object in text, such as a line of integers."""
    with borrow_plain(location) as source:
        return re.match(rb"\s*[^\s\0\[]+(?: \0B|[ \t]+\[)", source.read(0, 4096)) is not None


def _only_entry(line: ScpLine, ark: Location) -> Dense:
    """An ark that is named with no offset is clear only if it holds one array."""
    entries = list(islice(kaldi.read_ark(ark), 2))
    if len(entries) != 1:
        raise WrongKindError(
            f"{ark}: this ark holds several arrays, and the line does not say at which byte "
            f"{quoted(line.id)} is, as in file.ark:12. Convert the ark itself."
        )
    return entries[0][1]


def _find(target: str, files: References) -> tuple[FileVersion, str | None]:
    """A path may hold colons itself, so each is tried until a file is there."""
    start = target.find("/", target.index("://") + 3) if "://" in target else 0
    colons = [at for at in range(max(start, 1), len(target) - 1) if target[at] == ":"]
    for at in colons:
        with suppress(MissingFileError, WrongKindError):
            return files.archive(target[:at]), target[at + 1 :]
    if not exists(location := files.locate(target)):
        raise missing(files.locate(target[: colons[-1]]) if colons else location)
    try:
        version = files.note(location)
    except OSError:  # a link that leads nowhere
        raise missing(location) from None
    if version is None:
        with borrow_plain(location) as source:
            version = FileVersion.of(source)
    return version, None
