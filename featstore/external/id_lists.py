"""Files that list ids: those to take or remove, and those to rename."""

from collections.abc import Iterator

from featstore.errors import UsageError, quoted
from featstore.external.text import read_lines
from featstore.storage.location import Location


class ListedId(str):
    """A line of a list. If no array has all of it as its id, its first word is the id."""

    __slots__ = ()

    @property
    def first_word(self) -> str:
        return self.split(maxsplit=1)[0] if self.strip() else self


def read_ids(location: Location) -> Iterator[ListedId]:
    return (ListedId(line) for _, line in read_lines(location))


def read_renames(location: Location) -> dict[str, str]:
    """A tab parts the old id from the new one. Without a tab, a blank does."""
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
