"""One round of the fuzzer for archives of samples, by the rules of `fuzz_archive`."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ml_dtypes
import numpy as np
from numpy.random import Generator

import featstore
from featstore.archive.scan import Block, Scanner
from featstore.codecs.chunks import find_codec
from featstore.format import record
from featstore.format.archive_index import Entries, Link, fields_of_index, pack_index, parse_index
from featstore.format.sample import SampleDescriptor
from featstore.storage.access import open_source
from featstore.storage.location import Location
from trials.chunks import mutate, random_frame_shape, random_values
from trials.fuzz_archive import (
    KINDS,
    attempt,
    forge_checked,
    forge_index,
    forge_record,
    verify_and_recover,
)
from trials.python_plans import planning_in_python
from trials.references import check_key_against_spec
from trials.sample_faults import Sample, is_same, unbatched

_NUMBERS = [int, float, bool, np.float32, np.int16, ml_dtypes.bfloat16]


def fuzz_samples(seed: int, folder: Path) -> int:
    """Gives the number of files tried."""
    rng, path = np.random.default_rng(seed), folder / "fuzzed.lca"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        samples, keys = _write(rng, path)
        data = path.read_bytes()
        blocks = [b for b in Scanner(open_source(Location(path))) if isinstance(b, Block)]
        for _ in range(8):
            is_forged = rng.random() < 0.7
            changed = _forge(rng, data, blocks) if is_forged else mutate(rng, data)
            if rng.random() < 0.1:  # Its start is lost, and it was never closed.
                changed = bytes(blocks[2].offset) + changed[blocks[2].offset : blocks[5].offset]
            path.unlink()
            path.write_bytes(changed)
            _exercise(rng, path, samples, keys, is_forged)
    return 8


def _write(rng: Generator, path: Path) -> tuple[dict[str, Sample], dict[str, dict[str, str]]]:
    kinds = {name: KINDS[rng.integers(len(KINDS))] for name in "zb"[: rng.integers(3)]}
    shapes = {name: random_frame_shape(rng)[:2] for name in kinds}
    settings = {
        name: options | {"chunk_frames": rng.choice([2, 9, 500])}
        for name, (_, options) in kinds.items()
    }
    for options in settings.values():
        if options.get("codec") == "grid":
            options["tick_power"] = -5
    number, samples, keys = _NUMBERS[rng.integers(len(_NUMBERS))], {}, {}
    path.unlink(missing_ok=True)
    for session in range(2):
        with featstore.Writer(path, "a", fields=settings) as writer:
            for id in (f"{session}/{n}" for n in range(3)):
                samples[id] = {
                    name: np.rint(random_values(rng, shapes[name], -8)).astype(dtype)
                    for name, (dtype, _) in kinds.items()
                }
                samples[id] |= {
                    "text": "aé€"[: rng.integers(4)] * rng.choice([1, 9, 600]),
                    "n": number(float(rng.integers(-300, 300))),
                    "raw": rng.bytes(rng.choice([0, 5, 700])),
                }
                with patch.object(record, "_PART_BYTES", int(rng.choice([500, 2**30]))):
                    keys[id] = writer.write(id, samples[id], attrs={"a": [1]})
                for name in (name for name in kinds if "relative_error" in settings[name]):
                    samples[id][name] = featstore.Reader(path).read(keys[id][name])
    return samples, keys


def _forge(rng: Generator, data: bytes, blocks: list[Block]) -> bytes:
    if rng.random() < 0.15:
        return _forge_entry(rng, data, blocks[-1])
    block = blocks[rng.integers(len(blocks))]
    if not isinstance(sample := block.item, SampleDescriptor):
        return forge_index(rng, data, block)
    if rng.random() < 0.2:
        label_end = sample.slots[0].offset - 4
        return forge_checked(rng, data, block.offset, block.offset + 16, label_end)
    slot = sample.slots[rng.integers(len(sample.slots))]
    if not slot.is_cell:
        locator = record.parse_locator(slot.bounds[0], data[: slot.bounds[0]], find_codec)
        return forge_record(rng, data, slot.bounds[0], locator)
    return forge_checked(rng, data, slot.offset, slot.offset, slot.end - 4, sample.seal)


def _forge_entry(rng: Generator, data: bytes, index: Block) -> bytes:
    """Keeps a sample key to its own characters, so that it gets past the first test."""
    entries = list(parse_index(data[index.offset :]).each())
    key = entries[0].key
    for _ in range(rng.integers(1, 3)):
        at = int(rng.integers(len(key)))
        new = rng.choice([*"0123456789,;", "", ";5", "9" * 14])
        key = key[:at] + str(new) + key[at + rng.integers(2) :]
    entries[0] = entries[0]._replace(key=key)
    fields = fields_of_index(data[index.offset :])
    return data[: index.offset] + pack_index(index.offset, Link(), Entries.of(entries), fields)


def _exercise(
    rng: Generator,
    path: Path,
    samples: dict[str, Sample],
    keys: dict[str, dict[str, str]],
    is_forged: bool,
) -> None:
    def check(read: Callable[[], Any], expected: Any) -> None:
        got = _both_ways(read)
        assert is_forged or got is None or is_same(got, expected)

    reader, store = featstore.Reader(path), attempt(lambda: featstore.open(path))
    for id, sample in samples.items():
        start, stop = (int(n) if rng.random() < 0.4 else None for n in rng.integers(-80, 80, 2))
        for name, checked in keys[id].items():
            # A key's check would keep forged bytes from the decoders.
            key = checked.partition("@")[0] if is_forged else checked
            check_key_against_spec(path, key)
            check(partial(reader.read, key, start, stop), sample[name][start:stop])
            if store is not None and name in store.fields:
                check(partial(store.field(name).read, id, start, stop), sample[name][start:stop])
        if store is not None:
            name = str(rng.choice(list(sample)))
            check(partial(store.read, id), sample)
            check(partial(store.read, id, fields=[name]), {name: sample[name]})
            attempt(partial(store.info, id))
    if store is not None:
        ids, threads = [*samples][rng.integers(6) :], int(rng.integers(1, 4))
        batch = _both_ways(lambda: store.read_batch(ids, threads=threads))
        assert is_forged or not batch or is_same(unbatched(batch), {id: samples[id] for id in ids})
        attempt(lambda: (list(store), store.lengths))
    verify_and_recover(path)
    if writer := attempt(lambda: featstore.Writer(path, "a")):
        with writer:
            new = attempt(lambda: writer.write("new", samples["0/0"]))
        for name, key in (new or {}).items():
            assert is_same(reader.read(key), samples["0/0"][name])


def _both_ways(read: Callable[[], Any]) -> Any:
    usual = attempt(read)
    with planning_in_python():
        assert bits_of(attempt(read)) == bits_of(usual)
    return usual


def bits_of(value: Any) -> Any:
    """Equal also where forging has made a NaN."""
    if isinstance(value, Mapping):
        return [(name, bits_of(part)) for name, part in value.items()]
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype, value.shape, value.size < 10**7 and value.tobytes()
    return repr(value)
