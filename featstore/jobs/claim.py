"""Takes a store for a job: its lock, its settings, and what earlier runs left behind."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple

from featstore.codecs.precision import SPEECH_TICK_POWER
from featstore.errors import UsageError
from featstore.format.blocks import is_bare
from featstore.format.text import decode_attrs, encode_attrs
from featstore.jobs.earlier_runs import LAST_RUN, EarlierRuns
from featstore.jobs.locks import JobLock, lock_job
from featstore.jobs.shard import Shard
from featstore.storage.access import backend_of, check_writable, open_source, remove_folder, walk
from featstore.storage.location import Location
from featstore.storage.settings import (
    changes_in,
    pack_settings,
    read_settings,
    store_lock,
    write_settings,
)
from featstore.store.members import SUFFIX
from featstore.store.shards import SHARDS_FOLDER

# Attributes that say how arrays were brought in and stored, not what they are.
OF_STORAGE = {
    "conversion", "codec", "tick_power", "relative_error", "chunk_frames", "time_axis", "fields",
    "hdf5",
}  # fmt: skip


class Terms(NamedTuple):
    """What a job records in a store, and must find unchanged there."""

    attrs: Mapping[str, Any]
    sources: Mapping[str, str]  # fingerprints by name
    is_guest: bool = False  # It adds to another job's store, so only shared attributes must agree.


Negotiate = Callable[[dict[str, Any], Terms], Terms]  # given the store's settings


class Claim(NamedTuple):
    prefix: str  # for this run's archives
    continued: Location | None  # an earlier run's archive, which this one should add to
    lock: JobLock | None  # A remote store has none.


@contextmanager
def claim(
    store: Location, shard: Shard, terms: Terms, negotiate: Negotiate | None = None
) -> Iterator[Claim]:
    check_writable(store)
    terms = terms._replace(attrs=decode_attrs(encode_attrs(terms.attrs)))
    pack_settings(store, {"attrs": terms.attrs, "sources": terms.sources})  # before any is made
    with ExitStack() as stack:
        lock = None
        if backend_of(store).can_lock:
            lock = stack.enter_context(closing(lock_job(store, shard)))
        owner = lock.owner if lock else shard
        with store_lock(store):
            names = list(walk(store, SUFFIX))
            _record(store, names, owner, terms, negotiate)
            for other in lock.idle_others() if lock else ():
                EarlierRuns(store, other, names).tidy()
        earlier = EarlierRuns(store, owner, names)
        earlier.tidy()
        yield Claim(earlier.next_prefix(), earlier.archive_to_continue(), lock)


def fields_file(store: Location) -> Location:
    """Where shards agree on the fields, before any of them has an archive to show."""
    return store.join(SHARDS_FOLDER).join("fields.json")


def agreed_settings(store: Location, earlier: dict[str, Any], terms: Terms) -> dict[str, Any]:
    """The store's settings with this job's added. Raises if they do not go together."""
    before, known = earlier.get("attrs", {}), earlier.get("sources", {})
    attrs = compared = dict(terms.attrs)
    before = _without_old_default_step(before, attrs)
    if terms.is_guest or ("conversion" in before and "conversion" not in attrs):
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


def _record(
    store: Location, names: list[str], owner: Shard, terms: Terms, negotiate: Negotiate | None
) -> None:
    earlier = read_settings(store)
    was_made_by_a_job = bool(earlier.keys() - {LAST_RUN})  # `compact` notes that in any store.
    if was_made_by_a_job and (names or owner != Shard()):
        wanted = agreed_settings(store, earlier, negotiate(earlier, terms) if negotiate else terms)
    elif any(_has_ids(store.join(name)) for name in names):
        raise UsageError(
            f"{store}: it holds archives that no such job wrote. Add --replace to write to it all "
            "the same, or choose another destination; `featstore.open` takes a list of stores."
        )
    else:
        wanted = earlier | {"attrs": terms.attrs, "sources": dict(terms.sources)}
        if backend_of(store).can_lock:  # Otherwise another shard may just have started.
            remove_folder(store.join(SHARDS_FOLDER))
    if wanted != earlier:
        write_settings(store, wanted)


def _has_ids(archive: Location) -> bool:
    with closing(open_source(archive)) as source:
        return not is_bare(source.start)
