"""The recordings of a `wav.scp` or a Lhotse manifest."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from featstore.errors import FeatstoreError, WrongKindError
from featstore.external.kaldi.scp import read_scp
from featstore.external.lhotse.manifests import Manifest, ManifestEntry
from featstore.external.references import References
from featstore.extraction.audio.recording import Recording
from featstore.storage.changes import FileVersion, blaming_changes
from featstore.storage.folders import exists
from featstore.storage.location import Location

_PAGE = 4096  # entries that are read between two looks at the file's version


class RecordingList(NamedTuple):
    version: FileVersion
    kind: str  # "scp" or "manifest"
    channel: int | None
    files: References

    def recordings(self) -> Iterator[Recording]:
        """Only those of the version that the job first saw. A change raises `ChangedError`."""
        location = self.version.location
        if self.kind == "scp":
            found = _listed(location, self.channel, self.files)
        else:
            found = _entries(location, self.channel, self.files)
        while True:
            with blaming_changes([self.version]):
                page = list(islice(found, _PAGE))
            self.version.check()
            if not page:
                return
            yield from page

    def segments(self) -> Location | None:
        """The file in which Kaldi cuts these recordings into utterances, if there is one."""
        beside = self.version.location.parent.join("segments")
        with suppress(FeatstoreError):  # A server need not say what else it has.
            if self.kind == "scp" and exists(beside):
                return beside
        return None


def _entries(manifest: Location, channel: int | None, files: References) -> Iterator[Recording]:
    for entry in Manifest(manifest).entries():
        yield _entry(manifest, entry, channel, files)


def _listed(scp: Location, channel: int | None, files: References) -> Iterator[Recording]:
    for line in read_scp(scp):
        try:
            yield Recording(line.id, line.place, files.locate(line.target()), channel)
        except FeatstoreError as error:
            yield Recording(line.id, line.place, None, channel, str(error))


def _entry(
    manifest: Location, entry: ManifestEntry, channel: int | None, files: References
) -> Recording:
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
