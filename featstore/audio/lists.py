"""The utterances that lists name: a `wav.scp`, a data folder, or a Lhotse or NeMo manifest."""

import math
import os
import posixpath
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from featstore.audio.recording import Recording, Side, Unchosen, Utterance
from featstore.errors import CorruptError, FeatstoreError, WrongKindError, quoted
from featstore.format.fields import listed
from featstore.runs import PAGE_IDS
from featstore.sources.kaldi_folder import Grouped, Labels, Table, beside, label_files
from featstore.sources.kaldi_scp import ScpLine, read_scp
from featstore.sources.lhotse.manifests import Manifest, ManifestEntry
from featstore.sources.references import References
from featstore.storage.access import exists
from featstore.storage.changes import FileVersion, blaming_changes
from featstore.storage.location import Location, is_relative

_CUT_KEYS = ("id", "type", "start", "duration", "channel", "recording")


class RecordingList:
    """A `wav.scp`, or a Lhotse manifest of recordings or cuts."""

    labels: tuple[str, ...] = ()

    def __init__(
        self, version: FileVersion, kind: str, channel: int | None, files: References
    ) -> None:
        """`kind` is "scp" or "manifest"."""
        self.location, self.kind = version.location, kind
        self._version, self._channel, self._files = version, channel, files
        self._cuts: Grouped | None = None
        self.has_supervisions = False  # known once the utterances have been read

    def utterances(self) -> Iterator[Utterance]:
        """Yields the utterances. Raises `ChangedError` if the list changes."""
        found = self._of_scp() if self.kind == "scp" else self._of_manifest()
        while True:
            with blaming_changes([self._version]):
                page = list(islice(found, PAGE_IDS))
            self._version.check()
            if not page:
                return
            yield from page

    def _of_scp(self) -> Iterator[Utterance]:
        for line in read_scp(self.location):
            yield Utterance.whole(_listed_recording(line, self._channel, self._files))

    def _of_manifest(self) -> Iterator[Utterance]:
        manifest = Manifest(self.location)
        if self._cuts is None and _is_cut(next(manifest.entries(), {})):
            self._cuts = Grouped(map(self._by_recording, manifest.entries()))
        if self._cuts is not None:
            for key in self._cuts:
                yield from map(self._cut, self._cuts[key])
            return
        for entry in manifest.entries():
            if not isinstance(entry.get("sources"), list) or "id" not in entry:
                raise self._wrong_kind()
            origin = f"{self.location}: recording {str(entry['id'])!r}"
            yield Utterance.whole(self._recording(entry, origin, self._channel))

    def _wrong_kind(self) -> WrongKindError:
        return WrongKindError(
            f"{self.location}: this is not a Lhotse recording manifest or cut set, and its first "
            "entry lacks NeMo's audio_filepath."
        )

    def _by_recording(self, cut: ManifestEntry) -> tuple[str, ManifestEntry]:
        if not _is_cut(cut):
            raise self._wrong_kind()
        self.has_supervisions |= bool(cut.get("supervisions"))
        recording = cut.get("recording")
        key = recording.get("id") if isinstance(recording, dict) else None
        return str(cut["id"] if key is None else key), {name: cut.get(name) for name in _CUT_KEYS}

    def _cut(self, cut: ManifestEntry) -> Utterance:
        id, entry = str(cut["id"]), cut["recording"]
        origin, cause = f"{self.location}: cut {id!r}", "its times or channels are malformed"
        if cut["type"] in ("MixedCut", "PaddingCut"):
            cause = "it is mixed or padded, which only Lhotse does. Extract its parts"
        elif not isinstance(entry, dict):
            cause = "it has no recording"
        else:
            with suppress(KeyError, TypeError, ValueError, IndexError, OverflowError):
                start, duration = float(cut["start"]), float(cut["duration"])
                if 0 <= start < math.inf and 0 < duration < math.inf:
                    recording = self._recording(entry, origin, self._channel_of(cut))
                    return Utterance(id, origin, recording, start, duration)
        return Utterance.refused(id, origin, f"{origin}: {cause}.")

    def _channel_of(self, cut: ManifestEntry) -> int | None:
        """Returns the position of a cut's channel among its recording's channels.

        `--channel` chooses among the channels of a `MultiCut`.
        """
        known = [channel[0] for channel in _channels(cut["recording"])]
        own = cut["channel"] if isinstance(cut["channel"], list) else [cut["channel"]]
        if len(own) == 1:
            return known.index(own[0])
        if self._channel is None:
            return None if sorted(own) == known else len(known)
        position = known.index(own[self._channel]) if self._channel < len(own) else len(known)
        return Unchosen(position) if isinstance(self._channel, Unchosen) else position

    def _recording(self, entry: ManifestEntry, origin: str, channel: int | None) -> Recording:
        """Returns a manifest's recording. `channel` counts across all of its files."""
        id, cause = str(entry.get("id")), "its sources are malformed"
        with suppress(KeyError, TypeError):
            channels, sources = _channels(entry), entry["sources"]
            if entry.get("transforms"):
                cause = "it has transforms, such as a change of speed, which only Lhotse applies"
            elif (channel or 0) >= len(channels) or (channel is None and len(sources) > 1):
                cause = "it lacks that channel, or has its channels in several files"
            else:
                source = sources[channels[channel or 0][2]]
                path = str(source["source"])
                inner = None if channel is None else channels[channel][1]
                pipe = decoded_file(path) if source["type"] == "command" else None
                if pipe and pipe.channel is not None:
                    inner = pipe.channel
                if isinstance(channel, Unchosen) and len(channels) > 1:
                    inner = Unchosen(inner or 0)
                if pipe or source["type"] in ("file", "url"):
                    location = self._files.locate(pipe.path if pipe else path)
                    return Recording(id, origin, location, inner, has_other_files=len(sources) > 1)
                if source["type"] == "command" and "\0" not in path:
                    piped = Recording.piped(id, origin, path, inner)
                    return piped._replace(has_other_files=len(sources) > 1)
                cause = f"its source is of type {source['type']!r}, which only Lhotse reads"
        return Recording(id, origin, None, channel, f"{origin}: {cause}.")


