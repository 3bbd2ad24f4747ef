"""What a format's scan function is given: one file, and the context that all files share."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from featstore.groups import LeftOut
from featstore.sources.choices import Choices
from featstore.sources.files import POINTER
from featstore.sources.references import References
from featstore.sources.values import FileScan
from featstore.storage.changes import FileVersion
from featstore.storage.location import Location

T = TypeVar("T")

LISTS = ("scp", "manifest")  # the kinds of file that name other files
# The kinds that release 1 took from a folder. It passed over all others, and a half-finished job
# must find the same files again, so this list never changes.
ORIGINAL_KINDS = ("archive", "hdf5", "npy", "npz", "lilcom", "ark", "kaldi object", "parquet")
# The kinds of file that no format reads.
OTHER = "other"
UNREADABLE = "unreadable"
UNCLEAR = "text"  # It has URLs and starts as a list does, but is not clearly one.
PART = "part"  # It is read through another file, as a Shar tar file is through its cuts.
_NO_FORMAT_KINDS = (OTHER, UNREADABLE, UNCLEAR, PART, POINTER)


class SourceFile(NamedTuple):
    """A file that was named as a source, or found in a folder that was."""

    location: Location
    name: str  # its path within that folder, or its base name
    kind: str  # of a row in the table of formats, or one of the kinds above
    size: int
    version_tag: str  # It changes when the file does.
    is_named: bool  # rather than found in a folder
    version: FileVersion | None = None  # None if it could not be opened
    refusal: LeftOut | None = None  # why it is not read
    read_error: str | None = None  # why it could not be examined
    source: str = ""  # a name for the argument that led to it, which tells it from the others

    @property
    def stem(self) -> str:
        return os.path.splitext(self.name.removesuffix(".gz"))[0]

    @property
    def is_clutter(self) -> bool:
        """Whether no array comes from the file, whatever the options."""
        return self.kind == OTHER or (self.kind in (*LISTS, POINTER) and not self.is_named)

    @property
    def is_newer_kind(self) -> bool:
        """Whether the file was found in a folder, and has a format that release 1 passed over."""
        return not (self.is_named or self.kind in (*ORIGINAL_KINDS, *LISTS, *_NO_FORMAT_KINDS))


@dataclass
class Context:
    """The options and the state of one scan of source files."""

    files: Sequence[SourceFile]
    choices: Choices
    references: References
    trust_pt: bool = False
    store_attrs: dict[str, Any] = field(default_factory=dict)  # which formats add to
    _shared: dict[object, Any] = field(default_factory=dict)

    def stem(self, file: SourceFile) -> str:
        """Returns the name that stands for a file in ids."""
        return file.stem.rpartition("/")[2] if self.choices.id_from == "stem" else file.stem

    def takes(self, file: SourceFile) -> bool:
        """Returns whether `--datasets` chooses a file that holds a single array."""
        return self.choices.takes(file.name) or self.choices.takes(file.stem)

    def shared(self, make: Callable[["Context"], T]) -> T:
        """Returns `make(context)`, computed once, for a format that must look at all its files."""
        if make not in self._shared:
            self._shared[make] = make(self)
        made: T = self._shared[make]
        return made


ScanFile = Callable[[SourceFile, Context], FileScan]


def array_files(context: Context) -> dict[str, Location]:
    """Returns, by stem, the files that take precedence over tables and over newer kinds of file."""
    return {
        file.stem: file.location
        for file in context.files
        if file.kind in (*ORIGINAL_KINDS, *LISTS, *_NO_FORMAT_KINDS)
        and not (file.is_clutter or file.kind == "parquet")
    }


def explain_if_empty(scan: FileScan, file: SourceFile, choices: Choices) -> FileScan:
    """Passes on the scan of a file that can hold many arrays, and says so if it yields nothing."""
    is_empty = True
    for found in scan:
        is_empty = False
        yield found
    if not is_empty:
        return
    if choices.datasets:
        yield LeftOut(str(file.location), "a file in which nothing matches --datasets")
    elif file.kind in ("scp", "ark"):
        logging.getLogger("featstore").warning("%s is empty: it lists no array.", file.location)
    else:
        yield LeftOut(str(file.location), "a file with no array in it")
