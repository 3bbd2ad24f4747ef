"""Finds the recordings that the arguments of `featstore extract` name."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

from featstore.errors import FeatstoreError, MissingFileError, WrongKindError
from featstore.legacy.manifests import Entry, Manifest
from featstore.legacy.references import References
from featstore.legacy.scp import read_scp
from featstore.legacy.signatures import kind_of
from featstore.storage.folders import is_folder, matches, walk
from featstore.storage.location import Location
from featstore.storage.source import open_source

_AUDIO_SUFFIXES = (
    ".aif", ".aiff", ".au", ".caf", ".flac", ".mp3", ".oga", ".ogg", ".opus", ".rf64", ".sph",
    ".w64", ".wav",
)  # fmt: skip
_LIST_SUFFIXES = (".scp", ".json", ".jsonl", ".yaml", ".yml", ".gz")


class Recording(NamedTuple):
    id: str
    origin: str  # where it was named, for messages
    location: Location | None
    channel: int | None  # in the file; None for the mean of all
    refusal: str = ""  # why there is no location
    data: bytes | None = None  # the file, if it was fetched ahead


def find_recordings(
    sources: Sequence[Location], channel: int | None, files: References
) -> Iterator[Recording]:
    """In files, folders, globs, URLs, `wav.scp` files and Lhotse's recording manifests."""
    for location in (match for source in sources for match in matches(source)):
        kind = _kind(location)
        if kind == "folder":
            names = sorted(walk(location, _AUDIO_SUFFIXES))
            if not names:
                raise MissingFileError(f"{location}: there are no audio files in this folder.")
            yield from (_file(location.join(name), channel) for name in names)
        elif kind == "scp":
            yield from _listed(location, channel, files)
        elif kind == "manifest":
            yield from (_entry(location, e, channel, files) for e in Manifest(location).entries())
        else:
            yield _file(location, channel)


def _kind(location: Location) -> str:
    """It spares a request for each of many URLs, by trusting their names."""
    name = location.name.lower()
    if name.endswith(_AUDIO_SUFFIXES) and (location.is_remote or not is_folder(location)):
        return "audio"
    if is_folder(location):
        return "folder"
    if location.is_remote and not name.endswith(_LIST_SUFFIXES):
        return "audio"
    with closing(open_source(location)) as source:
        return kind_of(source)


def _file(location: Location, channel: int | None) -> Recording:
    return Recording(os.path.splitext(location.basename)[0], str(location), location, channel)


def _listed(scp: Location, channel: int | None, files: References) -> Iterator[Recording]:
    for line in read_scp(scp):
        try:
            yield Recording(line.id, line.place, files.locate(line.target()), channel)
        except FeatstoreError as error:
            yield Recording(line.id, line.place, None, channel, str(error))


def _entry(manifest: Location, entry: Entry, channel: int | None, files: References) -> Recording:
    """In a manifest, `channel` counts among all of a recording's channels, in whichever file."""
    id, sources = str(entry.get("id")), entry.get("sources")
    if not isinstance(sources, list) or "id" not in entry:
        raise WrongKindError(f"{manifest}: this is not a Lhotse recording manifest.")
    origin, cause = f"{manifest}: recording {id!r}", "its sources are malformed"
    with suppress(KeyError, TypeError):
        places: list[Any] = sorted(
            (number, at, n)
            for n, s in enumerate(sources)
            for at, number in enumerate(s["channels"])
        )
        if entry.get("transforms"):
            cause = "it has transforms, such as a change of speed, which only Lhotse applies"
        elif (channel or 0) >= len(places) or (channel is None and len(sources) > 1):
            cause = "it lacks that channel, or has its channels in several files"
        elif (source := sources[places[channel or 0][2]])["type"] not in ("file", "url"):
            cause = f"its source is of type {source['type']!r}, and featstore runs no commands"
        else:
            inner = None if channel is None else places[channel][1]
            return Recording(id, origin, files.locate(str(source["source"])), inner)
    return Recording(id, origin, None, channel, f"{origin}: {cause}.")
