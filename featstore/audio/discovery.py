"""Finds the utterances that the arguments of `featstore extract` name."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

from featstore.audio.containers import resembles_audio
from featstore.audio.file import UNNAMED, USUAL, VIDEO, is_playlist, rank_of
from featstore.audio.lists import DataFolder, NemoManifest, RecordingList, is_nemo_manifest
from featstore.audio.recording import Recording, Utterance
from featstore.errors import FeatstoreError, MissingFileError, UsageError, quoted, without_place
from featstore.idset import IdSet
from featstore.sources.context import LISTS, UNCLEAR
from featstore.sources.formats import source_kind, unclear_cause
from featstore.sources.kaldi_folder import beside
from featstore.sources.references import References
from featstore.storage.access import is_folder, matches, open_source, real_path, walk
from featstore.storage.changes import FileVersion
from featstore.storage.location import Location

_LIST_SUFFIXES = (".scp", ".json", ".jsonl", ".yaml", ".yml", ".gz")


class _Files(NamedTuple):
    """The audio files in a folder, or one file that was named."""

    location: Location
    recordings: Callable[[], Iterable[Recording]]
    labels: tuple[str, ...] = ()

    def utterances(self) -> Iterator[Utterance]:
        return map(Utterance.whole, self.recordings())


_List = RecordingList | DataFolder | NemoManifest


class Corpus:
    """The utterances in files, folders, globs, URLs, Kaldi lists, and Lhotse or NeMo manifests.

    Every iteration yields the same utterances: folders are listed once, and a list must not change.
    """

    def __init__(
        self,
        sources: Sequence[Location],
        channel: int | None,
        files: References,
        segments: Location | None = None,
    ) -> None:
        self.left_out: list[tuple[str, str]] = []  # each file or line, and why
        self.folders_with_audio: list[DataFolder] = []  # Release 2 ignored their `wav.scp`.
        self._channel, self._files, self._segments = channel, files, segments
        self._unusual: list[Recording] = []  # the files that a usual one with their id outranks
        self._parts = [self._part(match) for source in sources for match in matches(source)]
        folders = [part for part in self._parts if isinstance(part, DataFolder)]
        if segments and (len(self._parts), len(folders)) != (1, 1):
            raise UsageError("--segments goes with one source: a wav.scp, or a data folder.")
        self.labels = self._common_labels()  # the fields beside the features
        for part in self._parts:
            if isinstance(part, DataFolder | NemoManifest):
                self.left_out += part.unused_lines()
        self._outranked = self._find_outranked()

    @property
    def lists(self) -> list[_List]:
        return [part for part in self._parts if isinstance(part, _List)]

    def __iter__(self) -> Iterator[Utterance]:
        return (found for found in self._all() if found.origin not in self._outranked)

    def _all(self) -> Iterator[Utterance]:
        return (found for part in self._parts for found in part.utterances())

    def _common_labels(self) -> tuple[str, ...]:
        given = {part.labels: part.location for part in self._parts}
        if len(given) > 1:
            shown = (
                f"{at} gives {' and '.join(labels) or 'neither'}" for labels, at in given.items()
            )
            raise UsageError(
                "all of a store has the same fields, but of text and speaker, "
                f"{', and '.join(shown)}. Extract them into different stores."
            )
        return next(iter(given), ())

    def _part(self, location: Location) -> _List | _Files:
        """Returns what one argument names. A URL is judged by its name, which saves a request."""
        rank = rank_of(location.name)
        if (rank == UNNAMED or location.is_local) and is_folder(location):
            return self._folder(location)
        file = _file(location, self._channel, USUAL if rank == UNNAMED else rank)
        named = _Files(location, lambda: [file])
        if file.rank != USUAL:
            self._unusual.append(file)
        if rank != UNNAMED or not (
            location.is_local or location.name.lower().endswith(_LIST_SUFFIXES)
        ):
            return named
        with closing(open_source(location)) as source:
            version = FileVersion.of(source)
            if is_playlist(source.start) or (location.is_local and resembles_audio(source)):
                return named
            kind = source_kind(source)
        if kind == "scp" and self._segments:
            return DataFolder(location, self._segments, False, self._channel, self._files)
        if kind == "manifest" and is_nemo_manifest(location):
            return NemoManifest(version, self._channel, self._files)
        if kind in LISTS:
            return RecordingList(version, kind, self._channel, self._files)
        if kind == UNCLEAR:
            refused = file._replace(location=None, refusal=unclear_cause(location))
            return _Files(location, lambda: [refused])
        return named

    def _folder(self, folder: Location) -> _Files | DataFolder:
        names, others, everything = [], [], sorted(walk(folder))
        if "wav.scp" in everything:
            return self._data_folder(folder, everything)
        for name in everything:
            if rank_of(name) == UNNAMED and (cause := _why_not_audio(folder.join(name))):
                others.append((str(folder.join(name)), cause))
            else:
                names.append(name)
        if not names:
            cause = f"{folder}: there are no audio files in this folder."
            if others:
                cause += f" It has {len(others):,} of other kinds, such as {others[0][0]}."
            raise MissingFileError(cause)
        self.left_out += others

        def recording(name: str) -> Recording:
            found = _file(folder.join(name), self._channel, rank_of(name))
            return found._replace(is_optional=True) if found.rank >= VIDEO else found

        self._unusual += [recording(name) for name in names if rank_of(name) != USUAL]
        return _Files(folder, lambda: map(recording, names))

    def _data_folder(self, folder: Location, names: list[str]) -> DataFolder:
        """Returns a folder that has a `wav.scp`, and notes any audio in it that is not listed."""
        scp = folder.join("wav.scp")
        segments = self._segments or beside(scp, "segments")
        found = DataFolder(scp, segments, True, self._channel, self._files)
        if audio := [name for name in names if rank_of(name) != UNNAMED]:
            self.folders_with_audio.append(found)
            listed = IdSet()
            for recording in found.files():
                if recording.location:
                    listed.add(ascii(real_path(recording.location)))
            for file in map(folder.join, audio):
                if ascii(real_path(file)) not in listed:
                    self.left_out.append((str(file), f"{scp} does not name it."))
        return found

    def _find_outranked(self) -> set[str]:
        """Returns the origins of files such as `a.m4a` and `a.wav.bak` that lose to an `a.wav`."""
        wanted = {_plain_id(found) for found in self._unusual}
        best: dict[str, tuple[int, str]] = {}
        for utterance in self._all() if wanted else ():
            found = utterance.recording._replace(id=utterance.id, origin=utterance.origin)
            id = _plain_id(found)
            if id in wanted and (id not in best or found.rank < best[id][0]):
                best[id] = found.rank, found.origin
        outranked = set()
        for found in self._unusual:
            rank, origin = best[id := _plain_id(found)]
            # Two files of one rank are a repeated id, unless neither has an audio suffix.
            if origin != found.origin and (rank < found.rank or rank == UNNAMED):
                outranked.add(found.origin)
                self.left_out.append((found.origin, f"{origin} already gives the id {quoted(id)}."))
        return outranked


def _file(location: Location, channel: int | None, rank: int) -> Recording:
    id = os.path.splitext(location.basename)[0]
    return Recording(id, str(location), location, channel, rank=rank)


def _plain_id(found: Recording) -> str:
    """Returns the id without any audio suffix, so that `a.wav.bak` competes with `a.wav`."""
    is_copy = found.rank == UNNAMED and rank_of(found.id) != UNNAMED
    return os.path.splitext(found.id)[0] if is_copy else found.id


def _why_not_audio(location: Location) -> str | None:
    if location.name.lower().endswith(".scp"):
        return "a list is read only if the command names it, or a wav.scp's own folder."
    if not location.is_local:
        return "its name is not that of an audio file."
    try:
        with closing(open_source(location)) as source:
            return None if resembles_audio(source) else "it is not an audio file."
    except FeatstoreError as error:
        return without_place(str(error), location)
