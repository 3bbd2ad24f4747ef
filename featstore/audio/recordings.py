"""Finds the recordings that the arguments of `featstore extract` name."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from featstore.errors import MissingFileError
from featstore.storage.folders import is_folder, matches, walk
from featstore.storage.location import Location

_AUDIO_SUFFIXES = tuple(
    f".{name}"
    for name in "wav flac ogg oga opus mp3 aif aiff au caf sph w64 rf64".split()  # noqa: SIM905
)


class Recording(NamedTuple):
    id: str
    origin: str  # where it was named, for messages
    location: Location | None
    channel: int | None  # in the file; None for the mean of all
    refusal: str = ""  # why there is no location
    data: bytes | None = None  # the file, if it was fetched ahead


def find_recordings(sources: Sequence[Location], channel: int | None) -> Iterator[Recording]:
    for source in sources:
        for match in matches(source):
            if is_folder(match):
                names = sorted(walk(match, _AUDIO_SUFFIXES))
                if not names:
                    raise MissingFileError(f"{match}: there are no audio files in this folder.")
                yield from (_file(match.join(name), channel) for name in names)
            else:
                yield _file(match, channel)


def _file(location: Location, channel: int | None) -> Recording:
    return Recording(os.path.splitext(location.basename)[0], str(location), location, channel)
