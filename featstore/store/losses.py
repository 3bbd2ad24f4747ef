"""Finds losses: compares what a store's index and record of shards promise with what is there."""

import os
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import dropwhile
from pathlib import PurePosixPath

import numpy as np

from featstore.archive.listing import Listing, check_is_archive, list_archive, read_chain
from featstore.archive.moves import is_in_record, was_compacted
from featstore.archive.packs import readable_ids
from featstore.archive.replacements import Event, Note, index_header, read_note
from featstore.errors import (
    AccessError,
    CorruptError,
    MissingFileError,
    StaleIndexError,
    quoted,
    warn,
)
from featstore.format.blocks import HEADER_SIZE, LEAD_SIZE, REMOVALS, is_bare, parse_lead
from featstore.format.layout import Array
from featstore.lazy import cached_property
from featstore.storage.access import exists, may_list, open_source, statuses
from featstore.storage.durability import is_locked
from featstore.storage.location import Location
from featstore.storage.settings import INDEX_NAME
from featstore.storage.source import Source
from featstore.store.index.format import TRACKS_LOSSES, UNFINISHED_SHARDS, Member, spans_of
from featstore.store.index.reader import StoreIndex
from featstore.store.members import (
    FinishedShards,
    Scope,
    finished_shards,
    has_listed_end,
    stored_index,
    stores_inside,
    unfinished_shards,
)

_TRIES = 8
_SHOWN_SHARDS = 8
_LOCKING_SECONDS = 0.25


@dataclass(frozen=True)
class Loss:
    """An archive that is not what its store's index says, a damaged index, or unfinished shards."""

    root: Location  # of the store
    name: str | None  # of the file, and None for shards
    cause: str
    advice: str  # It names the command that fixes the loss.
    # False for shards, and if the index is damaged or from an older release. Readers only warn.
    is_refused: bool = False
    # False if an older release may have replaced the archive on purpose. It fails no command then.
    is_damage: bool = True
    is_refillable: bool = False  # whether running a job again can mend it
    # The positions, in the stored index, of the ids that no archive has now.
    positions: Array = field(default_factory=lambda: np.empty(0, np.int64))

    @property
    def message(self) -> str:
        return f"{self.cause} {self.advice}"

    @property
    def is_of_index(self) -> bool:
        return self.name == INDEX_NAME

    @property
    def place(self) -> Location:
        return self.root.join(self.name) if self.name else self.root


def find_losses(scope: Scope, is_thorough: bool = False) -> list[Loss]:
    """Returns the losses in each folder that the scope names, and in the stores inside those.

    `is_thorough` also opens the archives that look unchanged, to find ids that can be reached only
    through the stored index.
    """
    roots: list[Location] = []
    for folder in scope.named_folders:
        roots += [*(stores_inside(folder) if folder.is_local else []), folder]
    records = cache(lambda: finished_shards(roots))
    found: dict[str, Loss] = {}
    for root in roots:
        for loss in _confirmed_losses(root, is_thorough, records):
            found.setdefault(loss.place.key, loss)
    return list(found.values())


def refuse_losses(losses: Iterable[Loss]) -> None:
    """Raises for a certain loss, and otherwise warns of the others."""
    losses = list(losses)
    if refused := [loss for loss in losses if loss.is_refused]:
        more = f" `featstore verify` lists {len(refused) - 1:,} more." if refused[1:] else ""
        raise CorruptError(refused[0].message + more)
    for loss in losses:
        warn(loss.message)


def unclosed_warnings(scope: Scope, members: Iterable[Member]) -> Iterator[str]:
    """Warns of unclosed archives, the only sign of a cut copy in a store without an index."""
    unclosed = [one for one in members if one.checksum is None and one.size != HEADER_SIZE]
    index = stored_index(scope.root) if unclosed and not scope.files else None
    listed = {(one.name, one.size) for one in index.members} if index else set()
    for member in (one for one in unclosed if (one.name, one.size) not in listed):
        archive = scope.locate(member.name)
        with suppress(MissingFileError):
            if _is_abandoned(archive):
                yield (
                    f"{archive} was never closed, so arrays may be missing: its writer was killed, "
                    "or a copy was cut short. Finish the job or the copy. If the archive is "
                    "complete, run `featstore index` on its folder."
                )


