"""The files that earlier runs of a job left in a store."""

import os
import re
import stat
from contextlib import closing, suppress

from featstore.archive.listing import list_archive, read_chain
from featstore.jobs.destination import close_abandoned
from featstore.jobs.journal import has_journal
from featstore.jobs.repeats import give_way
from featstore.jobs.report import Failure
from featstore.jobs.shard import Shard
from featstore.storage.access import backend_of, open_source, remove_folder
from featstore.storage.durability import wait_for_lock
from featstore.storage.location import Location
from featstore.storage.settings import read_settings
from featstore.store.members import stored_index

LAST_RUN = "last_run"  # in the store's settings, once `compact` has deleted archives
_ARCHIVE = re.compile(r"part-(?:(\d+)of(\d+)-)?(\d+)-.*\.lca")
_DRAFTS = re.compile(r"\.drafts-part-(?:(\d+)of(\d+)-)?\d+")  # of a job on Ray
_SEPARATE_RUNS = 8  # Until a shard has had this many, no run touches an archive that is closed.
_SMALL_BYTES = 2**26
_ORPHAN_SECONDS = 5  # A killed parent's workers may take a moment to follow it.


class EarlierRuns:
    """For a job that holds its shard's lock."""

    def __init__(self, store: Location, shard: Shard, archives: list[str]) -> None:
        self._store, self._shard = store, shard
        self._archives = list(filter(None, map(_ARCHIVE.fullmatch, archives)))

    def next_prefix(self) -> str:
        tag = f"{self._shard.number}of{self._shard.total}-" if self._shard != Shard() else ""
        return f"part-{tag}{next_run(self._store, [name[0] for name in self._archives]):03d}"

    def tidy(self) -> None:
        """Closes the archives, and removes the drafts, of runs that were killed."""
        store = self._store
        if not backend_of(store).can_lock:  # Only a lock shows that a run has ended.
            return
        for name in filter(None, map(_DRAFTS.fullmatch, os.listdir(store.path))):
            if self._has_ended(name):
                remove_folder(store.join(name[0]))
        index = stored_index(store) if self._archives else None
        members = {member.name: member for member in (index.members if index else ())}
        for name in filter(self._has_ended, self._archives):
            is_indexed = False
            with suppress(KeyError, OSError):
                listed, status = members[name[0]], os.stat(os.path.join(store.path, name[0]))
                is_indexed = listed.size == status.st_size
                if (
                    is_indexed
                    and listed.checksum is not None
                    and listed.mtime_ns == status.st_mtime_ns
                ):
                    continue
            _close_if_abandoned(store.join(name[0]), is_indexed)

    def archive_to_continue(self) -> Location | None:
        """Many small runs would each leave a small file, which all later runs and readers pay for.

        It is the last archive, so the store's order is as it would be with a new one.
        """
        own = [name for name in self._archives if _owner(name) == self._shard]
        if (
            not backend_of(self._store).can_append
            or len({name[3] for name in own}) < _SEPARATE_RUNS
        ):
            return None
        archive = self._store.join(max(name[0] for name in own))
        with suppress(OSError):
            status = os.lstat(archive.path)
            # A link's bytes are also a snapshot's or a cache's. A read-only file is meant to stay.
            is_ours = stat.S_ISREG(status.st_mode) and status.st_nlink == 1
            is_writable = status.st_mode & stat.S_IWUSR and os.access(archive.path, os.W_OK)
            is_small = status.st_size < _SMALL_BYTES
            if is_ours and is_writable and is_small and not has_journal(archive.basename):
                return archive
        return None

    def drop_repeats(self) -> list[Failure] | None:
        """Leaves to other jobs the ids that both gave. None if that cannot have happened."""
        parts = self._archives
        if not any(_owner(name).total == 1 and _owner(name).number for name in parts):
            # No jobs with different sources have run side by side, and shards share only `Output`s.
            parts = [name for name in parts if _owner(name).total > 1]
            if not any(has_journal(name[0]) for name in parts):
                return None
        own = {name[0] for name in parts if self._has_ended(name)}
        others = (name[0] for name in self._archives if name[0] not in own)
        return give_way(map(self._store.join, sorted(own)), map(self._store.join, others))

    def _has_ended(self, name: re.Match[str]) -> bool:
        """Whether this shard's lock keeps out the job that made the file."""
        owner = _owner(name)
        return owner == self._shard or owner.total != self._shard.total


def next_run(store: Location, archives: list[str]) -> int:
    """A number that no archive of the store has in its name, or ever had."""
    index = stored_index(store)  # It also lists the archives that were lost.
    names = [*archives, *(member.name for member in (index.members if index else ()))]
    runs = [int(name[3]) for name in map(_ARCHIVE.fullmatch, names) if name]
    last = read_settings(store).get(LAST_RUN)
    return max([*runs, last if isinstance(last, int) else -1]) + 1


def _owner(name: re.Match[str]) -> Shard:
    return Shard(int(name[1] or 0), int(name[2] or 1))


def _close_if_abandoned(archive: Location, is_indexed: bool) -> None:
    with closing(open_source(archive)) as source:
        is_closed = bool(read_chain(source, source.size))
        # Closing it would leave out each damaged pack, whose other rows the store index reads.
        if is_indexed and not is_closed and list_archive(source).damage:
            return
    if not is_closed:
        wait_for_lock(lambda: close_abandoned(archive), _ORPHAN_SECONDS)
