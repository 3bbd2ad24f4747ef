"""Trials in which a finished archive is damaged."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import featstore
from featstore.format.record import parse_key
from trials.backends import Ours, Tally, array_for


def flips_and_truncations(backend: Ours, folder: Path) -> Tally:
    """Each byte of a small archive gets a bit flipped, then all of them; then it is the end."""
    path, arrays = (
        folder / "small.lca",
        [array_for(0, 20, 8), array_for(1, 503, 1), array_for(2, 9, 3)],
    )
    keys = []
    for mode, numbers in (("x", (0, 1)), ("a", (2,))):
        with backend.writer(path, mode) as writer:
            keys += [writer.write(str(n), arrays[n].copy()) for n in numbers]
    tally = Tally()
    for data in _variants(path.read_bytes()):
        path.unlink()
        path.write_bytes(data)
        tally.update(backend.judge_key(path, k, a) for k, a in zip(keys, arrays, strict=True))
        if backend.is_ours:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", featstore.FeatstoreWarning)
                for number, array in enumerate(arrays):
                    tally[backend.judge(lambda n=number: featstore.open(path)[str(n)], array)] += 1
    return tally


def _variants(data: bytes) -> Iterator[bytes]:
    for at, byte in enumerate(data):
        for mask in (1 << at % 8, 0xFF):
            yield data[:at] + bytes([byte ^ mask]) + data[at + 1 :]
        yield data[:at]


def zeroed_blocks(backend: Ours, folder: Path, trials: int) -> Tally:
    """Zeroes 4 KiB blocks, or 8 bytes of the header, a descriptor or the index; then recovers."""
    path, new = folder / "zeroed.lca", folder / "recovered.lca"
    arrays = [array_for(n, 5 + 37 * n % 700, 13) for n in range(40)]
    with backend.writer(path, "x") as writer:
        keys = [writer.write(str(n), array.copy()) for n, array in enumerate(arrays)]
    data, bounds = path.read_bytes(), [parse_key(key) for key in keys]
    starts = [16 if backend.is_ours else 0, *(b[-1] for b in bounds)]
    random, tally = np.random.default_rng(0), Tally()
    for trial in range(trials):
        holes = [(4096 * at, 4096) for at in random.integers(len(data) // 4096 + 1, size=trial % 4)]
        small = (
            0,
            8,
            random.choice(starts[:-1]) + random.integers(60),
            len(data) - 30,
            len(data) - 8,
        )
        holes.append((small[trial % 5], 8))
        damaged = np.frombuffer(data, np.uint8).copy()
        for at, size in holes:
            damaged[at : at + size] = 0
        is_changed = damaged != np.frombuffer(data, np.uint8)
        path.unlink()
        path.write_bytes(damaged.tobytes())
        new.unlink(missing_ok=True)
        if backend.is_ours:
            featstore.recover(path, new)
        for number, array in enumerate(arrays):
            outcome = backend.judge_key(new if new.exists() else path, keys[number], array)
            is_touched = is_changed[starts[number] : starts[number + 1]].any()
            tally["lost" if outcome == "error" and not is_touched else outcome] += 1
    return tally
