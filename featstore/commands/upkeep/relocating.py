"""The work behind `featstore relocate`."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import lru_cache
from typing import Any

from featstore.errors import CorruptError, MissingFileError
from featstore.jobs.conversion.lhotse_arrays import KNOWN_TYPES, LhotseArrays
from featstore.jobs.manifest_repair import KeyMender, RelocateReport, files_meant_by, mend_manifest
from featstore.jobs.report import log
from featstore.sources.files import close_all
from featstore.sources.lhotse.manifests import ARCHIVE_TYPES, ManifestEntry, Stored, stored_arrays
from featstore.sources.references import References
from featstore.storage.access import backend_of, exists
from featstore.storage.location import Location, Options, PathLike


def relocate(
    manifest: PathLike,
    map_prefix: Mapping[str, str] | None = None,
    *,
    storage_options: Options = None,
) -> RelocateReport:
    """Points a Lhotse manifest at the places where its arrays are now.

    It follows arrays that were replaced or compacted, and drops the entries whose arrays were
    removed. `map_prefix` says where folders of arrays and audio have moved. If any array cannot be
    found, the manifest stays as it is.
    """
    location = Location(manifest, storage_options)
    report = RelocateReport(str(location))
    with closing(_Mover(location, map_prefix, storage_options)) as mover:
        mend_manifest(location, mover.mend_entry, report, is_all_or_none=True)
    if map_prefix and not (report.changed or report.dropped or report.failed):
        log.warning("Warning: %s has no path that starts with such a prefix.", location)
    return report


class _Mover:
    """Updates and checks the paths and keys in a manifest's entries."""

    def __init__(
        self, manifest: Location, prefixes: Mapping[str, str] | None, options: Options
    ) -> None:
        self._manifest, self._keys = manifest, KeyMender(manifest)
        self._mapped, self._plain = References(prefixes, options), References(None, options)
        self._checks_all = not prefixes  # With a prefix, other paths may await another run.
        self._arrays = LhotseArrays(self._plain)
        self._exists = lru_cache(4096)(lambda path: exists(self._plain.locate(path)))
        self._found = lru_cache(4096)(self._find)

    def close(self) -> None:
        self._keys.close()
        self._arrays.close()
        close_all()

    def mend_entry(self, entry: ManifestEntry) -> int:
        changes = 0
        for stored in stored_arrays(entry):
            is_mapped = self._map(stored.fields, "storage_path")
            is_mended = self._keys.mend(stored)
            if is_mapped and not is_mended:
                self._check_shape(stored)
            elif self._checks_all and not is_mended:
                self._check_key(stored)
            changes += is_mapped or is_mended
        for source in _audio_sources(entry):
            if self._map(source, "source"):
                self._check_exists(source["source"])
                changes += 1
        return changes

    def _map(self, fields: dict[str, Any], name: str) -> bool:
        new = self._mapped.mapped(old := str(fields[name]))
        if new != old:
            fields[name] = new
        return new != old

    def _check_exists(self, path: str) -> None:
        if not self._exists(path):
            raise MissingFileError(f"{self._plain.locate(path)}: it is not there.")

    def _check_shape(self, stored: Stored) -> None:
        """Checks the stored shape, so that another file with the same name does not pass."""
        path = stored.fields["storage_path"]
        if stored.fields["storage_type"] not in KNOWN_TYPES:
            self._check_exists(path)
            return
        shape = self._arrays.find(stored).fetch(0, 0).layout.shape if stored.shape else ()
        if stored.comparable(shape) != stored.shape:
            raise CorruptError(f"{path}: its array has the shape {shape}, not {stored.shape}.")

    def _check_key(self, stored: Stored) -> None:
        """Raises for a key into a local archive that no longer leads to its array."""
        fields = stored.fields
        if fields["storage_type"] not in ARCHIVE_TYPES or not stored.shape:
            return
        if path := self._found(str(fields["storage_path"])):
            moved = stored._replace(fields=fields | {"storage_path": path})
            self._arrays.find(moved).fetch(0, 0)

    def _find(self, path: str) -> str | None:
        """Returns the local file that a manifest's path means, or None for a URL."""
        if not backend_of(self._plain.locate(path)).is_local:
            return None
        return str(next(files_meant_by(path, self._manifest), path))


def _audio_sources(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, dict) and node.get("type") in ("file", "url") and "source" in node:
        yield node
    elif isinstance(node, dict | list):
        for inner in node.values() if isinstance(node, dict) else node:
            yield from _audio_sources(inner)