def _listed_recording(line: ScpLine, channel: int | None, files: References) -> Recording:
    """Returns the recording that a line of a `wav.scp` names."""
    command = line.text[:-1].strip() if line.text.endswith("|") and "\0" not in line.text else ""
    pipe = decoded_file(command) if command else None
    if command and not pipe:
        return Recording.piped(line.id, line.origin, command, channel)
    try:
        location = files.locate(pipe.path if pipe else line.target())
    except FeatstoreError as error:
        return Recording(line.id, line.origin, None, channel, str(error))
    if pipe and pipe.channel is not None:
        return Recording(line.id, line.origin, location, pipe.channel, is_one_channel=True)
    return Recording(line.id, line.origin, location, channel)


_FLAC_FLAGS = {"--stdout": "-c", "--decode": "-d", "--silent": "-s", "--totally-silent": "-s"}
_SPHERE_FLAGS = re.compile(r"(-p |-f ?(?P<wav>wav|rif) |-c ?(?P<channel>[12]) )*")


class Decoded(NamedTuple):
    path: str
    channel: int | None  # from 0, where the command chooses one


def decoded_file(command: str) -> Decoded | None:
    """Returns the file that a `flac` or `sph2pipe` command would decode, or None for any other.

    Kaldi's recipes put `flac -c -d -s FILE` and `sph2pipe -f wav [-p] [-c N] FILE` in a `wav.scp`
    only to decode a file. We read that file ourselves, and run nothing.
    """
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        program, *flags, path = lexer
    except ValueError:
        return None
    if re.search(r"[$`\0]", command) or re.match(r"-|[();<>|&]*$", path):
        return None
    program, text = posixpath.basename(program), "".join(f"{_FLAC_FLAGS.get(f, f)} " for f in flags)
    if program == "flac" and re.fullmatch("(-[cds]+ )+", text) and {"c", "d"} <= set(text):
        return Decoded(path, None)
    match = _SPHERE_FLAGS.fullmatch(text)
    if program == "sph2pipe" and match and match["wav"] and text.count("-c") <= 1:
        return Decoded(path, int(match["channel"]) - 1 if match["channel"] else None)
    return None


