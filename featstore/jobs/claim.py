"""Takes a store for a job: its lock, its settings, and what earlier runs left behind."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from typing import Any, NamedTuple

from featstore.errors import UsageError
from featstore.format.header import is_bare
from featstore.format.text import decode_attrs, encode_attrs
from featstore.jobs.earlier_runs import EarlierRuns
from featstore.jobs.shard import Shard
from featstore.storage.access import backend_of, open_source
from featstore.storage.files import LockedFile
from featstore.storage.folders import check_writable, remove_folder, walk
from featstore.storage.location import Location
from featstore.storage.settings import (
    changes_in,
    lock_in,
    pack_settings,
    read_settings,
    store_lock,
    write_settings,
)
from featstore.store.members import SUFFIX

_LOCK = re.compile(r"\.job-(\d+)of(\d+)\.lock")
_SHARDS_FOLDER = ".shards"


class Claim(NamedTuple):
    prefix: str  # for this run's archives
    continued: Location | None  # an earlier run's archive, which this one should add to


@contextmanager
def claim(
    store: Location, shard: Shard, attrs: Mapping[str, Any], sources: Mapping[str, str]
) -> Iterator[Claim]:
    """A remote store has no lock.

    `sources` maps names to fingerprints. One that an earlier run saw must be the same now.
    """
    check_writable(store)
    attrs = decode_attrs(encode_attrs(attrs))
    pack_settings(store, {"attrs": attrs, "sources": sources})  # before anything is made
    with closing(_lock_shard(store, shard)) if backend_of(store).can_lock else nullcontext():
        with store_lock(store):
            names = list(walk(store, SUFFIX))
            _record(store, names, shard, attrs, sources)
        earlier = EarlierRuns(store, shard, names)
        earlier.tidy()
        yield Claim(earlier.next_prefix(), earlier.archive_to_continue())


def fields_file(store: Location) -> Location:
    """Where shards agree on the fields, before any of them has an archive to show."""
    return store.join(_SHARDS_FOLDER).join("fields.json")


def _lock_shard(store: Location, shard: Shard) -> LockedFile:
    what = f"shard {shard.number}/{shard.total} of this store" if shard.total > 1 else "this store"
    busy = (
        f"another job is writing {what}. Wait for it to end. To extract side by side, give each "
        "job the same sources and its own --shard K/N: a shard stores only its "
        "part of what it is given. For different sources, use different stores; `featstore.open` "
        "takes a list of them."
    )
    own = lock_in(store, f".job-{shard.number}of{shard.total}.lock", busy)
    try:
        # Shards of different totals overlap.
        for match in filter(None, map(_LOCK.fullmatch, os.listdir(store.path))):
            if int(match[2]) != shard.total:
                lock_in(store, match[0], busy).close()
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
        if backend_of(store).can_lock:  # Otherwise another shard may just have started.
            remove_folder(store.join(_SHARDS_FOLDER))
    if wanted != earlier:
        write_settings(store, wanted)


def _refuse_changes(
    store: Location, earlier: dict[str, Any], attrs: dict[str, Any], sources: Mapping[str, str]
) -> None:
    before, known = earlier.get("attrs", {}), earlier.get("sources", {})
    if shown := changes_in(before, attrs):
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
