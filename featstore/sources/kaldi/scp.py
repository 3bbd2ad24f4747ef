"""Kaldi's script files: an id on each line, then where its data is."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from featstore.errors import CorruptError, WrongKindError, quoted
from featstore.sources.text import read_lines
from featstore.storage.location import Location, redact

_FIELDS = re.compile(r"([^ \t\xa0]+)[ \t\xa0]*(.*)", re.DOTALL)


class ScpLine(NamedTuple):
    place: str
    id: str
    text: str

    def target(self) -> str:
        """Returns the rest of the line, which may hold spaces. A command is refused, not run."""
        if not self.text:
            raise CorruptError(f"{self.place}: there is no path after the id {quoted(self.id)}.")
        if self.text == "-" or "|" in (self.text[0], self.text[-1]):
            raise WrongKindError(
                f"{self.place}: {quoted(redact(self.text))} is a shell pipe, and featstore runs no "
                "commands. Run it yourself, and list the files that it writes."
            )
        if "\0" in self.text:
            raise CorruptError(f"{self.place}: this is not text.")
        return self.text


def read_scp(location: Location) -> Iterator[ScpLine]:
    for place, line in read_lines(location):
        if match := _FIELDS.match(line):
            yield ScpLine(place, match[1], match[2])
