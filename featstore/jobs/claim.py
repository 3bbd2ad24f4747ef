"""Takes a store for a job: its lock, its settings, and what earlier runs left behind."""

import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from typing import Any, NamedTuple

from featstore.archive.listing import read_chain
from featstore.errors import BusyError, UsageError, storage_error
from featstore.format.header import is_bare
from featstore.format.text import decode_attrs, encode_attrs
from featstore.jobs.output import close_abandoned
from featstore.storage.files import LockedFile, make_folder
from featstore.storage.folders import check_writable, walk
from featstore.storage.location import Location
from featstore.storage.source import open_source
from featstore.store.members import SUFFIX
from featstore.store.settings import read_settings, write_settings

_ARCHIVE = re.compile(r"part-(?:(\d+)of(\d+)-)?(\d+)-.*\.lca")
_LOCK = re.compile(r"\.job-(\d+)of(\d+)\.lock")


class Shard(NamedTuple):
    number: int = 0
    total: int = 1

    @classmethod
    def of(cls, shard: "tuple[int, int] | str | None") -> "Shard":
        """K may count from 0 or from 1, since N/N is the same shard as 0/N."""
        try:
            number, total = map(
                int, shard.split("/") if isinstance(shard, str) else shard or (0, 1)
            )
        except (TypeError, ValueError):
            number = total = -1
        if not 0 <= number <= total or total < 1:
            raise UsageError(f"a shard is K/N with K from 0 to N, such as 3/16, not {shard!r}.")
        return cls(number % total, total)


@contextmanager
def claim(
    store: Location, shard: Shard, attrs: Mapping[str, Any], sources: Mapping[str, str]
) -> Iterator[str]:
    """Gives the prefix for this run's archives. A remote store has no lock.

    `sources` maps names to fingerprints. One that an earlier run saw must be the same now.
    """
    check_writable(store)
    with nullcontext() if store.is_remote else closing(_lock_shard(store, shard)):
        with store_lock(store):
            names = list(walk(store, SUFFIX))
            _record(store, names, shard, decode_attrs(encode_attrs(attrs)), sources)
        runs = [-1]
        for match in filter(None, map(_ARCHIVE.fullmatch, names)):
            owner = Shard(int(match[1] or 0), int(match[2] or 1))
            runs.append(int(match[3]))
            if not store.is_remote and (owner == shard or owner.total != shard.total):
                _close_if_abandoned(store.join(match[0]))
        tag = f"{shard.number}of{shard.total}-" if shard.total > 1 else ""
        yield f"part-{tag}{max(runs) + 1:03d}"


@contextmanager
def store_lock(store: Location) -> Iterator[None]:
    """Makes the shards of one store take turns at its settings and its index."""
    lock = None
    while not store.is_remote and lock is None:
        try:
            lock = _lock(store, ".store.lock", "")
        except BusyError:
            time.sleep(0.05)
    with closing(lock) if lock else nullcontext():
        yield


def _lock(store: Location, name: str, busy: str) -> LockedFile:
    try:
        make_folder(store.path)
        return LockedFile(store.join(name), os.O_CREAT, busy)
    except OSError as error:
        raise storage_error(str(store), "write a store there", error) from None


def _lock_shard(store: Location, shard: Shard) -> LockedFile:
    what = f"shard {shard.number}/{shard.total} of this store" if shard.total > 1 else "this store"
    busy = f"another job is writing {what}. Wait for it to end, or give each job its own --shard."
    own = _lock(store, f".job-{shard.number}of{shard.total}.lock", busy)
    try:
        # Shards of different totals overlap.
        for match in filter(None, map(_LOCK.fullmatch, os.listdir(store.path))):
            if int(match[2]) != shard.total:
                _lock(store, match[0], busy).close()
    except BaseException:
        own.close()
        raise
    return own


def _record(
    store: Location,
    names: list[str],
    shard: Shard,
    attrs: dict[str, Any],
    sources: Mapping[str, str],
) -> None:
    earlier = read_settings(store)
    wanted = {"attrs": attrs, "sources": {**earlier.get("sources", {}), **sources}}
    if earlier and (names or shard.total > 1):
        _refuse_changes(store, earlier, attrs, sources)
    elif any(_has_ids(store.join(name)) for name in names):
        raise UsageError(
            f"{store}: it holds archives that no such job wrote. Choose another destination; "
            "`featstore.open` takes a list of stores."
        )
    else:
        wanted["sources"] = dict(sources)
    if wanted != earlier:
        write_settings(store, wanted)


def _refuse_changes(
    store: Location, earlier: dict[str, Any], attrs: dict[str, Any], sources: Mapping[str, str]
) -> None:
    before, known = earlier.get("attrs", {}), earlier.get("sources", {})
    changed = [
        f"{name} was {before.get(name)!r} and is now {attrs.get(name)!r}"
        for name in {**before, **attrs}
        if encode_attrs({"": before.get(name)}) != encode_attrs({"": attrs.get(name)})
        and before.get(name) != attrs.get(name)
    ]
    if changed:
        shown = "; ".join(changed[:3]) + f"; and {len(changed) - 3} more" * (len(changed) > 3)
        raise UsageError(
            f"{store}: it was made with other settings: {shown}. Repeat those settings to "
            "resume, or choose another destination."
        )
    if changed := [name for name, value in sources.items() if known.get(name, value) != value]:
        raise UsageError(
            f"{store}: its sources have changed since it was started ({changed[-1]}), so a rerun "
            "would mix old and new arrays. Choose another destination."
        )


def _has_ids(archive: Location) -> bool:
    with closing(open_source(archive)) as source:
        return not is_bare(source.start)


def _close_if_abandoned(archive: Location) -> None:
    with closing(open_source(archive)) as source:
        is_closed = bool(read_chain(source, source.size))
    # A killed parent's workers may take a moment to follow it.
    for tries_left in range(0 if is_closed else 100, 0, -1):
        try:
            close_abandoned(archive)
            return
        except BusyError:
            if tries_left == 1:
                raise
            time.sleep(0.05)
