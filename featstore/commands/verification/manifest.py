"""Reads every array that a Lhotse manifest names."""

import hashlib
from collections.abc import Callable
from contextlib import closing

from featstore.archive.watch import Watch
from featstore.columns import plain_layout
from featstore.commands.verification.findings import Finding, Findings
from featstore.commands.verification.legacy import read_through
from featstore.errors import FeatstoreError, raise_if_out_of_resources
from featstore.format.dtypes import FLOAT32
from featstore.jobs.conversion.lhotse_arrays import KNOWN_TYPES, LhotseArrays
from featstore.jobs.interrupts import raise_if_interrupted
from featstore.sources.lhotse.manifests import Manifest, Stored, name_of, stored_arrays
from featstore.sources.references import References
from featstore.sources.values import Value, ValueColumn
from featstore.storage.changes import ChangedError
from featstore.storage.location import Location

_MAX_REMEMBERED = 65_536


def verify_manifest(
    location: Location,
    findings: Findings,
    progress: Callable[[int], object],
    files: References,
    watch: Watch,
) -> None:
    findings.files += 1
    kinds: set[str] = set()
    with closing(LhotseArrays(files)) as arrays:

        def read(stored: Stored) -> tuple[int, ...] | str:
            try:
                fetch, versions, _ = arrays.find(stored)
                watch.add_versions(versions)
                is_claimed = all(type(size) is int for size in stored.shape)
                claimed = plain_layout(stored.shape, FLOAT32) if is_claimed else None
                found, size = read_through(ValueColumn([Value(fetch)]), 0, claimed)
            except ChangedError:
                raise
            except (FeatstoreError, MemoryError) as error:
                raise_if_out_of_resources(error)
                return str(error) or "it does not fit in memory."
            progress(size)
            findings.intact += 1
            return found

        # Many cuts may share one array. It is known by a digest, since a key may be very long.
        known: dict[bytes, tuple[int, ...] | str] = {}
        for entry in Manifest(location).entries():
            raise_if_interrupted()
            for stored in stored_arrays(entry):
                name = [str(stored.fields[f"storage_{n}"]) for n in ("type", "path", "key")]
                kinds.add(name[0])
                if name[0] not in KNOWN_TYPES:
                    continue
                if (digest := hashlib.sha256(ascii(name).encode()).digest()) not in known:
                    if len(known) == _MAX_REMEMBERED:
                        known.clear()
                    known[digest] = read(stored)
                if cause := _fault(stored, known[digest]):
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
    if stored.comparable(found) != stored.shape:
        return f"the manifest gives {stored.name!r} the shape {stored.shape}, but it has {found}."
    return None
