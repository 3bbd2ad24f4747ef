"""Claims a store for a job: locks it, agrees on its settings, and tidies after earlier runs."""

import os
import re
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from typing import Any, NamedTuple

from featstore.archive.index_chain import among, hide
from featstore.archive.listing import list_archive, read_chain
from featstore.archive.moves import ids_in
from featstore.codecs.precision import SPEECH_TICK_POWER
from featstore.errors import BusyError, DuplicateIdError, UsageError
from featstore.format.blocks import is_bare
from featstore.idset import IdSet
from featstore.jobs.history import History, has_journal, hash_of
from featstore.jobs.output import close_abandoned
from featstore.jobs.registry import taken_error
from featstore.jobs.report import Failure
from featstore.jobs.worker import Item
from featstore.storage import access
from featstore.storage.durability import LockedFile, wait_for_lock
from featstore.storage.location import Location
from featstore.storage.settings import (
    changes_in,
    lock_in,
    pack_settings,
    read_settings,
    refuse_cache,
    store_lock,
    write_settings,
)
from featstore.store.index.format import Member
from featstore.store.members import SHARDS_FOLDER, SUFFIX, stored_index

LAST_RUN = "last_run"  # in the store's settings, once `compact` has deleted archives
_ARCHIVE = re.compile(r"part-(?:(\d+)of(\d+)-)?(\d+)-.*\.lca")
_DRAFTS = re.compile(r"\.drafts-part-(?:(\d+)of(\d+)-)?\d+")  # of a job on Ray
_SEPARATE_RUNS = 8  # A shard's first runs each start new archives. Later ones may append.
_SMALL_BYTES = 2**26
_ORPHAN_SECONDS = 5  # A killed parent's workers may take a moment to follow it.

# Attributes that say how arrays were brought in and stored, not what they are.
OF_STORAGE = {
    "conversion", "codec", "tick_power", "relative_error", "chunk_frames", "time_axis", "fields",
    "hdf5",
}  # fmt: skip


class Shard(NamedTuple):
    """One of several jobs that divide the same items among them."""

    number: int = 0
    total: int = 1

    @classmethod
    def of(cls, shard: "tuple[int, int] | str | None") -> "Shard":
        """Parses K/N. K may count from 0 or from 1, since N/N is the same shard as 0/N."""
        try:
            parts = shard.split("/") if isinstance(shard, str) else shard or (0, 1)
            number, total = map(int, parts)
        except (TypeError, ValueError):
            number = total = -1
        if not 0 <= number <= total or total < 1:
            raise UsageError(f"a shard is K/N with K from 0 to N, such as 3/16, not {shard!r}.")
        return cls(number % total, total)

    def excludes(self, other: "Shard") -> bool:
        """Returns whether this shard's lock shows that no job runs on the other."""
        return other == self or other.total != self.total


_LOCK = re.compile(r"\.job-(\d+)of(\d+)\.lock")
UPKEEP = Shard(0, 0)  # Its lock conflicts with every job's, for a command that changes the store.
_BUSY = (
    "another job is writing this store. Wait for it to end. Jobs can run side by side only if all "
    "have their own sources, or all have the same sources and their own --shard K/N."
)


class JobLock:
    """The lock of one running job, whose owner also determines the names of the job's archives.

    A job without shards takes the first free number K of "K of 1", so several can run at once.
    """

    def __init__(self, store: Location, shard: Shard) -> None:
        self._store, self.owner = store, shard
        # Two jobs that start at once would otherwise see each other's brief tests of the locks.
        with store_lock(store), ExitStack() as on_failure:
            self._file = on_failure.enter_context(closing(self._take()))
            os.ftruncate(self._file.fd, 0)
            for other in self._others():
                if self.owner.excludes(other):
                    _lock(store, other).close()
            on_failure.pop_all()

    def close(self) -> None:
        self._file.close()

    def announce(self, first_id: str) -> None:
        """Refuses the job as a duplicate if another running job began with the same id."""
        first = b"%016x" % hash_of(ascii(first_id))
        with store_lock(self._store):
            for other in self._others() if self.owner.total == 1 else ():
                with open(self._store.join(_name(other)).path, "rb") as file:
                    if file.read() == first:
                        _lock(self._store, other).close()
            os.write(self._file.fd, first)

    def idle_others(self) -> list[Shard]:
        """Returns the other numbers that no running job has. Call it under the store's lock."""
        idle = []
        for other in self._others():
            if other.total == self.owner.total == 1:
                with suppress(BusyError):
                    _lock(self._store, other).close()
                    idle.append(other)
        return idle

    def _take(self) -> LockedFile:
        while self.owner.total == 1:
            with suppress(BusyError):
                return _lock(self._store, self.owner)
            self.owner = Shard(self.owner.number + 1, 1)
        return _lock(self._store, self.owner)

    def _others(self) -> list[Shard]:
        found = filter(None, map(_LOCK.fullmatch, os.listdir(self._store.path)))
        return [one for m in found if (one := Shard(int(m[1]), int(m[2]))) != self.owner]


