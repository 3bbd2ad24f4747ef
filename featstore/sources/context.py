"""What a format's scan function is given: one file, and the context that all files share."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from featstore.groups import LeftOut
from featstore.lazy import cached_property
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
OTHER, UNREADABLE = "other", "unreadable"
UNCLEAR = "text"  # It has URLs and starts as a list does, but is not clearly one.
PART = "part"  # It is read through another file, as a Shar tar file is through its cuts.
_OLDER_KINDS = {*ORIGINAL_KINDS, *LISTS, OTHER, UNREADABLE, UNCLEAR, PART, POINTER}


class SourceFile(NamedTuple):
    """A file that was named as a source, or found in a folder that was."""

    location: Location
    name: str  # its path within that folder, or its base name
    kind: str  # of a row in the table of formats, or one of the kinds above
    is_named: bool = False  # rather than found in a folder
    size: int = 0
    version_tag: str = ""  # It changes when the file does. For an unreadable file, it is the error.
    version: FileVersion | None = None  # None if it could not be opened
    refusal: LeftOut | None = None  # why it is not read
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
        return not (self.is_named or self.kind in _OLDER_KINDS)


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

    @cached_property
    def array_files(self) -> dict[str, Location]:
        """The files that take precedence over tables and over newer kinds of file, by stem."""
        older = (file for file in self.files if file.kind in _OLDER_KINDS and not file.is_clutter)
        return {file.stem: file.location for file in older if file.kind != "parquet"}

    def explain_if_empty(self, scan: FileScan, file: SourceFile) -> FileScan:
        """Passes on the scan of a file that can hold many arrays, and says so if it has none."""
        if first := next(scan, None):
            yield first
            yield from scan
        elif self.choices.datasets:
            yield LeftOut(str(file.location), "a file in which nothing matches --datasets")
        elif file.kind in ("scp", "ark"):
            logging.getLogger("featstore").warning("%s is empty: it lists no array.", file.location)
        else:
            yield LeftOut(str(file.location), "a file with no array in it")


ScanFile = Callable[[SourceFile, Context], FileScan]
