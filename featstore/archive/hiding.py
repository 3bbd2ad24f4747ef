"""Appends removal blocks to an archive that no writer has open."""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import closing

from featstore.archive.index_chain import IndexChain
from featstore.archive.listing import list_archive
from featstore.archive.removals import Takes, chosen_entries, count_ids
from featstore.errors import CorruptError, UsageError, storage_error
from featstore.format import blocks
from featstore.format.archive_index import Entry, Link, in_blocks, pack_index, parse_trailer
from featstore.format.fields import Fields
from featstore.storage.access import backend_of, open_source
from featstore.storage.location import Location


def check_changeable(archive: Location) -> None:
    try:
        status = os.lstat(archive.path)
        os.close(os.open(archive.path, os.O_WRONLY))
    except OSError as error:
        raise storage_error(str(archive), "add to it", error) from None
    if not stat.S_ISREG(status.st_mode) or status.st_nlink > 1:
        raise UsageError(
            f"{archive}: it is a link, so its bytes may be a snapshot's or a cache's too, which "
            "would change with it. Put a copy of the file in its place first."
        )


def check_hideable(archive: Location, takes: Takes, count: int) -> None:
    """`count` is how many of the archive's ids it takes, by the store's index."""
    check_changeable(archive)
    with closing(open_source(archive)) as source:
        found = count_ids(chosen_entries(source, list_archive(source).entries(), takes))
    if found < count:
        raise CorruptError(
            f"{archive}: {count - found:,} of these ids are in a pack whose descriptor is damaged, "
            "so they cannot be removed or replaced. The store's index still reads that pack: copy "
            "out the rows that you need, which `featstore verify` lists, and then drop them all "
            "with `featstore index STORE --accept-loss`."
        )


def hide(archive: Location, takes: Takes, kind: bytes = blocks.REMOVAL) -> int:
    """Hides the arrays whose ids it takes, in one write, and gives their number."""
    with (
        closing(backend_of(archive).open_sink(archive, "a")) as sink,
        closing(open_source(archive)) as source,
    ):
        listing = list_archive(source)
        if not (chosen := list(chosen_entries(source, listing.entries(), takes))):
            return 0
        parts = list(
            IndexChain(listing).blocks_to_add(listing.end, listing.unindexed, listing.fields)
        )
        link = parse_trailer(parts[-1]) if parts else listing.link
        offset = listing.end + sum(map(len, parts))
        parts += removal_blocks(offset, link, chosen, listing.fields, kind)
        sink.sync()  # An index vouches for its records, so they must reach the disk before it does.
        sink.write(listing.end, [b"".join(parts)])
        sink.sync()
        return count_ids(chosen)


def removal_blocks(
    offset: int, link: Link, entries: Sequence[Entry], fields: Fields, kind: bytes
) -> Iterator[bytes]:
    """Twice, so that damage to one does not bring an array back."""
    for group in list(in_blocks(entries)) * 2:
        yield (block := pack_index(offset, link, group, fields, kind))
        link, offset = parse_trailer(block), offset + len(block)
