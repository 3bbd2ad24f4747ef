"""The work behind `featstore relocate`."""

from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from featstore.conversion.lhotse_arrays import KNOWN_TYPES, LhotseArrays
from featstore.errors import CorruptError, FeatstoreError, MissingFileError, UsageError
from featstore.external.handles import close_all
from featstore.external.lhotse.manifests import (
    Manifest,
    ManifestEntry,
    Stored,
    name_of,
    stored_arrays,
)
from featstore.external.references import References
from featstore.jobs.report import Failure, log
from featstore.storage.access import open_source
from featstore.storage.changes import FileVersion, blaming_changes
from featstore.storage.folders import exists, whole_file
from featstore.storage.location import Location, Options, PathLike

_MAX_FAILURES = 100


@dataclass
class RelocateReport:
    manifest: str
    changed: int = 0  # paths; none if any failed
    failed: list[Failure] = field(default_factory=list)  # the first hundred


class _KeepTheOldError(Exception):
    pass


def relocate(
    manifest: PathLike, map_prefix: Mapping[str, str], *, storage_options: Options = None
) -> RelocateReport:
    """Rewrites the paths of a Lhotse manifest's arrays and audio, if all are at the new ones."""
    if not map_prefix:
        raise UsageError("say where the files have gone, with --map-prefix OLD=NEW.")
    location = Location(manifest, storage_options)
    with closing(open_source(location)) as opened:
        version = FileVersion.of(opened)
    source, report = Manifest(location), RelocateReport(str(location))
    with (
        closing(_Mover(map_prefix, storage_options)) as mover,
        suppress(_KeepTheOldError),
        whole_file(location) as file,
        blaming_changes([version]),
    ):
        source.write(file, source.serialise(mover.moved(source.entries(), report)))
        version.check()
        if report.failed or not report.changed:
            raise _KeepTheOldError
    if report.failed:
        report.changed = 0
    elif not report.changed:
        log.warning("Warning: %s has no path that starts with such a prefix.", location)
    return report


class _Mover:
    def __init__(self, prefixes: Mapping[str, str], options: Options) -> None:
        self._mapped, self._plain = References(prefixes, options), References(None, options)
        self._arrays = LhotseArrays(self._plain)
        self._exists = lru_cache(4096)(lambda path: exists(self._plain.locate(path)))

    def close(self) -> None:
        self._arrays.close()
        close_all()

    def moved(
        self, entries: Iterator[ManifestEntry], report: RelocateReport
    ) -> Iterator[ManifestEntry]:
        for entry in entries:
            try:
                for stored in stored_arrays(entry):
                    if self._move(stored.fields, "storage_path", report):
                        self._check(stored)
                for source in _audio_sources(entry):
                    if self._move(source, "source", report) and not self._exists(source["source"]):
                        raise MissingFileError(
                            f"{self._plain.locate(source['source'])}: it is not there."
                        )
            except FeatstoreError as error:
                report.failed.append(Failure.of(name_of(entry), error))
                if len(report.failed) == _MAX_FAILURES:
                    return
            yield entry

    def _move(self, fields: dict[str, Any], name: str, report: RelocateReport) -> bool:
        new = self._mapped.mapped(old := str(fields[name]))
        if new != old:
            fields[name], report.changed = new, report.changed + 1
        return new != old

    def _check(self, stored: Stored) -> None:
        """By its descriptor, so a file of the same name with other arrays does not pass."""
        path = stored.fields["storage_path"]
        if stored.fields["storage_type"] not in KNOWN_TYPES:
            if not self._exists(path):
                raise MissingFileError(f"{self._plain.locate(path)}: it is not there.")
            return
        shape = self._arrays.fetcher(stored)(0, 0).layout.shape if stored.shape else ()
        if (shape if "shape" in stored.fields else shape[:2]) != stored.shape:
            raise CorruptError(f"{path}: its array has the shape {shape}, not {stored.shape}.")


def _audio_sources(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, dict) and node.get("type") in ("file", "url") and "source" in node:
        yield node
    elif isinstance(node, dict | list):
        for inner in node.values() if isinstance(node, dict) else node:
            yield from _audio_sources(inner)
