"""Trials in which writers are killed, run out of room, or race."""

import os
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import Any

import numpy as np

from featstore.archive.scan import Block, Scanner
from featstore.format.blocks import PACK
from featstore.format.row_ids import texts_of
from featstore.storage.access import open_source
from featstore.storage.location import Location
from trials.backends import Ours, Tally
from trials.processes import CONTEXT, child, limit_file_size


def kills(backend: Ours, folder: Path, count: int) -> Tally:
    """`kill -9` at random moments, each followed by a resume."""
    path, random, tally = folder / "killed.lca", np.random.default_rng(0), Tally()
    keys: dict[int, Any] = {}
    for _ in range(count):
        theirs, ours = CONTEXT.Pipe()
        start = max(keys, default=-1) + 1
        writer = child(_write_for_ever, backend, path, start, theirs)
        theirs.close()
        # Some kills come during the resume, and most after a few keys, however slow the machine.
        for _ in range(random.integers(7)):
            keys.update(ours.recv())
        time.sleep(random.uniform(0, 0.01))
        writer.kill()
        writer.join()
        with suppress(EOFError, BrokenPipeError), ours:
            while ours.poll():
                keys.update(ours.recv())
    with backend.writer(path, "a"):
        pass
    tally.update(backend.judge_written(path, keys))
    tally["lost"] = tally.pop("error", 0)
    if backend.is_ours:
        found = list(Scanner(open_source(Location(path)), deep=True))
        blocks = [block for block in found if isinstance(block, Block) and block.item]
        ids = [block.item.id for block in blocks if block.kind != PACK]
        ids += (id for block in blocks if block.kind == PACK for id in texts_of(block.item.ids))
        tally["twice"] = len(ids) - len(set(ids))
        tally["damaged"] = sum(not isinstance(item, Block) for item in found)
    return tally


def _write_for_ever(backend: Ours, path: Path, start: int, pipe: Connection) -> None:
    writer = backend.writer(path, "a")
    pipe.send({})
    for number in range(start, start + 10_000):
        if not backend.is_ours or str(number) not in writer:
            pipe.send({number: backend.write(writer, number)})


def no_room(backend: Ours, folder: Path, is_full_disk: bool) -> Tally:
    """`folder` is a small file system to fill, or else a file-size limit stands in for one."""
    path, ballast, keys = folder / "full.lca", folder / "ballast", {}
    failures = 0
    with backend.writer(path, "x") as writer:
        if is_full_disk:
            disk = os.statvfs(folder)
            ballast.write_bytes(bytes(disk.f_bavail * disk.f_frsize - 300_000))
        else:
            limit_file_size(300_000)
        try:
            for number in range(30):
                if number == 15:
                    ballast.unlink(missing_ok=True)
                    limit_file_size(None)
                try:
                    keys[number] = backend.write(writer, number)
                except OSError:
                    failures += 1
        finally:
            limit_file_size(None)
    assert failures and 29 in keys
    tally = backend.judge_written(path, keys)
    tally["lost"] = tally.pop("error", 0)
    path.unlink()
    return tally


def races(backend: Ours, folder: Path, count: int) -> Tally:
    """Two processes open one path at the same moment, and each writes if it is let in."""
    tally = Tally()
    for number in range(count):
        path, modes = folder / f"race-{number}.lca", ("xx", "aa", "ww", "xa", "aw")[number % 5]
        barrier, pipes = CONTEXT.Barrier(2), [CONTEXT.Pipe() for _ in modes]
        children = [
            child(_race, backend, path, mode, 10 * n, barrier, pipes[n][1])
            for n, mode in enumerate(modes)
        ]
        results = [ours.recv() for ours, _ in pipes]
        for racer in children:
            racer.join()
        tally["both admitted"] += all(results)
        tally["both refused"] += not any(results)
        for keys in results:
            tally.update(backend.judge_written(path, keys))
    tally["lost"] = tally.pop("error", 0)
    return tally


def _race(
    backend: Ours, path: Path, mode: str, start: int, barrier: Barrier, pipe: Connection
) -> None:
    keys, writer = {}, None
    barrier.wait()
    with suppress(backend.refusals):
        writer = backend.writer(path, mode)
    barrier.wait()
    if writer is not None:
        with writer:
            keys = {n: backend.write(writer, n) for n in range(start, start + 5)}
    pipe.send(keys)
