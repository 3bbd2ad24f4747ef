"""The recordings of a `wav.scp`, and the recordings or cuts of a Lhotse manifest."""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from featstore.audio.grouping import Grouped
from featstore.audio.recording import Recording, Utterance
from featstore.errors import FeatstoreError, WrongKindError
from featstore.sources.kaldi.pipes import decoded_file
from featstore.sources.kaldi.scp import ScpLine, read_scp
from featstore.sources.lhotse.manifests import Manifest, ManifestEntry
from featstore.sources.references import References
from featstore.storage.changes import FileVersion, blaming_changes

_PAGE = 4096  # entries that are read between two looks at the file's version
_CUT_KEYS = ("id", "type", "start", "duration", "channel", "recording")


class RecordingList:
    def __init__(
        self, version: FileVersion, kind: str, channel: int | None, files: References
    ) -> None:
        """`kind` is "scp" or "manifest"."""
        self.location, self.kind = version.location, kind
        self._version, self._channel, self._files = version, channel, files
        self._cuts: Grouped | None = None

    def utterances(self) -> Iterator[Utterance]:
        """Only those of the version that the job first saw. A change raises `ChangedError`."""
        found = self._of_scp() if self.kind == "scp" else self._of_manifest()
        while True:
            with blaming_changes([self._version]):
                page = list(islice(found, _PAGE))
            self._version.check()
            if not page:
                return
            yield from page

    def _of_scp(self) -> Iterator[Utterance]:
        for line in read_scp(self.location):
            yield Utterance.whole(listed_recording(line, self._channel, self._files))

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
            f"{self.location}: this is not a Lhotse recording manifest or cut set."
        )

    def _by_recording(self, cut: ManifestEntry) -> tuple[str, ManifestEntry]:
        if not _is_cut(cut):
            raise self._wrong_kind()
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
        """Among its recording's channels. `--channel` chooses among those of a `MultiCut`."""
        known = [place[0] for place in _places(cut["recording"])]
        own = cut["channel"] if isinstance(cut["channel"], list) else [cut["channel"]]
        if len(own) == 1:
            return known.index(own[0])
        if self._channel is None:
            return None if sorted(own) == known else len(known)
        return known.index(own[self._channel]) if self._channel < len(own) else len(known)

    def _recording(self, entry: ManifestEntry, origin: str, channel: int | None) -> Recording:
        """`channel` counts among all of a recording's channels, in whichever file."""
        id, cause = str(entry.get("id")), "its sources are malformed"
        with suppress(KeyError, TypeError):
            places, sources = _places(entry), entry["sources"]
            if entry.get("transforms"):
                cause = "it has transforms, such as a change of speed, which only Lhotse applies"
            elif (channel or 0) >= len(places) or (channel is None and len(sources) > 1):
                cause = "it lacks that channel, or has its channels in several files"
            else:
                source = sources[places[channel or 0][2]]
                path, inner = str(source["source"]), None if channel is None else places[channel][1]
                if source["type"] in ("file", "url"):
                    return Recording(id, origin, self._files.locate(path), inner)
                if source["type"] == "command" and (pipe := decoded_file(path)):
                    inner = inner if pipe.channel is None else pipe.channel
                    return Recording(id, origin, self._files.locate(pipe.path), inner)
                cause = f"its source is of type {source['type']!r}, and featstore runs no commands"
        return Recording(id, origin, None, channel, f"{origin}: {cause}.")


def listed_recording(line: ScpLine, channel: int | None, files: References) -> Recording:
    """From a line of a `wav.scp`."""
    try:
        pipe = decoded_file(line.text[:-1]) if line.text.endswith("|") else None
        found = Recording(
            line.id, line.place, files.locate(pipe.path if pipe else line.target()), channel
        )
    except FeatstoreError as error:
        return Recording(line.id, line.place, None, channel, str(error))
    if pipe and pipe.channel is not None:
        return found._replace(channel=pipe.channel, is_one_channel=True)
    return found


def _is_cut(entry: ManifestEntry) -> bool:
    return "id" in entry and ("recording" in entry or str(entry.get("type")).endswith("Cut"))


def _places(recording: ManifestEntry) -> list[Any]:
    """Each channel's number, its place in its file, and that file's place among the sources."""
    return sorted(
        (number, at, n)
        for n, source in enumerate(recording["sources"])
        for at, number in enumerate(source["channels"])
    )
