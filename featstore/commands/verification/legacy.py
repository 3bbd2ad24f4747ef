"""Checks files that have no checksums, as far as that can be done: by decoding all of them."""

from collections.abc import Callable, Iterator
from itertools import islice

from featstore.archive.watch import Watch
from featstore.codecs.lilcom import codec as lilcom
from featstore.codecs.lilcom.header import read_header
from featstore.commands.verification.findings import Finding, Findings
from featstore.errors import CorruptError, FeatstoreError
from featstore.format.layout import Arithmetic
from featstore.jobs.conversion.copying import PIECE_BYTES, fetch_pieces
from featstore.jobs.interrupts import raise_if_interrupted
from featstore.reading.read import decode_slice
from featstore.sources.choices import Choices
from featstore.sources.items import LeftOut, SourceItem
from featstore.sources.lhotse.arithmetic import verdict_on
from featstore.sources.lhotse.bare import find_chunks
from featstore.storage.location import Location
from featstore.storage.source import Source

_SAMPLE_BYTES = 2**25


def verify_bare(source: Source, findings: Findings, progress: Callable[[int], object]) -> None:
    name, intact = str(source.location), 0
    findings.files += 1
    sample = list(_sample(source))
    arithmetic = verdict_on(source.location.path, source.version).settle(name, sample, tuple)
    for offset, size, is_sound in _judged_chunks(source, arithmetic):
        raise_if_interrupted()
        progress(size)
        intact += is_sound
        if not is_sound:
            cause = f"the {size:,} bytes here are not one whole lilcom chunk of sane values."
            findings.damaged.append(Finding(name, offset, None, cause))
    findings.notes.append(
        f"{name}: a bare archive has no ids and no checksums. {intact:,} chunks decode, but most "
        "changed bits still decode, to wrong values, and missing arrays leave no trace. Verify its "
        "manifest to check shapes too, and convert it to get checksums."
    )


def verify_hdf5(location: Location, findings: Findings, watch: Watch) -> None:
    from featstore.sources.hdf5.items import hdf5_items

    findings.files += 1
    for item in hdf5_items(location, "", Choices()):
        if isinstance(item, SourceItem):
            raise_if_interrupted()
            watch.add_versions(item.versions)  # Its values may lie in other files.
            try:
                read_through(item)
                findings.intact += 1
            except FeatstoreError as error:
                findings.damaged.append(Finding(str(location), None, item.id, str(error)))
        elif isinstance(item, LeftOut) and item.is_failure:
            findings.damaged.append(Finding(str(location), None, None, item.reason))
    findings.notes.append(
        f"{location}: every dataset was read, but HDF5 keeps no checksums unless its writer asked "
        "for them, so changed values may have passed."
    )


def read_through(item: SourceItem) -> tuple[tuple[int, ...], int]:
    """Decodes it, in pieces if it is large. Gives its shape, and the size of its chunks."""
    if (item.nbytes or 0) <= PIECE_BYTES:
        piece = item.fetch(None, None)
        return decode_slice(piece).shape, sum(map(len, piece.chunks))
    layout = item.fetch(0, 0).layout
    if layout.nbytes <= PIECE_BYTES:
        return read_through(item._replace(shape=None))
    return layout.shape, sum(sum(map(len, p.chunks)) for p, _ in fetch_pieces(item, layout))


def _sample(source: Source) -> Iterator[bytes]:
    size = 0
    for _, chunk in islice(find_chunks(source), 1000):
        yield chunk
        if (size := size + len(chunk)) > _SAMPLE_BYTES:
            return


def _judged_chunks(source: Source, arithmetic: Arithmetic) -> Iterator[tuple[int, int, bool]]:
    """Offset, size and soundness. A piece that fails may be half of a chunk that chance cut."""
    held: tuple[int, bytes] | None = None
    for offset, chunk in find_chunks(source):
        if held and _is_sound(held[1] + chunk, arithmetic):
            yield held[0], len(held[1]) + len(chunk), True
            held = None
            continue
        if held:
            yield held[0], len(held[1]), False
        held = None if _is_sound(chunk, arithmetic) else (offset, chunk)
        if not held:
            yield offset, len(chunk), True
    if held:
        yield held[0], len(held[1]), False


def _is_sound(chunk: bytes, arithmetic: Arithmetic) -> bool:
    try:
        header = read_header(chunk)
        values = lilcom.decode_whole(chunk, header, arithmetic)
    except (CorruptError, MemoryError):
        return False
    return values is not None and not lilcom.has_diverged(values, header.tick_power)
