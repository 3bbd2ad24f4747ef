"""One round of the fuzzer for packs and their store index, by the rules of `fuzz_archive`."""

import struct
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.random import Generator

import featstore
from featstore.archive.scan import Block, Scanner
from featstore.commands.contents import Contents
from featstore.commands.info import summarise
from featstore.commands.stats import measure
from featstore.format.blocks import crc32c, crc32c_at
from featstore.format.pack import LOCATOR_SIZE, PackDescriptor, pack_descriptor, parse_pack_locator
from featstore.format.sample import pack_cell
from featstore.native import kernel
from featstore.storage.access import open_source
from featstore.storage.location import Location
from featstore.storage.settings import INDEX_NAME
from featstore.store.index.building import replace_index
from featstore.store.index.format import BLOCK_BITS, HEADER_SIZE, pack_header, parse_header
from trials.chunks import mutate
from trials.fuzz_archive import attempt, forge_checked, forge_index
from trials.fuzz_samples import bits_of
from trials.references import check_key_against_spec
from trials.rice_chunks import using

_KINDS = [
    (np.float32, {"codec": "grid", "tick_power": -5}),
    (np.float32, {"relative_error": 0.02}),
    (np.float32, {"codec": "lossless"}),
    (np.float16, {"codec": "lossless"}),
    (ml_dtypes.bfloat16, {"codec": "lossless"}),
    (np.int64, {"codec": "lossless"}),
]


def fuzz_packs(seed: int, folder: Path) -> int:
    """Gives the number of stores tried."""
    rng, root = np.random.default_rng(seed), folder / "packs"
    path, index = root / "a.lca", root / INDEX_NAME
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        keys = _write(rng, path)
        replace_index(Location(root))
        with featstore.open(root) as store:
            values = {id: bits_of(store[id]) for id in store}
        data, listed = path.read_bytes(), index.read_bytes()
        blocks = [b for b in Scanner(open_source(Location(path))) if isinstance(b, Block)]
        for _ in range(8):
            is_forged, is_in_index = rng.random() < 0.75, rng.random() < 0.4
            path.unlink()
            index.unlink(missing_ok=True)
            if is_in_index:
                path.write_bytes(data)
                index.write_bytes((_forge_store_index if is_forged else mutate)(rng, listed))
            else:
                path.write_bytes(_forge(rng, data, blocks) if is_forged else mutate(rng, data))
                if rng.random() < 0.3:
                    index.write_bytes(listed)
            _exercise(rng, path, keys, values, is_forged)
    return 8


def _write(rng: Generator, path: Path) -> dict[str, str]:
    """Two packs and a record. Gives the key of each id's array."""
    dtype, options = _KINDS[rng.integers(len(_KINDS))]
    shape = [(1,), (7,), (40,), (3, 5), (130,)][rng.integers(5)]
    has_fields, scale, keys = rng.random() < 0.5, rng.choice([0.1, 30]), {}
    path.unlink(missing_ok=True)
    for first in (0, 100):
        count = int(rng.choice([1, 3, 20]))
        rows = (
            scale
            * rng.normal(size=(count, *shape))
            * (rng.random((count, *shape)) < rng.choice([0.1, 1]))
        )
        numbers = range(first, first + count)
        ids = [numbers, [f"r{n:03}" for n in numbers], [f"é{n}" for n in numbers]][rng.integers(3)]
        attrs = [None, {"a": 1}, [{"n": n} for n in numbers]][rng.integers(3)]
        columns = {"x": rows.astype(dtype), "n": np.array(numbers)}
        columns["text"] = [
            f"é{n}" * repeats for n, repeats in enumerate([rng.choice([0, 1, 90])] * count)
        ]
        with featstore.Writer(
            path, "a", **({"fields": {"x": options}} if has_fields else options)
        ) as writer:
            own = list(writer.write_many(ids, columns if has_fields else columns["x"], attrs=attrs))
            if not first:
                one = {name: column[0] for name, column in columns.items()}
                writer.write("record", one if has_fields else one["x"])
        keys |= {str(id): key["x"] if has_fields else key for id, key in zip(ids, own, strict=True)}
    return keys


