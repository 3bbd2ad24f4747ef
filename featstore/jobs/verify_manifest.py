"""Reads every array that a Lhotse manifest names."""

from collections.abc import Callable
from contextlib import closing
from functools import lru_cache

from featstore.codecs.decoding import decode_slice
from featstore.errors import FeatstoreError
from featstore.jobs.findings import Finding, Findings
from featstore.jobs.lhotse_arrays import KNOWN_TYPES, LhotseArrays
from featstore.legacy.manifests import Manifest, Stored, name_of, stored_arrays
from featstore.legacy.references import References
from featstore.storage.location import Location


def verify_manifest(
    location: Location, findings: Findings, progress: Callable[[int], object], files: References
) -> None:
    findings.files += 1
    kinds: set[str] = set()
    with closing(LhotseArrays(files)) as arrays:

        @lru_cache(65_536)  # Many cuts may share one array.
        def read(kind: str, path: str, key: str) -> tuple[int, ...] | str:
            fields = {"storage_type": kind, "storage_path": path, "storage_key": key}
            try:
                piece = arrays.fetcher(Stored(fields, "", 0))(None, None)
                progress(sum(map(len, piece.chunks)))
                shape = decode_slice(piece).shape
            except (FeatstoreError, MemoryError) as error:
                return str(error) or "it does not fit in memory."
            findings.intact += 1
            return shape

        for entry in Manifest(location).entries():
            for stored in stored_arrays(entry):
                kind, path, key = (
                    str(stored.fields[f"storage_{n}"]) for n in ("type", "path", "key")
                )
                kinds.add(kind)
                if kind in KNOWN_TYPES and (cause := _fault(stored, read(kind, path, key))):
                    findings.damaged.append(Finding(str(location), None, name_of(entry), cause))
    if unknown := kinds.difference(KNOWN_TYPES):
        findings.notes.append(f"{location}: arrays of {', '.join(sorted(unknown))} were not read.")
    if kinds - {"featstore"}:
        findings.notes.append(
            f"{location}: only arrays in featstore's archives have checksums. Any others were "
            "decoded and their shapes compared, which most changed bits would pass."
        )


def _fault(stored: Stored, found: tuple[int, ...] | str) -> str | None:
    if isinstance(found, str):
        return found
    if (found if "shape" in stored.fields else found[:2]) != stored.shape:
        return f"the manifest gives {stored.name!r} the shape {stored.shape}, but it has {found}."
    return None
