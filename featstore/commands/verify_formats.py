"""Verifies bare archives, HDF5 files and Lhotse manifests, by decoding every array in them."""

import hashlib
from contextlib import closing

from featstore.archive.findings import Finding, Findings
from featstore.archive.watch import Watch
from featstore.codecs import lilcom
from featstore.columns import plain_layout
from featstore.errors import CorruptError, FeatstoreError, raise_if_out_of_resources
from featstore.format.dtypes import FLOAT32
from featstore.format.fields import PLAIN
from featstore.format.layout import Arithmetic, Layout
from featstore.format.row_ids import texts_of
from featstore.groups import PIECE_BYTES, Column, LeftOut, fetch_pieces
from featstore.jobs.conversion.inputs import find_files
from featstore.jobs.conversion.lhotse_arrays import KNOWN_TYPES, LhotseArrays
from featstore.jobs.interrupts import raise_if_interrupted
from featstore.progress_bars import Advance
from featstore.reading.read import decode_slice
from featstore.runs import bounded_runs
from featstore.sources.formats import scan_files
from featstore.sources.lhotse.bare import find_chunks, verdict_on
from featstore.sources.lhotse.manifests import Manifest, Stored, name_of, stored_arrays
from featstore.sources.references import References
from featstore.sources.values import Value, ValueColumn
from featstore.storage.changes import ChangedError
from featstore.storage.location import Location
from featstore.storage.source import Source

_PROBES = 1000, 2**25  # the chunks and bytes that tell which processor wrote a bare archive
_MAX_REMEMBERED = 65_536  # arrays of a manifest


def verify_bare(source: Source, findings: Findings, advance: Advance) -> None:
    """Decodes every chunk of a bare archive, which is all that can be checked of one."""
    name, intact = str(source.location), 0
    probes = next(bounded_runs((chunk for _, chunk in find_chunks(source)), len, *_PROBES))
    arithmetic = verdict_on(source.location.path, source.version).settle(name, probes, tuple)
    failed = b""
    for offset, chunk in find_chunks(source):
        raise_if_interrupted()
        advance(len(chunk))
        # Chunks are found by their first bytes, which may also occur inside one. So a chunk that
        # does not decode is tried again, joined to the next.
        if failed and _is_sound(failed + chunk, arithmetic):
            findings.damaged.pop()
        elif not _is_sound(chunk, arithmetic):
            cause = f"the {len(chunk):,} bytes here are not one whole lilcom chunk of sane values."
            findings.damaged.append(Finding(name, offset, None, cause))
            failed = chunk
            continue
        intact, failed = intact + 1, b""
    findings.notes.append(
        f"{name}: a bare archive has no ids and no checksums. {intact:,} chunks decode, but most "
        "changed bits still decode, to wrong values, and missing arrays leave no trace. Verify its "
        "manifest to check shapes too, and convert it to get checksums."
    )


def verify_hdf5(location: Location, findings: Findings, watch: Watch) -> None:
    for group in scan_files(find_files([location], None)):
        if isinstance(group, LeftOut):
            if group.is_failure:
                findings.damaged.append(Finding.of(location, group.reason))
            continue
        watch.add_versions(group.versions)  # The values may lie in other files.
        column = group.column(PLAIN)
        for item, id in enumerate(texts_of(group.ids)):
            raise_if_interrupted()
            try:
                _read_whole(column, item, column.layout(item))
                findings.intact += 1
            except FeatstoreError as error:
                findings.damaged.append(Finding.of(location, error, id))
    findings.notes.append(
        f"{location}: HDF5 keeps no checksums unless its writer asked for them, so changed values "
        "may have passed."
    )


def _read_whole(column: Column, item: int, claimed: Layout | None) -> tuple[tuple[int, ...], int]:
    """Decodes a value, and returns its shape and the size of its chunks.

    `claimed` is what the value is said to be, which only decides whether it is read in pieces.
    """
    is_large = claimed is not None and claimed.nbytes > PIECE_BYTES
    size = 0
    for piece in fetch_pieces(column, item) if is_large else [column.fetch(item)]:
        decode_slice(piece)
        size += sum(map(len, piece.chunks))
    return piece.layout.shape, size


def _is_sound(chunk: bytes, arithmetic: Arithmetic) -> bool:
    try:
        header = lilcom.read_header(chunk)
        values = lilcom.decode_whole(chunk, header, arithmetic)
    except (CorruptError, MemoryError):
        return False
    return values is not None and not lilcom.has_diverged(values, header.tick_power)


def verify_manifest(
    location: Location,
    findings: Findings,
    advance: Advance,
    files: References,
    watch: Watch,
) -> None:
    """Reads every array that a Lhotse manifest names, and compares its shape with the claim."""
    kinds: set[str] = set()
    with closing(LhotseArrays(files)) as arrays:

        def read(stored: Stored) -> tuple[int, ...] | str:
            """Returns the array's shape, or the reason why it cannot be read."""
            try:
                fetch, versions, _ = arrays.find(stored)
                watch.add_versions(versions)
                is_claimed = all(type(size) is int for size in stored.shape)
                claimed = plain_layout(stored.shape, FLOAT32) if is_claimed else None
                found, size = _read_whole(ValueColumn([Value(fetch)]), 0, claimed)
            except ChangedError:
                raise
            except (FeatstoreError, MemoryError) as error:
                raise_if_out_of_resources(error)
                return str(error) or "it does not fit in memory."
            advance(size)
            findings.intact += 1
            return found

        # Many cuts may share one array. It is remembered by a hash, since a key may be very long.
        known: dict[bytes, tuple[int, ...] | str] = {}
        for entry in Manifest(location).entries():
            raise_if_interrupted()
            for stored in stored_arrays(entry):
                name = [str(stored.fields[f"storage_{n}"]) for n in ("type", "path", "key")]
                kinds.add(name[0])
                if name[0] not in KNOWN_TYPES:
                    continue
                if (hashed := hashlib.sha256(ascii(name).encode()).digest()) not in known:
                    if len(known) == _MAX_REMEMBERED:
                        known.clear()
                    known[hashed] = read(stored)
                if not isinstance(found := known[hashed], str):
                    if stored.comparable(found) == stored.shape:
                        continue
                    claim = f"the manifest gives {stored.name!r} the shape {stored.shape}"
                    found = f"{claim}, but it has {found}."
                findings.damaged.append(Finding.of(location, found, name_of(entry)))
    if unknown := kinds.difference(KNOWN_TYPES):
        findings.notes.append(f"{location}: arrays of {', '.join(sorted(unknown))} were not read.")
    if kinds - {"featstore"}:
        findings.notes.append(
            f"{location}: only arrays in featstore's archives have checksums. Any others were "
            "decoded and their shapes compared, which most changed bits would pass."
        )
