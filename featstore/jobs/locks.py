"""The locks by which the jobs on one store keep out of each other's way."""

import os
import re
from contextlib import suppress
from itertools import count

from featstore.errors import BusyError
from featstore.jobs.shard import Shard
from featstore.storage.durability import LockedFile
from featstore.storage.location import Location
from featstore.storage.settings import lock_in, store_lock

_LOCK = re.compile(r"\.job-(\d+)of(\d+)\.lock")
_UPKEEP = Shard(0, 0)
_BUSY = (
    "another job is writing this store. Wait for it to end. Jobs can run side by side only if all "
    "have their own sources, or all have the same sources and their own --shard K/N."
)


class JobLock:
    """A job without shards takes the first free number of "K of 1", and so names of its own."""

    def __init__(self, store: Location, shard: Shard) -> None:
        self._store = store
        self.owner, self._file = _first_free(store) if shard.total == 1 else _exactly(store, shard)
        try:
            os.ftruncate(self._file.fd, 0)
            for other in self._others():
                if other.total != shard.total:  # Their shards overlap.
                    _lock(store, other).close()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._file.close()

    def announce(self, first_id: int) -> None:
        """Refuses to go on beside a job that began with the same id, and so is the same job."""
        mark = b"%016x" % first_id
        with store_lock(self._store):
            for other in self._others() if self.owner.total == 1 else ():
                with open(self._store.join(_name(other)).path, "rb") as file:
                    if file.read() == mark:
                        _lock(self._store, other).close()
            os.write(self._file.fd, mark)

    def idle_others(self) -> list[Shard]:
        """The other numbers that no living job has. That holds while the store is locked."""
        idle = []
        for other in self._others():
            if other.total == self.owner.total == 1:
                with suppress(BusyError):
                    _lock(self._store, other).close()
                    idle.append(other)
        return idle

    def _others(self) -> list[Shard]:
        found = filter(None, map(_LOCK.fullmatch, os.listdir(self._store.path)))
        return [one for m in found if (one := Shard(int(m[1]), int(m[2]))) != self.owner]


def lock_job(store: Location, shard: Shard) -> JobLock:
    with store_lock(store):  # Two that start at once would each see the other's passing locks.
        return JobLock(store, shard)


def lock_out_jobs(store: Location) -> JobLock:
    return lock_job(store, _UPKEEP)


def _first_free(store: Location) -> tuple[Shard, LockedFile]:
    for number in count():
        try:
            return _exactly(store, Shard(number, 1))
        except BusyError:
            continue
    raise AssertionError


def _exactly(store: Location, shard: Shard) -> tuple[Shard, LockedFile]:
    return shard, _lock(store, shard)


def _lock(store: Location, shard: Shard) -> LockedFile:
    what = f"shard {shard.number}/{shard.total} of this store" if shard.total > 1 else "this store"
    return lock_in(store, _name(shard), _BUSY.replace("this store", what))


def _name(shard: Shard) -> str:
    return f".job-{shard.number}of{shard.total}.lock"
