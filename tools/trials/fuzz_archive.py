"""One round of the fuzzer for archives and keys.

Plain damage must never give a wrong value. Forged damage, with its checksums repaired so that it
reaches the parsers, may give any values, but no crash and no error other than ours. Either way, the
kernel must agree with spec/reader.py, and with the planners that explain its failures.
"""

import struct
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ml_dtypes
import numpy as np
from numpy.random import Generator

import featstore
from featstore.archive.scan import Block, Scanner
from featstore.format import record, zstd
from featstore.format.archive_index import LINK_SIZE, TRAILER_SIZE
from featstore.format.blocks import INDEX, crc32c, crc32c_at, pack_lead
from featstore.format.layout import Array
from featstore.format.record import Locator
from featstore.storage.access import open_source
from featstore.storage.location import Location
from trials.chunks import mutate, random_frame_shape, random_values
from trials.python_plans import planning_in_python
from trials.references import check_key_against_spec

_MOST_VALUES = 10**7
KINDS = [
    (np.float32, {}),
    (np.float32, {}),
    (np.float32, {"codec": "grid"}),
    (np.float32, {"codec": "grid"}),
    (np.float32, {"relative_error": 0.02}),
    (np.float32, {"codec": "lossless"}),
    (np.int32, {}),
    (ml_dtypes.bfloat16, {}),
]