def _is_abandoned(archive: Location) -> bool:
    """Returns whether the archive is unclosed, and has no writer."""
    is_local = archive.is_local
    if is_local and is_locked(archive):
        return False
    with closing(open_source(archive)) as source:
        listing = _listing(source)  # Damage has had its own warning.
        if is_bare(source.start) or listing.is_closed or listing.damage or listing.is_cache:
            return False
        if _ends_in_torn_removal(source, listing):
            return False
    if not is_local:
        return True
    if not source.size:  # A writer creates its file a moment before it locks it.
        age = time.time() - statuses([archive])[0].mtime_ns / 1e9
        time.sleep(max(_LOCKING_SECONDS - abs(age), 0))
    # A writer may have started since the first test, and may even have finished.
    return not is_locked(archive) and statuses([archive])[0].size == source.size


def _ends_in_torn_removal(source: Source, listing: Listing) -> bool:
    """Returns whether the archive was closed, and then a command was killed while changing it."""
    lead = parse_lead(listing.end, source.read(listing.end, LEAD_SIZE))
    return lead is not None and lead.kind in REMOVALS and not listing.unindexed


def is_closed(archive: Location) -> bool:
    """Returns whether the archive's header and its final chain of indexes are intact."""
    with closing(open_source(archive)) as source, suppress(CorruptError):
        check_is_archive(source)
        return bool(read_chain(source, source.size))
    return False


def _confirmed_losses(root: Location, is_thorough: bool, finished: FinishedShards) -> list[Loss]:
    """Returns the losses that two comparisons in a row find, under the same index.

    The index and the archives cannot be read at one instant, and `compact` may change both.
    """
    previous, losses = None, []
    for _ in range(_TRIES):
        with suppress(MissingFileError):  # An archive was deleted after it was listed.
            index = stored_index(root)
            now = _archives_now(root, index)
            if index is None:
                return _damaged_index(root) + _unfinished(root, None, now, finished)
            losses = list(_Comparison(root, index, now, is_thorough).losses())
            state = index.header, [loss.name for loss in losses]
            if not losses or (state == previous and state[0] == index_header(root)):
                return losses + _unfinished(root, index, now, finished)
            previous = state
    return losses


def _damaged_index(root: Location) -> list[Loss]:
    """Tells a damaged index from none, for a store whose index could not be opened."""
    with suppress(AccessError):  # Some servers answer 403 for a missing file.
        # The first index may have been written since the last attempt.
        if exists(file := root.join(INDEX_NAME)) and stored_index(root) is None:
            cause = f"{file} is damaged or cannot be read, so a lost archive would go unnoticed."
            advice = (
                f"Restore it, or check that all archives are here and run `featstore index {root}`."
            )
            return [Loss(root, INDEX_NAME, cause, advice, is_damage=False)]
    return []


def _archives_now(root: Location, index: StoreIndex | None) -> list[Member]:
    if may_list(root):
        return Scope(root).members()
    now = []
    for member in index.members if index else ():
        with suppress(MissingFileError):
            (status,) = statuses([root.join(member.name)])
            now.append(Member(member.name, status.size, status.mtime_ns))
    return now


