"""Files that list ids: those to take or remove, and those to rename."""

import re

from featstore.errors import UsageError, quoted
from featstore.sources.text import open_text, read_lines
from featstore.storage.location import Location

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
    for place, line in read_lines(location):
        words = (
            [word.strip() for word in line.split("\t") if word] if "\t" in line else line.split()
        )
        if len(words) != 2:
            raise UsageError(
                f"{place}: a line has an old id and a new one. If they hold blanks, put a tab "
                "between them."
            )
        if renames.setdefault(*words) != words[1]:
            raise UsageError(f"{place}: an earlier line gives {quoted(words[0])} another new id.")
    return renames