def _lock(store: Location, shard: Shard) -> LockedFile:
    what = f"shard {shard.number}/{shard.total} of this store" if shard.total > 1 else "this store"
    return lock_in(store, _name(shard), _BUSY.replace("this store", what))


def _name(shard: Shard) -> str:
    return f".job-{shard.number}of{shard.total}.lock"


class Terms(NamedTuple):
    """What a job records in a store, and must find unchanged there."""

    attrs: Mapping[str, Any]
    sources: Mapping[str, str] = {}  # a conversion's checksums of its files, by name
    only_adds: bool = False  # It adds to another job's store, so only shared attributes must agree.


# A function that changes a job's terms to suit the store's settings.
AdaptTerms = Callable[[dict[str, Any], Terms], Terms]


class Claim:
    """A job's hold on a store: its lock, its recorded terms, and the names of its archives."""

    def __init__(self, store: Location, shard: Shard, terms: Terms, adapt: AdaptTerms) -> None:
        access.check_writable(store)
        # Refuse settings that cannot be stored before creating any file.
        pack_settings(store, {"attrs": terms.attrs, "sources": terms.sources})
        self._lock = JobLock(store, shard) if store.is_local else None
        self.store, self.owner = store, self._lock.owner if self._lock else shard
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            with store_lock(store):
                names = list(access.walk(store, SUFFIX))
                self._record(names, terms, adapt)
                archives = list(filter(None, map(_ARCHIVE.fullmatch, names)))
                for other in self._lock.idle_others() if self._lock else ():
                    self._tidy(other, archives)
            self.continued = None  # an earlier run's archive, which this one should add to
            if self._lock:  # Only a lock shows that a run has ended.
                self._tidy(self.owner, archives)
                self.continued = self._archive_to_continue(archives)
            tag = "" if self.owner == Shard() else f"{self.owner.number}of{self.owner.total}-"
            self.prefix = f"part-{tag}{next_run(store, names):03d}"
            on_failure.pop_all()

    def close(self) -> None:
        if self._lock:
            self._lock.close()

    def announcing(self, items: Iterable[Item]) -> Iterator[Item]:
        """Passes the items on, unless the first shows that this job is running already."""
        rest = iter(items)
        if first := next(rest, None):
            if self._lock:
                self._lock.announce(first[0])
            yield first
            yield from rest

    def history(self) -> History:
        try:
            return History.of(self.store)
        except DuplicateIdError:  # A shard may have been killed before it dropped its repeated ids.
            with store_lock(self.store):
                if self.drop_repeats() is None:
                    raise
            return History.of(self.store)

    def drop_repeats(self) -> list[Failure] | None:
        """Drops the ids that another job also wrote. Returns None if no other job can have."""
        names = access.walk(self.store, SUFFIX)
        parts = archives = list(filter(None, map(_ARCHIVE.fullmatch, names)))
        if not any(_owner(name).total == 1 and _owner(name).number for name in archives):
            # No jobs with different sources have run side by side, and shards share only `Output`s.
            parts = [name for name in archives if _owner(name).total > 1]
            if not any(has_journal(name[0]) for name in parts):
                return None
        own = {name[0] for name in parts if self.owner.excludes(_owner(name))}
        seen, failed = IdSet(), []
        for archive in map(self.store.join, {name[0] for name in archives} - own):
            for id in ids_in(archive):
                seen.add(id)
        for archive in map(self.store.join, sorted(own)):
            dropped = drop_ids(archive, lambda id: not seen.add(id))
            failed += [Failure.of(id, taken_error(id)) for id in dropped]
        return failed

    def _record(self, names: list[str], terms: Terms, adapt: AdaptTerms) -> None:
        store, earlier = self.store, read_settings(self.store)
        was_made_by_a_job = bool(earlier.keys() - {LAST_RUN})  # `compact` notes that in any store.
        if was_made_by_a_job and (names or self.owner != Shard()):
            wanted = agreed_settings(store, earlier, adapt(earlier, terms))
        elif any(_has_ids(store.join(name)) for name in names):
            raise UsageError(
                f"{store}: it holds archives that no such job wrote. Add --replace to write to it "
                "all the same, or choose another destination; `featstore.open` takes a list of "
                "stores."
            )
        else:
            wanted = earlier | {"attrs": terms.attrs, "sources": dict(terms.sources)}
            if store.is_local:  # Otherwise another shard may just have started.
                access.remove_folder(store.join(SHARDS_FOLDER))
        if wanted != earlier:
            write_settings(store, wanted)

    def _tidy(self, idle: Shard, archives: list[re.Match[str]]) -> None:
        """Closes the archives, and removes the drafts, of the killed runs of an idle shard."""
        for name in filter(None, map(_DRAFTS.fullmatch, os.listdir(self.store.path))):
            if idle.excludes(_owner(name)):
                access.remove_folder(self.store.join(name[0]))
        index = stored_index(self.store) if archives else None
        members = {member.name: member for member in (index.members if index else ())}
        for name in archives:
            if idle.excludes(_owner(name)):
                _close_if_abandoned(self.store.join(name[0]), members.get(name[0]))

    def _archive_to_continue(self, archives: list[re.Match[str]]) -> Location | None:
        """Returns a small archive to append to, once the shard has had many runs.

        Otherwise each small run would leave a file that slows all later runs and readers. It is the
        last archive, so the store's order is the same as with a new one.
        """
        own = [name for name in archives if _owner(name) == self.owner]
        if len({name[3] for name in own}) < _SEPARATE_RUNS:
            return None
        archive = self.store.join(max(name[0] for name in own))
        with suppress(OSError):
            status = os.lstat(archive.path)
            # A link may share its bytes with a snapshot or a cache, and a read-only file is meant
            # to stay as it is.
            is_ours = stat.S_ISREG(status.st_mode) and status.st_nlink == 1
            is_writable = status.st_mode & stat.S_IWUSR and os.access(archive.path, os.W_OK)
            is_small = status.st_size < _SMALL_BYTES
            if is_ours and is_writable and is_small and not has_journal(archive.basename):
                return archive
        return None