def _is_cut(entry: ManifestEntry) -> bool:
    return "id" in entry and ("recording" in entry or str(entry.get("type")).endswith("Cut"))


def _channels(recording: ManifestEntry) -> list[Any]:
    """Returns each channel's number, its position in its file, and that file's position."""
    return sorted(
        (number, at, n)
        for n, source in enumerate(recording["sources"])
        for at, number in enumerate(source["channels"])
    )


_SIDES = {"A": 0, "1": 0, "B": 1, "2": 1}


class DataFolder:
    """A Kaldi or ESPnet data folder, or a `wav.scp` with its `segments`.

    The utterances come recording by recording, so that each recording is decoded once.
    """

    def __init__(
        self,
        scp: Location,
        segments: Location | None,
        has_labels: bool,
        channel: int | None,
        files: References,
    ) -> None:
        self.location, self._channel, self._files = scp, channel, files
        self._recordings = Table(scp)
        self._segments = Table(segments, _recording_of) if segments else None
        sides = beside(scp, "reco2file_and_channel")
        self._sides = Table(sides) if sides else None
        self._labels = Labels(label_files(scp) if has_labels else [])

    def files(self) -> Iterator[Recording]:
        """Yields every recording in the `wav.scp`, even if no segment is cut from it."""
        for id in self._recordings:
            for line in self._recordings.all(id):
                yield _listed_recording(line, None, self._files)

    @property
    def labels(self) -> tuple[str, ...]:
        return self._labels.fields

    def utterances(self) -> Iterator[Utterance]:
        listing = self._segments or self._recordings
        for key in listing:
            recording = self._recording(key) if self._segments else None
            for line in listing.all(key):
                try:
                    if recording is None:
                        found = Utterance.whole(self._listed(line))
                    else:
                        found = _segment(line, recording, self._recordings.location)
                    yield found._replace(labels=tuple(self._labels.of(line).items()))
                except FeatstoreError as error:
                    yield Utterance.refused(line.id, line.origin, str(error))

    def unused_lines(self) -> Iterator[tuple[str, str]]:
        """Yields the origin of each line that is not used, and the reason."""
        listing = self._segments or self._recordings
        if self._segments:
            yield from self._recordings.unused(self._segments.all, "no segment is cut from")
        yield from self._labels.unused(line.id for key in listing for line in listing.all(key))

    def _recording(self, id: str) -> Recording:
        """Returns the recording with this id. Its origin is empty if the `wav.scp` lacks it."""
        if not self._recordings.all(id):
            return Recording(id, "", None, 0)
        try:
            return self._listed(self._recordings.one(id, ""))
        except FeatstoreError as error:
            return Recording(id, str(self.location), None, 0, str(error))

    def _listed(self, line: ScpLine) -> Recording:
        channel = self._channel
        if self._sides and self._sides.all(line.id):
            origin, _, text = self._sides.one(line.id, line.origin)
            if len(words := text.split()) != 2 or words[1].upper() not in _SIDES:
                raise CorruptError(f"{origin}: a line has a recording, a file, and A, B, 1 or 2.")
            channel = Side(_SIDES[words[1].upper()])
        return _listed_recording(line, channel, self._files)


def _recording_of(segment: ScpLine) -> str:
    return next(iter(segment.text.split()), "")


def _segment(line: ScpLine, recording: Recording, scp: Location) -> Utterance:
    try:
        _, first, last, *rest = line.text.split()
        start, end = float(first), float(last)
        if len(rest) > 1 or (rest and not rest[0].isdecimal()):
            raise ValueError
        channel = int(rest[0]) if rest else None
    except ValueError:
        raise CorruptError(
            f"{line.origin}: a segment has an id, a recording, a start and an end in seconds, and "
            "perhaps a channel."
        ) from None
    if not (0 <= start < math.inf and (end == -1 or start < end < math.inf)):
        raise CorruptError(
            f"{line.origin}: a segment starts at 0 or later and ends after that, or at -1 for the "
            f"recording's end. This one goes from {first} to {last}."
        )
    if not recording.origin:
        raise CorruptError(
            f"{line.origin}: its recording, {quoted(recording.id)}, is not in {scp}."
        )
    if channel is not None:
        if not recording.is_one_channel:
            recording = recording._replace(channel=channel)
        elif channel:
            raise CorruptError(f"{line.origin}: {recording.origin} gives only channel 0.")
    return Utterance(line.id, line.origin, recording, start, None if end == -1 else end - start)


