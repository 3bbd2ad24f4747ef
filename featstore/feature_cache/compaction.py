"""`compact` for a cache: rewrites each archive that has superseded entries without them."""

import shutil
from contextlib import closing

from featstore import system
from featstore.archive.cache_archive import CacheAppender
from featstore.archive.listing import count_ids, list_archive
from featstore.codecs.blocks import Block
from featstore.encoding.encoder import Encoder
from featstore.encoding.settings import Settings
from featstore.encoding.spool import Spool
from featstore.errors import BusyError, CorruptError, UsageError, storage_error
from featstore.feature_cache.folder import Folder
from featstore.feature_cache.table import key_of
from featstore.feature_cache.terms import Terms
from featstore.groups import Group
from featstore.runs import retry_in_parts
from featstore.storage.access import open_source, remove_file, statuses
from featstore.storage.durability import LockedFile, is_locked
from featstore.storage.handles import default_cache
from featstore.storage.location import Location
from featstore.storage.settings import INDEX_NAME
from featstore.store.catalog import Catalog
from featstore.store.index.format import Member, spans_of
from featstore.store.members import Scope
from featstore.store.scan import scan
from featstore.store.store import Store

_BUSY = "a writer is adding to the cache. Compact it once every writer has closed."
_NEVER_PACKED = 2**62


def compact_cache(root: Location) -> list[str]:
    """Returns the archives that were rewritten. A damaged entry in one of them is dropped.

    Each archive is replaced in one step, and the tables are dropped first, so a kill loses nothing.
    Meanwhile, this machine's users of the cache wait.
    """
    with closing(Folder(Terms.of_folder(root))) as folder, folder.locked():
        own = folder.archives()
        for archive in filter(is_locked, map(root.join, own)):
            raise BusyError(f"{archive}: {_BUSY}")
        catalog = Catalog(Scope(root))
        if strays := [member.name for member in catalog.members() if member.name not in own]:
            raise UsageError(f"{root.join(strays[0])} is no archive of the cache. Move it out.")
        store, spans = Store(catalog, default_cache()), spans_of(catalog.members())
        wasteful = [member for member in catalog.members() if _has_waste(root, member)]
        folder.drop_tables()
        remove_file(root.join(INDEX_NAME))
        for member in wasteful:
            span = spans[member.name]
            _rewrite(folder, member, store.select(slice(span.start, span.stop)))
        folder.drop_tables()  # Another machine may have made one meanwhile.
        folder.find(key_of(b""))  # This makes one table for all the archives.
    return [str(root.join(member.name)) for member in wasteful]


def _has_waste(root: Location, member: Member) -> bool:
    with closing(open_source(root.join(member.name))) as source:
        listing = list_archive(source)
        is_untidy = listing.damage is not None or listing.end < source.size
        return is_untidy or not member.arrays or count_ids(listing.entries()) > member.arrays


def _rewrite(folder: Folder, member: Member, winners: Store) -> None:
    old, new = folder.root.join(member.name), folder.root.join(".compacting")
    remove_file(new)
    try:
        with closing(LockedFile(old, 0, _BUSY, patience=0.05)):
            if statuses([old])[0].size != member.size:
                raise BusyError(f"{old}: {_BUSY}")
            if not member.arrays:
                return remove_file(old)
            with closing(CacheAppender(new, folder.terms.fields)) as appender:
                for group in scan(winners):
                    if isinstance(group, Group):
                        _copy(group, appender)
            shutil.copymode(old.path, new.path)
            system.replace(new.path, old.path)
            system.sync_folder(folder.root.path)
    except OSError as error:
        raise storage_error(str(old), "rewrite it", error) from None
    finally:
        remove_file(new)


def _copy(group: Group, appender: CacheAppender) -> None:
    """Copies the chunks of the intact entries as they are."""
    settings, encoder = Settings(is_conversion=True), Encoder()
    with Spool(appender.spool_folder) as spool:

        def encode(part: Group) -> list[Block]:
            return list(encoder.encode(part, settings, spool, _NEVER_PACKED))

        for _, blocks in retry_in_parts(encode, group, catch=CorruptError):
            for block in () if isinstance(blocks, BaseException) else blocks:
                appender.add(block)  # type: ignore[arg-type]