def drop_ids(archive: Location, is_dropped: Callable[[str], bool]) -> list[str]:
    """Removes some ids from a job's archive, which may be remote, and returns them."""
    ids = list(filter(is_dropped, ids_in(archive)))
    if ids and archive.is_local:
        hide(archive, among(set(ids)))
    elif ids:
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "copy")
            with open(path, "w+b") as copy, access.whole_file(archive) as file:
                access.backend_of(archive).download(archive, copy)
                hide(Location(path), among(set(ids)))
                copy.seek(0)
                shutil.copyfileobj(copy, file)
    return ids


def next_run(store: Location, archives: list[str]) -> int:
    """Returns a run number that no archive of the store has or ever had in its name."""
    index = stored_index(store)  # It also lists the archives that were lost.
    names = [*archives, *(member.name for member in (index.members if index else ()))]
    runs = [int(name[3]) for name in map(_ARCHIVE.fullmatch, names) if name]
    last = read_settings(store).get(LAST_RUN)
    return max([*runs, last if isinstance(last, int) else -1]) + 1


def _owner(name: re.Match[str]) -> Shard:
    return Shard(int(name[1] or 0), int(name[2] or 1))


def _close_if_abandoned(archive: Location, listed: Member | None) -> None:
    """Closes the archive of a run that has ended. `listed` is its entry in the store's index."""
    is_indexed = False
    if listed:
        with suppress(OSError):
            status = os.stat(archive.path)
            is_indexed = listed.size == status.st_size
            if is_indexed and listed.checksum is not None and listed.mtime_ns == status.st_mtime_ns:
                return
    with closing(access.open_source(archive)) as source:
        is_closed = bool(read_chain(source, source.size))
        # Closing it would leave out each damaged pack, whose other rows the store index reads.
        if is_indexed and not is_closed and list_archive(source).damage:
            return
    if not is_closed:
        wait_for_lock(lambda: close_abandoned(archive), _ORPHAN_SECONDS)


def agreed_settings(store: Location, earlier: dict[str, Any], terms: Terms) -> dict[str, Any]:
    """Returns the store's settings with this job's added, or raises if they conflict."""
    refuse_cache(store, earlier)
    before, known = earlier.get("attrs", {}), earlier.get("sources", {})
    attrs = compared = dict(terms.attrs)
    before = _without_old_default_step(before, attrs)
    if terms.only_adds or ("conversion" in before and "conversion" not in attrs):
        own = {name: value for name, value in attrs.items() if name not in OF_STORAGE}
        attrs, compared = own | before, own | before | own
        before = attrs
    if shown := changes_in(before, compared):
        raise UsageError(
            f"{store}: it was made with other settings: {shown}. Repeat those settings to "
            "resume, or choose another destination."
        )
    if changed := [name for name, new in terms.sources.items() if known.get(name, new) != new]:
        raise UsageError(
            f"{store}: its sources have changed since it was started ({changed[-1]}), so a rerun "
            "would mix old and new arrays. Add --replace, or choose another destination."
        )
    return earlier | {"attrs": attrs, "sources": {**known, **terms.sources}}


def _without_old_default_step(recorded: Any, now: Any) -> Any:
    """Releases 1 and 2 recorded a step of 2**-5 where the user gave none. Such a store resumes."""
    if not (isinstance(recorded, dict) and isinstance(now, dict)):
        return recorded
    updated = dict(recorded)
    if recorded.get("tick_power") == SPEECH_TICK_POWER and now.get("tick_power", 0) is None:
        updated["tick_power"] = None
    if isinstance(recorded.get("fields"), dict) and isinstance(now.get("fields"), dict):
        updated["fields"] = {
            name: _without_old_default_step(settings, now["fields"].get(name))
            for name, settings in recorded["fields"].items()
        }
    return updated


def _has_ids(archive: Location) -> bool:
    with closing(access.open_source(archive)) as source:
        return not is_bare(source.start)
