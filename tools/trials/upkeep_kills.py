"""Kills `remove`, `--replace` and `compact` at random moments, while a reader reads."""

import os
import signal
import time
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import featstore
from featstore.jobs.report import log

IDS = [f"id{number}" for number in range(300)]
Versions = dict[str, int]


def kills(folder: Path, count: int) -> Counter[str]:
    """Counts reads by outcome. Only "right" and "error" are harmless."""
    store, random, tally = folder / "store", np.random.default_rng(0), Counter[str]()
    old, seconds, killed, step = dict.fromkeys(IDS, 0), dict.fromkeys(range(3), 0.05), 0, 0
    _put(store, old)
    while killed < count:
        step += 1
        chosen = random.choice(IDS, 40, replace=False).tolist()
        change, new = [
            (partial(featstore.remove, store, chosen), {i: old[i] for i in old if i not in chosen}),
            (partial(_put, store, dict.fromkeys(chosen, step)), old | dict.fromkeys(chosen, step)),
            (partial(featstore.compact, store), old),
        ][step % 3]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            reader = featstore.open(store, handles=featstore.HandleCache(reopen_every=1))
            look = partial(_look, reader, store, old, new, tally)
            is_killed = _run_and_kill(change, random.uniform(0, seconds[step % 3]), look)
            look()
            killed += is_killed
            seconds[step % 3] *= 1.15 if is_killed else 0.6  # So kills reach the last steps too.
            _quietly(change)
        tally["right" if _versions(featstore.open(store)) == new else "unfinished"] += 1
        tally["damaged"] += len(featstore.verify(store).damaged)
        old = new
    return +tally


def _put(store: Path, versions: Versions) -> None:
    def rows(batch: list[int]) -> np.ndarray:
        return np.repeat(batch, 8).reshape(-1, 8)

    size = 64 if len(versions) > 40 or min(versions.values()) % 2 else 1  # packs, or records
    featstore.extract(versions, rows, store, 0, batch_size=size, archive_bytes=2000, replace=True)


def _versions(store: featstore.Store) -> Versions:
    batch = store.take(range(len(store)))
    return dict(zip(batch.ids, batch.features[:, 0].tolist(), strict=True))


def _look(
    reader: featstore.Store, store: Path, old: Versions, new: Versions, tally: Counter[str]
) -> None:
    for is_fresh in (True, False):
        try:
            found = _versions(featstore.open(store) if is_fresh else reader)
        except featstore.FeatstoreError:
            tally["failed to open" if is_fresh else "error"] += 1
            continue
        is_right = all(found.get(id) in (old.get(id), new.get(id)) for id in IDS)
        tally["right" if is_right else "wrong"] += 1


def _quietly(change: Callable[[], object]) -> None:
    log.disabled = True
    try:
        change()
    finally:
        log.disabled = False


def _run_and_kill(change: Callable[[], object], seconds: float, look: Callable[[], None]) -> bool:
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        signal.setitimer(signal.ITIMER_REAL, seconds + 1e-4)
        try:
            _quietly(change)
            os._exit(0)
        finally:
            os._exit(1)
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        look()
        time.sleep(0.001)
    assert os.WIFSIGNALED(ended[1]) or not ended[1]
    return os.WIFSIGNALED(ended[1])
