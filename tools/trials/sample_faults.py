"""Trials of archives of samples: flipped bytes, killed writers, and a lack of room."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import featstore
from featstore.archive.listing import list_archive
from featstore.format.sample import parse_sample_key
from featstore.storage.access import open_source
from featstore.storage.location import Location
from trials.backends import Ours, Tally, array_for

Sample = dict[str, Any]
Owner = tuple[str | None, str | None]  # an id and a field
SETTINGS = {"mel": {"codec": "lilcom", "tick_power": -5}, "codes": {"chunk_frames": 4}}


def sample_for(number: int, frames: int = 0, bins: int = 80) -> Sample:
    """Repeatable. Every other one has text too long for a cell."""
    mel = array_for(number, frames, bins)
    return {
        "mel": mel,
        "codes": np.arange(len(mel) // 2 + 1) * 7 + number,
        "text": f"naïve {number} " * (1 + 80 * (number % 2)),
        "label": 1000 * number - 1,
        "weight": np.float32(number / 3),
        "raw": bytes([255, number % 256]),
    }


def is_same(got: Any, expected: Any) -> bool:
    if isinstance(expected, Mapping):
        return list(got) == list(expected) and all(is_same(got[n], expected[n]) for n in expected)
    if isinstance(expected, np.ndarray | np.generic):
        return bool(got.dtype == expected.dtype and np.array_equal(got, expected))
    return type(got) is type(expected) and bool(got == expected)


def owners_of_bytes(path: Path) -> list[Owner]:
    """For each byte of an intact archive."""
    with closing(open_source(Location(path))) as source:
        listing = list_archive(source)
    names = {field.slot: field.name for field in listing.fields}
    owners: list[Owner] = [(None, None)] * path.stat().st_size
    for entry in listing.entries():
        at, slots = parse_sample_key(entry.key)
        owners[at : slots[0].offset] = [(entry.id, None)] * (slots[0].offset - at)
        for slot in slots:
            size = slot.end - slot.offset
            owners[slot.offset : slot.end] = [(entry.id, names[slot.number])] * size
    return owners


class OurSamples(Ours):
    """Writes samples where the trials of crashes would write arrays."""

    def writer(self, path: Path, mode: str) -> Any:
        return featstore.Writer(path, mode, fields=SETTINGS)

    def write(self, writer: Any, number: int) -> Any:
        return writer.write(f"{number}", sample_for(number))

    def judge_written(self, path: Path, keys: Mapping[int, Any]) -> Tally:
        """Reads every returned key, and every sample that is listed, returned or not."""
        tally, store = Tally(), featstore.open(path)
        for number, by_field in keys.items():
            sample = sample_for(number)
            tally.update(self.judge_key(path, by_field[n], sample[n]) for n in ("mel", "codes"))
            tally["error"] += str(number) not in store
        for id in store:
            try:
                tally["right" if is_same(store[id], sample_for(int(id))) else "wrong"] += 1
            except featstore.FeatstoreError:
                tally["partial"] += 1
        return tally


def flips(folder: Path, count: int = 3, is_thorough: bool = True) -> Tally:
    """Flips a bit of each byte in turn. If thorough, also all its bits, and cuts the file there.

    An error must name the sample and the field that own the byte, and so must `verify`.
    """
    path, keys = folder / "small.lca", {}
    samples = {f"s{n}": sample_for(n, 9 + n, 2) for n in range(count)}
    for mode, ids in (("x", list(samples)[:-1]), ("a", list(samples)[-1:])):
        with OurSamples().writer(path, mode) as writer:
            keys |= {id: writer.write(id, samples[id]) for id in ids}
    data, tally = path.read_bytes(), Tally()
    for at, owner in enumerate(owners_of_bytes(path)):
        for mask in (1 << at % 8, 0xFF, None) if is_thorough else (1 << at % 8,):
            path.unlink()
            path.write_bytes(
                data[:at] + (bytes([data[at] ^ mask]) + data[at + 1 :] if mask else b"")
            )
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", featstore.FeatstoreWarning)
                tally.update(_read_every_way(path, samples, keys, owner if mask else (None, None)))
            if mask:
                found = [(f.id, f.field) for f in featstore.verify(path).damaged]
                tally["unnamed"] += found != [owner]
    return tally


def _read_every_way(
    path: Path, samples: dict[str, Sample], keys: dict[str, dict[str, str]], owner: Owner
) -> Iterator[str]:
    def judge(
        read: Callable[[], Any], expected: Any, parts: list[Owner], names: bool = True
    ) -> str:
        try:
            return "right" if is_same(read(), expected) else "wrong"
        except featstore.FeatstoreError as error:
            if owner[0] and owner not in parts:
                return "lost"  # The damage is in bytes that this read has no use for.
            is_named = all(repr(name) in str(error) for name in owner if name)
            return "error" if is_named or not names else "unnamed"

    for id, by_field in keys.items():
        for name, key in by_field.items():
            read = partial(featstore.Reader(path).read, key)
            yield judge(read, samples[id][name], [(id, name)], names=False)
    try:
        store = featstore.open(path)
    except featstore.FeatstoreError:
        yield "lost" if owner[0] else "error"
        return
    everything = [(id, name) for id, sample in samples.items() for name in (None, *sample)]
    for id, sample in samples.items():
        yield judge(partial(store.read, id), sample, [part for part in everything if part[0] == id])
        for name, value in sample.items():
            yield judge(partial(store.read, id, fields=[name]), {name: value}, [(id, name)])
        read_slice = lambda id=id: store.field("codes").read(id, 1, 5)  # noqa: E731
        yield judge(read_slice, sample["codes"][1:5], [(id, "codes")])
    yield judge(lambda: unbatched(store.read_batch(list(samples))), samples, everything)


def unbatched(batch: Mapping[str, Any]) -> dict[str, Sample]:
    names = [name for name in batch if name != "ids" and not name.endswith("_lengths")]

    def value(name: str, row: int) -> Any:
        if (lengths := batch.get(f"{name}_lengths")) is not None:
            return batch[name][row, : lengths[row]]
        found = batch[name][row]
        return found.item() if isinstance(found, np.int64 | np.float64 | np.bool_) else found

    return {id: {name: value(name, row) for name in names} for row, id in enumerate(batch["ids"])}