# Each value that we use, and the keys that may hold it. As in NeMo, the first one present counts.
_NEMO_KEYS = {
    "path": ("audio_filename", "audio_filepath"),
    "text": ("text", "normalized_text"),
    **{name: (name,) for name in ("id", "offset", "duration", "speaker")},
}
_LABELS = ("text", "speaker")
_MAX_UNUSED_KEYS = 100
_MAX_SECONDS = 1e12


def is_nemo_manifest(location: Location) -> bool:
    first = next(Manifest(location).entries(), {})
    return any(key in first for key in _NEMO_KEYS["path"])


class NemoManifest:
    """A JSON object with an `audio_filepath` on each line. The utterances come file by file."""

    def __init__(self, version: FileVersion, channel: int | None, files: References) -> None:
        self.location, self._channel, self._files = version.location, channel, files
        self._present: set[str] = set()  # the values that any line has
        self._unused_keys: set[str] = set()
        with blaming_changes([version]):
            self._lines = Grouped(self._read())
        version.check()
        self.labels = tuple(name for name in _LABELS if name in self._present)

    def utterances(self) -> Iterator[Utterance]:
        for path in self._lines:
            for origin, line in self._lines[path]:
                id = origin  # if the line is too malformed to have one
                try:
                    found = self._utterance(origin, line)
                    id = found.id
                    yield found._replace(labels=tuple((n, _text(line, n)) for n in self.labels))
                except FeatstoreError as error:
                    yield Utterance.refused(id, origin, f"{origin}: {error}")

    def unused_lines(self) -> Iterator[tuple[str, str]]:
        """Yields the manifest's name and what is left out of it, if anything is."""
        if keys := sorted(self._unused_keys):
            yield str(self.location), f"its keys {listed(keys)}. Keep this file for them."

    def _read(self) -> Iterator[tuple[str, Any]]:
        """Yields each line's path, with the line's origin and the values that we use."""
        for origin, entry in Manifest(self.location).entries_with_origins():
            given = [key for key, value in entry.items() if value is not None]
            line = {}
            for name, keys in _NEMO_KEYS.items():
                if key := next((key for key in keys if key in given), None):
                    line[name] = entry[key]
                    given.remove(key)
            self._present.update(line)
            if len(self._unused_keys) < _MAX_UNUSED_KEYS:
                self._unused_keys.update(map(str, given))
            yield str(line.get("path")), (origin, line)

    def _utterance(self, origin: str, line: ManifestEntry) -> Utterance:
        if not isinstance(path := line.get("path"), str):
            raise CorruptError("its audio_filepath is missing, or is not one path.")
        location = self._locate(path)
        id = os.path.splitext(location.basename)[0]
        recording = Recording(id, origin, location, self._channel)
        start, duration = _seconds(line, "offset"), _seconds(line, "duration")
        if "id" in line:
            id = _text(line, "id")
        elif "offset" in line:
            end = f"{1000 * (start + duration):08.0f}" if duration else "end"
            id += f"-{1000 * start:08.0f}-{end}"
        return Utterance(id, origin, recording, start, duration or None)

    def _locate(self, path: str) -> Location:
        """As in NeMo, a relative path starts from the manifest's folder if the file is there."""
        if is_relative(path) and self._files.mapped(path) == path:
            near = self.location.parent.join(path)
            if not near.is_local or exists(near):
                return near
        return self._files.locate(path)


def _seconds(line: ManifestEntry, name: str) -> float:
    value = line.get(name, 0)
    if type(value) not in (int, float) or not 0 <= value < _MAX_SECONDS:
        raise CorruptError(f"its {name} is {quoted(value)}, not a number of seconds from 0.")
    return float(value)


def _text(line: ManifestEntry, name: str) -> str:
    if name not in line:
        raise CorruptError(f"it has no {name}, although other lines do.")
    if type(line[name]) not in (str, int):
        raise CorruptError(f"its {name} is {quoted(line[name])}, not text or a whole number.")
    return str(line[name])