def _forge(rng: Generator, data: bytes, blocks: list[Block]) -> bytes:
    if rng.random() < 0.15:
        return forge_index(rng, data, blocks[-1])
    packs = [block.item for block in blocks if isinstance(block.item, PackDescriptor)]
    pack = packs[rng.integers(len(packs))]
    locator = pack.payload - LOCATOR_SIZE
    head = locator - parse_pack_locator(pack.payload, data[locator : pack.payload]).head_size
    match rng.integers(6):
        case 0:
            return forge_checked(rng, data, pack.offset, pack.offset + 16, head - 4)
        case 1:
            return forge_checked(rng, data, pack.payload, locator, pack.payload - 4)
        case 2:
            new = mutate(rng, data[head:locator], keep_size=True)
            rest = struct.pack("<II", len(new), crc32c(new)) + data[locator + 8 : pack.payload - 4]
            checksum = struct.pack("<I", crc32c_at(pack.payload, rest))
            return data[:head] + new + rest + checksum + data[pack.payload :]
        case 3:
            return _forge_head(rng, data, pack)
    start, stop = (
        pack.payload + pack.head.bounds()[rng.integers(pack.head.sizes.size) :][:2]
    ).tolist()
    return forge_checked(rng, data, start, start, stop - 4, pack.seal)


def _forge_head(rng: Generator, data: bytes, pack: PackDescriptor) -> bytes:
    """With other layouts, parameters or sizes, under which every slot passes its checksum."""
    head = pack.head
    name = str(rng.choice(["layouts", "parameters", "parameters", "sizes"]))
    if name == "sizes":
        head = head._replace(
            sizes=np.maximum(head.sizes + rng.integers(-2, 3, head.sizes.shape), 0)
        )
    else:
        head = head._replace(**{name: mutate(rng, getattr(head, name), keep_size=True)})
    descriptor, seal = pack_descriptor(
        pack.offset, pack.ids, pack.row_attrs or pack.attrs, head, 0, kernel.native.pack_label
    )
    forged = data[: pack.offset] + descriptor
    for start, size in zip(pack.head.bounds().tolist(), head.sizes.ravel().tolist(), strict=False):
        content = data[pack.payload + start :][:size].ljust(size)
        forged += pack_cell(len(forged), content, seal)
    return forged


def _forge_store_index(rng: Generator, data: bytes) -> bytes:
    header = parse_header(data[:HEADER_SIZE], len(data))
    at = header.sections()
    start = at.packs if rng.random() < 0.5 else max(at.packs, at.table - 400)
    body = data[:start] + mutate(rng, data[start : at.table], keep_size=True)
    size = 2**BLOCK_BITS
    sums = [crc32c(body[max(n, HEADER_SIZE) : n + size]) for n in range(0, at.table, size)]
    table = np.array(sums, "<u4").tobytes()
    return pack_header(header._replace(table_checksum=crc32c(table))) + body[HEADER_SIZE:] + table


def _exercise(
    rng: Generator, path: Path, keys: dict[str, str], values: dict[str, Any], is_forged: bool
) -> None:
    root, reader = path.parent, featstore.Reader(path)
    if is_forged:  # A key's check would keep forged bytes from the decoders.
        keys = {id: key.partition("@")[0] for id, key in keys.items()}
    ids = [str(id) for id in rng.choice(list(keys), 3)]
    ends = [int(n) if rng.random() < 0.4 else None for n in rng.integers(-9, 9, 2)]
    wrong_key = mutate(rng, keys[ids[0]].encode()).decode("latin-1")

    def read_all() -> list[Any]:
        found = [attempt(partial(reader.read, key, *ends)) for key in (keys[ids[0]], wrong_key)]
        if (store := attempt(partial(featstore.open, root))) is None:
            return found
        with store:
            for id in ids:
                found.append(attempt(partial(store.read, id)))
                assert is_forged or found[-1] is None or bits_of(found[-1]) == values[id]
                attempt(partial(store.info, id))
            found.append(attempt(lambda: list(store)[:99]))
            batch = attempt(lambda: store.take(range(min(len(store), 99)), on_error="skip"))
            found.append(
                batch.features if isinstance(batch, featstore.Batch) else batch and dict(batch)
            )
            attempt(lambda: store.lengths)
        return found

    usual = list(map(bits_of, read_all()))
    check_key_against_spec(path, keys[ids[0]])
    with using("scalar"):
        assert list(map(bits_of, read_all())) == usual
    attempt(partial(_inspect, Location(root)))
    featstore.verify(root)
    findings, new = featstore.verify(path), root.with_name("recovered.lca")
    new.unlink(missing_ok=True)
    if recovery := attempt(partial(featstore.recover, path, new)):
        again = featstore.verify(new)
        assert (again.intact, again.damaged) == (recovery.saved, [])
        assert recovery.saved == findings.intact or (
            recovery.saved > findings.intact and findings.torn
        )
        if not is_forged:
            with featstore.open(new) as store:
                assert len(store) == recovery.saved
                assert "field_0" in store.fields or all(
                    bits_of(store[id]) == values[id] for id in store
                )


def _inspect(root: Location) -> None:
    contents = Contents(root)
    summarise(contents)
    measure(contents, contents.numeric_fields(None))
