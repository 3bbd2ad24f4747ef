"""Finds the recordings that the arguments of `featstore extract` name, and what they do not."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

from featstore.errors import FeatstoreError, MissingFileError, quoted, without_place
from featstore.external.references import References
from featstore.external.signatures import LISTS, UNCLEAR, source_kind, unclear_cause
from featstore.extraction.audio.containers import resembles_audio
from featstore.extraction.audio.file import AudioFile
from featstore.extraction.audio.formats import UNNAMED, USUAL, VIDEO, is_playlist, rank_of
from featstore.extraction.audio.lists import RecordingList
from featstore.extraction.audio.recording import Recording
from featstore.storage.access import backend_of, open_source
from featstore.storage.changes import FileVersion
from featstore.storage.folders import is_folder, matches, walk
from featstore.storage.location import Location
from featstore.storage.source import Source

_LIST_SUFFIXES = (".scp", ".json", ".jsonl", ".yaml", ".yml", ".gz")


class _Folder(NamedTuple):
    location: Location
    names: list[str]  # of its audio files
    channel: int | None

    def recordings(self) -> Iterator[Recording]:
        for name in self.names:
            rank = rank_of(name)
            found = _file(self.location.join(name), self.channel, rank)
            yield found._replace(is_optional=True) if rank >= VIDEO else found


class Recordings:
    """In files, folders, globs, URLs, `wav.scp` files and Lhotse's recording manifests.

    Every iteration gives the same ones: folders are listed once, and a list may not change.
    """

    def __init__(self, sources: Sequence[Location], channel: int | None, files: References) -> None:
        self.left_out: list[tuple[str, str]] = []  # each file, and why
        self._channel, self._files = channel, files
        self._parts = [self._part(match) for source in sources for match in matches(source)]
        self._outranked = self._find_outranked()

    @property
    def lists(self) -> list[RecordingList]:
        return [part for part in self._parts if isinstance(part, RecordingList)]

    def __iter__(self) -> Iterator[Recording]:
        return (found for found in self._all() if found.origin not in self._outranked)

    def _all(self) -> Iterator[Recording]:
        for part in self._parts:
            yield from [part] if isinstance(part, Recording) else part.recordings()

    def _part(self, location: Location) -> Recording | RecordingList | _Folder:
        """It spares a request for each of many URLs, by trusting their names."""
        rank, may_look = rank_of(location.name), backend_of(location).has_cheap_requests
        if rank != UNNAMED and (not may_look or not is_folder(location)):
            return _file(location, self._channel, rank)
        if is_folder(location):
            return self._folder(location)
        named = _file(location, self._channel, USUAL)
        if not may_look and not location.name.lower().endswith(_LIST_SUFFIXES):
            return named
        with closing(open_source(location)) as source:
            version = FileVersion.of(source)
            if is_playlist(source.start) or (may_look and _is_audio(source)):
                return named
            kind = source_kind(source)
        if kind in LISTS:
            return RecordingList(version, kind, self._channel, self._files)
        if kind == UNCLEAR:
            return named._replace(location=None, refusal=unclear_cause(location))
        return named

    def _folder(self, folder: Location) -> _Folder:
        names, others = [], []
        for name in sorted(walk(folder)):
            if rank_of(name) == UNNAMED and (cause := _why_not_audio(folder.join(name))):
                others.append((str(folder.join(name)), cause))
            else:
                names.append(name)
        if not names:
            rest = (
                f" It has {len(others):,} of other kinds, such as {others[0][0]}." if others else ""
            )
            raise MissingFileError(f"{folder}: there are no audio files in this folder.{rest}")
        self.left_out += others
        return _Folder(folder, names, self._channel)

    def _find_outranked(self) -> set[str]:
        """The origins of files such as `a.m4a` and `a.wav.bak`, where there is an `a.wav`."""
        unusual = [
            found
            for part in self._parts
            if not isinstance(part, RecordingList)
            for found in ([part] if isinstance(part, Recording) else _unusual(part))
            if found.rank != USUAL
        ]
        wanted = {_plain_id(found) for found in unusual}
        best: dict[str, tuple[int, str]] = {}
        for found in self._all() if wanted else ():
            id = _plain_id(found)
            if id in wanted and (id not in best or found.rank < best[id][0]):
                best[id] = found.rank, found.origin
        outranked = set()
        for found in unusual:
            rank, origin = best[id := _plain_id(found)]
            # Two files of one rank stop the job instead, unless only their content says audio.
            if origin != found.origin and (rank < found.rank or rank == UNNAMED):
                outranked.add(found.origin)
                self.left_out.append((found.origin, f"{origin} already gives the id {quoted(id)}."))
        return outranked


def _file(location: Location, channel: int | None, rank: int) -> Recording:
    id = os.path.splitext(location.basename)[0]
    return Recording(id, str(location), location, channel, rank=rank)


def _unusual(folder: _Folder) -> Iterator[Recording]:
    names = [name for name in folder.names if rank_of(name) != USUAL]
    return folder._replace(names=names).recordings()


def _plain_id(found: Recording) -> str:
    is_copy = found.rank == UNNAMED and rank_of(found.id) != UNNAMED
    return os.path.splitext(found.id)[0] if is_copy else found.id


def _why_not_audio(location: Location) -> str | None:
    if location.name.lower().endswith(".scp"):
        return "a list is read only where the command names it."
    if not backend_of(location).has_cheap_requests:
        return "its name is not that of an audio file."
    try:
        with closing(open_source(location)) as source:
            return None if _is_audio(source) else "it is not an audio file."
    except FeatstoreError as error:
        return without_place(str(error), location)


def _is_audio(source: Source) -> bool:
    return resembles_audio(AudioFile(source))