def _unfinished(
    root: Location, index: StoreIndex | None, now: list[Member], finished: FinishedShards
) -> list[Loss]:
    if not may_list(root):
        shards = ["some shards"] if index and index.flags & UNFINISHED_SHARDS else []
    elif shards := unfinished_shards(root, [member.name for member in now], finished):
        shards[0] = f"the shard(s) {shards[0]}"
    if not shards:
        return []
    rest = f" and {len(shards) - _SHOWN_SHARDS:,} more" if shards[_SHOWN_SHARDS:] else ""
    named = ", ".join(shards[:_SHOWN_SHARDS]) + rest
    advice = (
        "Run the job with each missing --shard, or give them up with "
        f"`featstore index {root} --accept-loss`."
    )
    return [Loss(root, None, f"{root} is incomplete: {named} of its job did not finish.", advice)]


class _Comparison:
    """Compares an index with the archives by id, so renaming or rewriting an archive is no loss."""

    def __init__(
        self, root: Location, index: StoreIndex, now: list[Member], is_thorough: bool
    ) -> None:
        self._root, self._index = root, index
        self._now = {member.name: member for member in now}
        self._listed = {member.name: member for member in index.members}
        self._spans = spans_of(index.members)
        unchanged = Scope(root).closed_and_unchanged(index.members, now)
        self._unchanged = {n for n in unchanged if not is_thorough or is_closed(root.join(n))}

    def losses(self) -> Iterator[Loss]:
        for listed in filter(self._is_suspect, self._index.members):
            try:
                loss = self._loss_of(listed)
            except StaleIndexError:  # The index is damaged too, so only sizes can be compared.
                now = self._now.get(listed.name)
                is_less = now is None or now.size < listed.size
                loss = self._described(listed, "arrays may be missing") if is_less else None
            if loss:
                yield loss
        yield from map(self._returned, filter(self._has_returned, self._now))

    def _has_returned(self, name: str) -> bool:
        """Returns whether this is an archive that `compact` deleted, and no writer made anew."""
        if name in self._listed or not was_compacted(archive := self._root.join(name)):
            return False
        if self._is_in_linked_store(name) or self._note(name, "dropped") is not None:
            return False
        return self._note(name, "replaced") is None and is_in_record(archive)

    def _returned(self, name: str) -> Loss:
        cause = (
            f"{self._root.join(name)} is back after `featstore compact` deleted it, with arrays "
            "that were removed, replaced or moved."
        )
        advice = (
            "Delete the file. If you want those arrays back, run "
            f"`featstore index {self._root} --accept-loss`."
        )
        return Loss(self._root, name, cause, advice, is_refused=True)

    def _is_in_linked_store(self, name: str) -> bool:
        """Changes to a linked store leave no note here, so only its own index can judge it."""
        if not self._root.is_local:
            return False
        folders = (self._root.join(str(at)) for at in reversed(PurePosixPath(name).parents[:-1]))
        linked = dropwhile(lambda folder: not os.path.islink(folder.path), folders)
        return any(exists(folder.join(INDEX_NAME)) for folder in linked)

    def _note(self, name: str, event: Event) -> Note | None:
        return read_note(self._root, self._index.header, name, event)

    def _is_suspect(self, listed: Member) -> bool:
        name = listed.name
        if name in self._unchanged or self._is_in_linked_store(name):
            return False
        if self._note(name, "dropped") is not None:
            return False
        if name not in self._now:
            return listed.arrays > 0
        if listed.checksum is not None and self._now[name].size > listed.size:
            with closing(open_source(self._root.join(name))) as source:
                if has_listed_end(source, listed):
                    return False  # It has only grown.
        if (note := self._note(name, "replaced")) is None:
            return True
        if note.checksum is None:  # The writer has not closed the new archive.
            return False
        with closing(open_source(self._root.join(name))) as source:
            return not has_listed_end(source, Member(name, note.size, checksum=note.checksum))

    def _loss_of(self, listed: Member) -> Loss | None:
        span, now, is_cut = self._spans[listed.name], self._now.get(listed.name), False
        if now:
            with closing(open_source(self._root.join(now.name))) as source:
                listing = _listing(source)
                if id := self._revived_id(listed, source, listing):
                    return self._described(listed, f"earlier arrays are back, such as {quoted(id)}")
            note = self._note(now.name, "replaced") or Note(listed.size, listed.checksum)
            is_shorter = note.checksum is not None and now.size < note.size
            is_cut = is_shorter and not listing.is_closed and any(listing.entries())
        if len(missing := span.start + np.flatnonzero(~self._is_present[span.start : span.stop])):
            (first,) = self._index.ids_at(missing[:1])
            effect = f"the store lacks {len(missing):,} of its ids, such as {quoted(first)}"
            return self._described(listed, effect, missing)
        return self._described(listed, "its end is missing", missing) if is_cut else None

    def _revived_id(self, listed: Member, source: Source, listing: Listing) -> str | None:
        """Returns an id whose removed or overwritten array has come back, if there is one."""
        span, mtime_ns = self._spans[listed.name], self._now[listed.name].mtime_ns
        # A file with other arrays may be an update, so only its time shows that it is older.
        is_older = self._root.is_local and mtime_ns < listed.mtime_ns and not listing.pending
        had_removals = listed.has_removals and (
            listed.checksum is not None or not listing.has_removals
        )
        if is_older or had_removals:
            self._index.check_all()
            for ids in readable_ids(source, listing.entries()):
                for at in np.flatnonzero(~_in(span, self._positions(ids))):
                    return ids[int(at)]
        if not is_older:
            return None
        known = {entry.checksum for entry in self._index.listed(span)}
        return next((entry.id for entry in listing.entries() if entry.checksum not in known), None)

    @cached_property
    def _is_present(self) -> Array:
        """A mask of the indexed ids that a changed archive has, or that were removed since.

        An id that another indexed archive hides does not count, as it may have been replaced long
        ago.
        """
        is_present = np.zeros(self._index.count, bool)
        for name in self._now.keys() - self._unchanged:
            with closing(open_source(self._root.join(name))) as source:
                listing = _listing(source)
                removed = [*listing.hidden, *listing.pending]
                listing.hide(source, listing.pending)
                self._index.check_all()
                for entries, span in (
                    (listing.entries(), range(self._index.count)),
                    (removed, self._spans.get(name, range(self._index.count))),
                ):
                    for positions in map(self._positions, readable_ids(source, entries)):
                        is_present[positions[_in(span, positions)]] = True
        return is_present

    def _positions(self, ids: list[str]) -> Array:
        """Returns each id's position in the index, or -1."""
        return np.array(self._index.find(ids), np.int64)

    def _described(self, listed: Member, effect: str, missing: Array | None = None) -> Loss:
        """Describes a loss. A job can fix it only if the `missing` positions are known."""
        root, now = self._root, self._now.get(listed.name)
        if now is None:
            state = "is gone"
        elif now.size < listed.size:
            state = "is shorter than when the store was indexed"
        else:
            state = "is damaged, or is not the file that was indexed"
        rerun = "" if missing is None else ", or run the job that wrote it again"
        cause = f"{root.join(listed.name)} {state}, so {effect}."
        advice = (
            f"Restore the file{rerun}. To go on with what is left, run `featstore index {root} "
            "--accept-loss`, or read it with `featstore.open(..., allow_missing=True)`."
        )
        is_refused = bool(self._index.flags & TRACKS_LOSSES)
        is_damage = is_refused or now is None or not is_closed(root.join(listed.name))
        loss = Loss(root, listed.name, cause, advice, is_refused, is_damage)
        return loss if missing is None else replace(loss, is_refillable=True, positions=missing)


def _listing(source: Source) -> Listing:
    with suppress(CorruptError):  # Nothing can be read by id from such a file.
        listing = list_archive(source)
        deque(listing.blocks(), 0)  # Each block is parsed only when it is taken.
        return listing
    return Listing(str(source.location), 0)


def _in(span: range, positions: Array) -> Array:
    is_inside: Array = (positions >= span.start) & (positions < span.stop)
    return is_inside
