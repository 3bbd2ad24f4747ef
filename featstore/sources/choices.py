"""The options that say how a source's contents become arrays and ids, and files that list ids."""

import fnmatch
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, get_args

from featstore.arguments import as_integer
from featstore.errors import UnsupportedError, UsageError, quoted, warn
from featstore.format.limits import MAX_RANK
from featstore.sources.files import open_text, read_lines
from featstore.storage.location import Location
from featstore.types import IdRule

ID_RULES = get_args(IdRule)


@dataclass(frozen=True)
class Choices:
    """The layout options of `convert`, under their Python names."""

    datasets: Sequence[str] = ()  # glob patterns; none takes all
    id_from: str | None = None  # one of ID_RULES
    names: str | None = None  # a dataset with an id for each part
    rows: bool = False
    lengths: str | None = None
    length_column: int | None = None
    bounds: str | None = None
    ends: str | None = None
    inclusive_ends: bool = False
    time_axis: int | None = None
    transpose: bool = False
    id_column: str | None = None
    attr_columns: Sequence[str] = ()
    samples: str | None = None  # a pattern of HDF5 groups, or "/" for each file
    columns: Sequence[str] = ()  # of a table; none takes all

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Choices":
        known = [field.name for field in fields(cls)]
        for name in options.keys() - known:
            raise UnsupportedError(
                f"convert has no option {name!r}. Those for layouts are {', '.join(known)}."
            )
        return cls(**options)

    def __post_init__(self) -> None:
        for name in ("datasets", "attr_columns", "columns"):
            object.__setattr__(self, name, tuple(as_texts(name, getattr(self, name))))
        for name in ("names", "lengths", "bounds", "ends", "id_column", "samples"):
            check_text(name, getattr(self, name))
        for name in ("length_column", "time_axis"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, as_integer(name, getattr(self, name), -MAX_RANK))
        if self.id_from not in (None, *ID_RULES):
            raise UsageError(f"id_from is one of {ID_RULES}, not {self.id_from!r}.")
        if sum(map(bool, (self.rows, self.lengths, self.bounds, self.ends))) > 1:
            raise UsageError("choose one of --rows, --lengths, --bounds and --ends.")
        if self.inclusive_ends and not (self.bounds or self.ends):
            raise UsageError("--inclusive-ends goes with --ends or --bounds.")
        if self.length_column is not None and not self.lengths:
            raise UsageError("--length-column goes with --lengths.")

    @property
    def ranges(self) -> str | None:
        """The dataset that says where to cut a matrix."""
        return self.lengths or self.bounds or self.ends

    def allow_only(self, source: str, *names: str) -> None:
        """Refuses any option but the named ones, so that none is silently ignored."""
        for name in self.given().keys() - names:
            raise UsageError(f"--{name.replace('_', '-')} does not apply to {source}.")

    def warn_of_lilcom(self) -> None:
        """Warns that lilcom arrays are not cut. It is no error, since the file may have others."""
        if self.rows or self.ranges or self.transpose:
            warn(
                "lilcom arrays are converted whole and as they are: --transpose, --rows and the "
                "other options that cut arrays do not apply to them."
            )

    def given(self) -> dict[str, Any]:
        """Returns the options that differ from their defaults."""
        return {
            name: value for name, value in vars(self).items() if value != getattr(Choices, name)
        }

    def takes(self, path: str) -> bool:
        """Returns whether a pattern of `datasets` matches this path, or its last part."""
        if not self.datasets:
            return True
        names = path, posixpath.basename(path)
        patterns = [pattern.lstrip("/") for pattern in self.datasets]
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns for name in names)

    def id_of(self, stem: str, path: str, default: str) -> str:
        """Returns the id of the dataset at `path` in the file `stem`. `default` is an id rule."""
        match self.id_from or default:
            case "path":
                return path or stem
            case "stem/path":
                return f"{stem}/{path}".rstrip("/") or stem
            case "group":
                return posixpath.dirname(path) or stem
        return stem


def check_text(name: str, value: Any) -> None:
    if not isinstance(value, str | None):
        raise UnsupportedError(f"{name} is text, not {type(value).__name__}.")


def as_texts(name: str, value: Any) -> list[str]:
    """Returns an option's value as a list of text. A single string is a list of one."""
    texts = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    for text in texts:
        if not isinstance(text, str):
            raise UnsupportedError(f"{name} is a list of text, not of {type(text).__name__}.")
    return texts


_KALDI_TABLE = re.compile(r"(.+\.scp|(utt|spk|reco)2[a-z_]+|segments|text)(\.gz)?")


class ListedId(str):
    """An id that is a whole line of a file, so that any blanks around it may be an accident."""

    __slots__ = ()


def read_ids(location: Location) -> list[str]:
    """Reads a file with one id on each line. In a Kaldi table, the id is the first word."""
    if _KALDI_TABLE.fullmatch(location.basename):
        return [line.split(maxsplit=1)[0] for _, line in read_lines(location) if line.strip()]
    with open_text(location) as text:
        # Files that were joined leave a byte-order mark at the start of a line.
        lines = (line.removeprefix("\ufeff").removesuffix("\n") for line in text)
        return [ListedId(line) for line in lines if line.strip()]


def read_renames(location: Location) -> dict[str, str]:
    """Reads a file with an old and a new id on each line, separated by a tab or else a blank."""
    renames: dict[str, str] = {}
    for origin, line in read_lines(location):
        words = [word.strip() for word in line.split("\t" if "\t" in line else None) if word]
        if len(words) != 2:
            raise UsageError(
                f"{origin}: a line has an old id and a new one. If they hold blanks, put a tab "
                "between them."
            )
        if renames.setdefault(*words) != words[1]:
            raise UsageError(f"{origin}: an earlier line gives {quoted(words[0])} another new id.")
    return renames
