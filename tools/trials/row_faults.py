"""Trials of packed rows: flipped bytes, killed writers, and a lack of room."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import featstore
from featstore.archive.scan import Block, Scanner
from featstore.format.layout import Array
from featstore.format.pack import PackDescriptor
from featstore.storage.access import open_source
from featstore.storage.location import Location
from trials.backends import Ours, Tally, array_for
from trials.sample_faults import Owner, Sample, is_same

_NAMES = "label", "text", "x"  # by slot


def packs_of(path: Path) -> list[PackDescriptor]:
    with closing(open_source(Location(path))) as source:
        items = (block.item for block in Scanner(source) if isinstance(block, Block))
        return [item for item in items if isinstance(item, PackDescriptor)]


class OurRows(Ours):
    """Each write is a `write_many`, which is often of several packs. Its first id is its number."""

    def writer(self, path: Path, mode: str) -> Any:
        return featstore.Writer(path, mode, codec="grid", tick_power=-5)

    def write(self, writer: Any, number: int) -> Any:
        return writer.write_many(*_batch(number))

    def judge_written(self, path: Path, keys: Mapping[int, Any]) -> Tally:
        """Reads every returned row by its id, and three of each write by their keys."""
        tally, store = Tally(), featstore.open(path)
        for number, own in keys.items():
            ids, rows = _batch(number)
            ends = 0, len(own) // 2, -1
            tally.update(self.judge_key(path, own[row], rows[row]) for row in ends)
            read = partial(store.read_batch, ids)
            tally[self.judge(lambda read=read: read()[0], rows)] += len(ids)
        return tally


def _batch(number: int) -> tuple[list[str], Array]:
    rows = array_for(number, 1 + 577 * (number + 1) % 2500, 64)
    return [f"{number}", *(f"{number}/{row}" for row in range(1, len(rows)))], rows


class Flips(NamedTuple):
    tally: Tally
    # The most rows that one flipped byte has cost `recover`, by what the byte is part of.
    costs: dict[str, int]


def flips(folder: Path, rows: int = 6, is_thorough: bool = True) -> Flips:
    """As `sample_faults.flips`, on two packs. After each fault, `recover` runs too.

    A byte of a slot must cost no other row, and `verify` must name its id and field.
    """
    path, new, keys = folder / "small.lca", folder / "new.lca", {}
    numbers = range(2 * rows)
    columns = {
        "x": array_for(0, 2 * rows, 8),
        "label": np.array(numbers) * 1000,
        "text": [f"naïve {n}" for n in numbers],
    }
    for mode, own in (("x", numbers[:rows]), ("a", numbers[rows:])):
        with featstore.Writer(
            path, mode, fields={"x": {"codec": "grid", "tick_power": -5}}
        ) as writer:
            ids = own if mode == "x" else list(map(str, own))
            part = {name: column[own.start : own.stop] for name, column in columns.items()}
            keys |= dict(zip(map(str, own), writer.write_many(ids, part), strict=True))
    samples = {
        str(n): {"x": columns["x"][n], "label": 1000 * n, "text": columns["text"][n]}
        for n in numbers
    }
    data, tally, costs = (
        path.read_bytes(),
        Tally(),
        dict.fromkeys(("slot", "descriptor", "other"), 0),
    )
    for at, (part, owner) in enumerate(_owners(path)):
        for mask in (1 << at % 8, 0xFF, None) if is_thorough else (1 << at % 8,):
            path.unlink()
            new.unlink(missing_ok=True)
            path.write_bytes(
                data[:at] + (bytes([data[at] ^ mask]) + data[at + 1 :] if mask else b"")
            )
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", featstore.FeatstoreWarning)
                for id, outcome in _reads(path, samples, keys):
                    is_spared = mask and part != "descriptor" and owner[0] not in (None, id)
                    tally["lost" if outcome == "error" and is_spared else outcome] += 1
                found = [(f.id, f.field) for f in featstore.verify(path).damaged]
                saved = featstore.recover(path, new).saved
            if mask:
                tally["unnamed"] += found != [owner] if part == "slot" else not found
                costs[part] = max(costs[part], len(samples) - saved)
            store = featstore.open(new)
            tally["lost"] += len(store) != saved
            tally.update("right" if is_same(store[id], samples[id]) else "wrong" for id in store)
    return Flips(tally, costs)


def _owners(path: Path) -> list[tuple[str, Owner]]:
    """For each byte, what it is part of, and the id and field if that is a slot."""
    owners: list[tuple[str, Owner]] = [("other", (None, None))] * path.stat().st_size
    first = 0
    for pack in packs_of(path):
        owners[pack.offset : pack.payload] = [("descriptor", (None, None))] * (
            pack.payload - pack.offset
        )
        slots = np.arange(pack.head.sizes.size).repeat(np.diff(pack.head.bounds())).tolist()
        owners[pack.payload : pack.payload + len(slots)] = [
            ("slot", (str(first + slot // len(_NAMES)), _NAMES[slot % len(_NAMES)]))
            for slot in slots
        ]
        first += pack.rows
    return owners


def _reads(
    path: Path, samples: dict[str, Sample], keys: dict[str, dict[str, str]]
) -> Iterator[tuple[str, str]]:
    for id, sample in samples.items():
        yield id, Ours().judge_key(path, keys[id]["x"], sample["x"])
    try:
        store = featstore.open(path)
    except featstore.FeatstoreError:
        yield from ((id, "error") for id in samples)
        return
    for id, sample in samples.items():
        try:
            yield id, "right" if is_same(store[id], sample) else "wrong"
        except featstore.FeatstoreError:
            yield id, "error"
    if not len(store):
        return
    batch = store.take(range(len(store)), on_error="skip")
    for id, values in zip(batch["ids"], batch["x"], strict=True):
        yield id, "right" if is_same(values, samples[id]["x"]) else "wrong"
