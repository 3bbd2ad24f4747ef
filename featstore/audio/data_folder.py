"""The utterances of a Kaldi or ESPnet data folder, or of a `wav.scp` with its `segments`."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from itertools import islice

from featstore.audio.grouping import Grouped
from featstore.audio.lists import listed_recording
from featstore.audio.recording import Recording, Side, Utterance
from featstore.errors import CorruptError, FeatstoreError, quoted
from featstore.sources.kaldi.scp import ScpLine, read_scp
from featstore.sources.references import References
from featstore.storage.access import open_source
from featstore.storage.changes import FileVersion, blaming_changes
from featstore.storage.folders import exists
from featstore.storage.location import Location

_LABEL_FILES = {"text": "text", "speaker": "utt2spk"}
_SIDES = {"A": 0, "1": 0, "B": 1, "2": 1}
_NAMED = 100  # unused lines of one file


class _Table:
    """A file of an id and a value on each line, as it was at one moment."""

    def __init__(
        self, location: Location, key: Callable[[ScpLine], str] = lambda line: line.id
    ) -> None:
        self.location = location
        with closing(open_source(location)) as source:
            version = FileVersion.of(source)
        with blaming_changes([version]):
            self._lines = Grouped((key(line), line) for line in read_scp(location))
        version.check()

    def __iter__(self) -> Iterator[str]:
        return iter(self._lines)

    def all(self, key: str) -> list[ScpLine]:
        return [ScpLine(*line) for line in self._lines[key]]

    def one(self, id: str, asker: str) -> ScpLine:
        lines = self.all(id)
        if not lines:
            raise CorruptError(f"{asker}: {quoted(id)} has no line in {self.location}.")
        if other := next((line for line in lines if line.text != lines[0].text), None):
            raise CorruptError(
                f"{other.place}: {quoted(id)} has another value at {lines[0].place}. Keep one."
            )
        return lines[0]


class DataFolder:
    """Its utterances come recording by recording, so that each is decoded once."""

    def __init__(
        self,
        scp: Location,
        segments: Location | None,
        has_labels: bool,
        channel: int | None,
        files: References,
    ) -> None:
        self.location, self._channel, self._files = scp, channel, files
        self._recordings = _Table(scp)
        self._segments = _Table(segments, _recording_of) if segments else None
        sides = beside(scp, "reco2file_and_channel")
        self._sides = _Table(sides) if sides else None
        found = {field: beside(scp, name) for field, name in _LABEL_FILES.items() if has_labels}
        self._labels = {field: _Table(file) for field, file in found.items() if file}

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(self._labels)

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
                    yield found._replace(labels=tuple(self._labels_of(line)))
                except FeatstoreError as error:
                    yield Utterance.refused(line.id, line.place, str(error))

    def remarks(self) -> Iterator[tuple[str, str]]:
        """The place of each line that gives nothing, and why."""
        listing = self._segments or self._recordings
        if self._segments:
            yield from _unused(self._recordings, self._segments.all, "no segment is cut from")
        if self._labels:
            ids = Grouped((line.id, 0) for key in listing for line in listing.all(key))
            for table in self._labels.values():
                yield from _unused(table, ids.__getitem__, "there is no utterance")

    def _recording(self, id: str) -> Recording:
        """Without an origin if the `wav.scp` does not have it."""
        if not self._recordings.all(id):
            return Recording(id, "", None, 0)
        try:
            return self._listed(self._recordings.one(id, ""))
        except FeatstoreError as error:
            return Recording(id, str(self.location), None, 0, str(error))

    def _listed(self, line: ScpLine) -> Recording:
        channel = self._channel
        if self._sides and self._sides.all(line.id):
            place, _, text = self._sides.one(line.id, line.place)
            if len(words := text.split()) != 2 or words[1].upper() not in _SIDES:
                raise CorruptError(f"{place}: a line has a recording, a file, and A, B, 1 or 2.")
            channel = Side(_SIDES[words[1].upper()])
        return listed_recording(line, channel, self._files)

    def _labels_of(self, asker: ScpLine) -> Iterator[tuple[str, str]]:
        for field, table in self._labels.items():
            place, id, text = table.one(asker.id, asker.place)
            if not text and field == "speaker":
                raise CorruptError(f"{place}: there is no speaker after the id {quoted(id)}.")
            yield field, text


def beside(scp: Location, name: str) -> Location | None:
    file = scp.parent.join(name)
    with suppress(FeatstoreError):  # A server need not say what else it has.
        if exists(file):
            return file
    return None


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
            f"{line.place}: a segment has an id, a recording, a start and an end in seconds, and "
            "perhaps a channel."
        ) from None
    if not (0 <= start < math.inf and (end == -1 or start < end < math.inf)):
        raise CorruptError(
            f"{line.place}: a segment starts at 0 or later and ends after that, or at -1 for the "
            f"recording's end. This one goes from {first} to {last}."
        )
    if not recording.origin:
        raise CorruptError(f"{line.place}: its recording, {quoted(recording.id)}, is not in {scp}.")
    if channel is not None:
        if not recording.is_one_channel:
            recording = recording._replace(channel=channel)
        elif channel:
            raise CorruptError(f"{line.place}: {recording.origin} gives only channel 0.")
    return Utterance(line.id, line.place, recording, start, None if end == -1 else end - start)


def _unused(table: _Table, users: Callable[[str], object], cause: str) -> Iterator[tuple[str, str]]:
    unused = (id for id in table if not users(id))
    for id in islice(unused, _NAMED):
        yield table.all(id)[0].place, f"{cause} {quoted(id)}."
    if more := sum(1 for _ in unused):
        yield str(table.location), f"{cause} {more:,} more of its ids."