def fuzz_archive(seed: int, folder: Path) -> int:
    """Gives the number of files tried."""
    rng, path = np.random.default_rng(seed), folder / "fuzzed.lca"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", featstore.PrecisionWarning)
        arrays, keys = _write(rng, path)
    data = path.read_bytes()
    blocks = [block for block in Scanner(open_source(Location(path))) if isinstance(block, Block)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(8):
            is_forged = rng.random() < 0.6
            changed = _forge(rng, data, blocks) if is_forged else mutate(rng, data)
            if rng.random() < 0.1:
                changed, is_forged = b"L\0" + changed[2:], True  # Keys then meet the bare reader.
            path.unlink()
            path.write_bytes(changed)
            _exercise(rng, path, keys, None if is_forged else arrays)
    return 8


def _write(rng: Generator, path: Path) -> tuple[dict[str, Array], dict[str, str]]:
    frame_shape, arrays, keys = random_frame_shape(rng)[:3], {}, {}
    path.unlink(missing_ok=True)
    for session in range(2):
        with featstore.Writer(path, "a", tick_power=0) as writer:
            for id in (f"{session}/{n}" for n in range(3)):
                values = np.rint(random_values(rng, frame_shape, 0))
                dtype, options = KINDS[rng.integers(len(KINDS))]
                arrays[id], attrs = values.astype(dtype), {"a": [1, {"b": "c"}]}
                options = options | {"chunk_frames": rng.choice([2, 9, 500]), "attrs": attrs}
                with patch.object(record, "_PART_BYTES", int(rng.choice([500, 2**30, 2**30]))):
                    keys[id] = writer.write(id, arrays[id], **options)
                if "relative_error" in options:
                    arrays[id] = featstore.Reader(path).read(keys[id])
    return arrays, keys


def _forge(rng: Generator, data: bytes, blocks: list[Block]) -> bytes:
    block = blocks[-1] if rng.random() < 0.2 else blocks[rng.integers(len(blocks))]
    if block.kind == INDEX:
        return forge_index(rng, data, block)
    end, locator = block.item.offset, block.item.locator
    if rng.random() < 0.3:
        return forge_checked(rng, data, block.offset, block.offset + 16, end - locator.size - 4)
    return forge_record(rng, data, end, locator)


def forge_index(rng: Generator, data: bytes, block: Block) -> bytes:
    """It becomes the end of the file."""
    old, start = data[block.offset : block.end], LINK_SIZE
    if block.kind != INDEX:
        start += 4 + int.from_bytes(old[LINK_SIZE : LINK_SIZE + 4], "little")
    body = zstd.decompress(old[start:-TRAILER_SIZE], 0, 2**20)
    rest = old[16:start] + zstd.compress(body and mutate(rng, body, rng.random() < 0.8))
    rest = (mutate(rng, rest) if rng.random() < 0.3 else rest) + struct.pack("<Q", block.offset)
    lead = pack_lead(block.offset, block.kind, len(rest) + 20)
    return data[: block.offset] + lead + rest + struct.pack("<I", crc32c_at(block.offset, rest))


def forge_checked(
    rng: Generator, data: bytes, offset: int, start: int, stop: int, mask: int = 0
) -> bytes:
    """Changes the bytes from `start` to `stop`, and repairs the checksum that follows them."""
    new = mutate(rng, data[start:stop], keep_size=True)
    return data[:start] + new + struct.pack("<I", crc32c_at(offset, new) ^ mask) + data[stop + 4 :]


def forge_record(rng: Generator, data: bytes, end: int, locator: Locator) -> bytes:
    """Changes the locator that ends at `end`, or its payload."""
    forged, table, last = bytearray(data), end - locator.size, end + sum(locator.sizes)
    parts = (table, end - 4), (end, last)
    entries = end, end + record.ENTRY.size * locator.layout.chunk_count
    start, stop = (*parts, entries)[rng.integers(2 + locator.layout.has_table)]
    forged[start:stop] = mutate(rng, data[start:stop], keep_size=True)
    if locator.layout.has_table:
        _repair_table(memoryview(forged)[end:last], locator)
    at = end
    for number, size in enumerate(locator.sizes):
        struct.pack_into(
            "<I", forged, table + 8 * number + 4, crc32c(bytes(forged[at : at + size]))
        )
        at += size
    struct.pack_into("<I", forged, end - 4, crc32c_at(end, bytes(forged[table : end - 4])))
    return bytes(forged)


def _repair_table(payload: memoryview, locator: Locator) -> None:
    """Gives each entry the checksum of whatever it now points at."""
    entry = record.ENTRY
    start = locator.layout.chunk_count * entry.size
    for number, (low, high, _) in enumerate(entry.iter_unpack(bytes(payload[:start]))):
        stop = high << 32 | low
        checksum = crc32c(bytes(payload[start:stop])) ^ locator.digest ^ number
        entry.pack_into(payload, number * entry.size, low, high, checksum)
        start = stop


def _place(key: str) -> list[int]:
    return [*map(int, key.partition("@")[0].split(","))]


def _exercise(
    rng: Generator, path: Path, keys: dict[str, str], arrays: dict[str, Array] | None
) -> None:
    reader, store = featstore.Reader(path), attempt(lambda: featstore.open(path))
    if not arrays:  # A key's check would keep forged bytes from the decoders.
        keys = {id: key.partition("@")[0] for id, key in keys.items()}
    for id, key in keys.items():
        start, stop = (int(n) if rng.random() < 0.4 else None for n in rng.integers(-80, 80, 2))
        check_key_against_spec(path, key)
        wrong_key = mutate(rng, key.encode()).decode("latin-1")
        results = [_both_ways(lambda: reader.read(key, start, stop))]  # noqa: B023
        other = _both_ways(lambda: reader.read(wrong_key, start, stop))  # noqa: B023
        if store is not None:
            results.append(_both_ways(lambda: store.read(id, start, stop)))  # noqa: B023
            attempt(lambda: store.info(id))  # noqa: B023
        if arrays:
            assert all(
                got is None or np.array_equal(got, arrays[id][start:stop]) for got in results
            )
            assert other is None or _place(wrong_key) in map(_place, keys.values())
    stops, threads = rng.choice([None, 99]), rng.integers(1, 4)
    _both_ways(lambda: reader.read_batch([*keys.values()] * 4, stops=stops, threads=threads)[0])
    if store is not None:
        attempt(lambda: (list(store), store.lengths))
    findings = verify_and_recover(path)
    if writer := attempt(lambda: featstore.Writer(path, "a")):
        with writer:
            key = writer.write("new", [7])
        assert reader.read(key).tolist() == [7]
        is_too_new = any("upgrade" in finding.cause for finding in findings.damaged)
        assert is_too_new or featstore.verify(path).intact == findings.intact + 1


def verify_and_recover(path: Path) -> Any:
    """Returns what `verify` reported."""
    findings, new = featstore.verify(path), path.with_name("recovered.lca")
    new.unlink(missing_ok=True)
    if attempt(lambda: featstore.recover(path, new)):
        again = featstore.verify(new)
        assert (again.intact, again.damaged) == (findings.intact, [])
    return findings


def attempt(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except featstore.FeatstoreError:
        return None


def _both_ways(read: Callable[[], Array]) -> Array | None:
    usual = attempt(read)
    with planning_in_python():
        general = attempt(read)
    assert (usual is None) == (general is None)
    if usual is not None and usual.size < _MOST_VALUES:
        assert (usual.shape, usual.tobytes()) == (general.shape, general.tobytes())
    return usual
