"""The arrays or samples of a featstore archive, as a source.

It is listed by its own index: opening it as a store would read that of the whole store each time.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain, groupby, pairwise

from featstore.archive.descriptor_pages import descriptor_pages
from featstore.archive.listing import list_archive
from featstore.errors import FeatstoreError, quoted
from featstore.format.archive_index import Entry
from featstore.format.blocks import hash_id
from featstore.format.pack import is_run_key
from featstore.format.record import FINGERPRINT, Descriptor
from featstore.jobs.conversion.archive_rows import archive_rows
from featstore.jobs.conversion.archive_samples import archive_samples
from featstore.reading.read import fetch_slice, read_descriptors
from featstore.reading.requests import Requests
from featstore.sources.choices import Choices
from featstore.sources.items import Found, LeftOut, Listed, SourceItem, depending_on
from featstore.storage.access import open_source
from featstore.storage.changes import FileVersion
from featstore.storage.handles import default_cache
from featstore.storage.source import Source


def archive_items(version: FileVersion, stem: str, choices: Choices) -> Iterator[Listed | LeftOut]:
    """Reads each record's descriptor by its key, so one that is damaged costs only itself."""
    choices.allow_only("a store", "datasets", "id_from", "time_axis")
    location = version.location
    with closing(open_source(location)) as source:
        listing = list_archive(source)
        if listing.damage:
            cause = f"{location}: {listing.damage.cause} Arrays may be missing."
            yield LeftOut(str(location), f"{cause} Run `featstore verify`.", is_failure=True)
        if listing.end < source.size:
            torn = f"its last {source.size - listing.end:,} bytes, a write that has not ended"
            yield LeftOut(str(location), torn)
        # An archive that its writer has open may grow. Fingerprints vouch for its records.
        versions = (version,) if listing.is_closed else ()
        for is_run, entries in groupby(listing.entries(), lambda entry: is_run_key(entry.key)):
            if is_run:
                for entry in entries:
                    rows = archive_rows(source, listing.fields, entry, stem, choices)
                    yield from depending_on(rows, *versions)
            elif listing.fields:
                taken = (entry for entry in entries if choices.takes(entry.id))
                for found in archive_samples(location, listing.fields, taken):
                    if not isinstance(found, LeftOut):
                        id = choices.id_of(stem, found.id, "path")
                        found = found._replace(id=id, versions=versions)
                    yield found
            else:
                yield from depending_on(_records(source, entries, stem, choices), *versions)


def _records(source: Source, entries: Iterator[Entry], stem: str, choices: Choices) -> Found:
    for page in _pages(entries, choices):
        for entry, record in zip(page, _descriptors(source, page), strict=True):
            if isinstance(record, FeatstoreError):
                yield LeftOut(entry.id, str(record), is_failure=True)
                continue
            locator = record.locator
            yield SourceItem(
                choices.id_of(stem, entry.id, "path"),
                _place(source, entry),
                partial(fetch_slice, source.location, entry.key, locator.fingerprint),
                locator.layout.shape,
                locator.layout.dtype,
                record.attrs,
                choices.time_axis,
                frame_shape=locator.layout.frame_shape,
            )


def _pages(entries: Iterator[Entry], choices: Choices) -> Iterator[list[Entry]]:
    return descriptor_pages(
        (entry, before.key if before else None, entry.key)
        for before, entry in pairwise(chain([None], entries))
        if entry and choices.takes(entry.id)
    )


def _descriptors(source: Source, page: Sequence[Entry]) -> list[Descriptor | FeatstoreError]:
    fingerprints = b"".join(FINGERPRINT.pack(hash_id(e.id.encode()), e.checksum) for e in page)
    requests = Requests(
        [source.location],
        [0] * len(page),
        [entry.key for entry in page],
        fingerprints=fingerprints,
        ids=[entry.id for entry in page],
    )
    found = read_descriptors(requests, default_cache())
    return [one if isinstance(one, FeatstoreError) else one[1] for one in found]


def _place(source: Source, entry: Entry) -> str:
    return f"{source.location}: array {quoted(entry.id)}"
