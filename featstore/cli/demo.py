"""The `demo` command, which measures writes, shuffled epochs and a conversion on generated data.

Each step compares what it reads with what was written. It puts its figures in the report that
`--json` prints, and yields the lines that describe them.
"""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import click
import ml_dtypes
import numpy as np

from featstore.cli import options
from featstore.cli.printing import print_report, size
from featstore.codecs.lilcom import on_grid
from featstore.errors import CorruptError
from featstore.format.layout import Array
from featstore.jobs.conversion.converting import convert
from featstore.lazy import load
from featstore.native import kernel
from featstore.reader import Reader
from featstore.storage.handles import default_cache
from featstore.store.store import open as open_store
from featstore.system import peak_memory
from featstore.writer import Writer

_UTTERANCES, _BINS, _CONVERTED = 192, 80, 48
_BATCH_SIZE, _EPOCHS = 32, 5
_TEXTS, _WIDTH, _RELATIVE_ERROR = 32, 576, 0.025


@click.command("demo")
@options.as_json
def demo_command(as_json: bool) -> None:
    """Write, read shuffled, convert HDF5 and compare codecs, on generated data."""
    report: dict[str, Any] = {"kernel": kernel.describe()}
    # Windows may keep a folder for as long as a file in it is open.
    with tempfile.TemporaryDirectory() as folder, closing(default_cache()):
        lines = list(_steps(folder, report))
    print_report(report, as_json, lines)


def _steps(folder: str, report: dict[str, Any]) -> Iterator[str]:
    random = np.random.default_rng(0)
    arrays = {f"utt-{n:04d}": _utterance(random) for n in range(_UTTERANCES)}
    values = sum(array.size for array in arrays.values())
    yield f"featstore demo ({kernel.describe()})"

    keys, seconds = _write(path := f"{folder}/train-0.lca", arrays)
    minutes, stored = values / _BINS / 100 / 60, os.path.getsize(path)
    report["write"] = {
        "arrays": _UTTERANCES,
        "minutes": minutes,  # of speech with this many frames
        "float32_bytes": 4 * values,
        "stored_bytes": stored,
        "values_per_second": values / seconds,
        "example_key": keys["utt-0000"],
    }
    yield from ("", f"1. Write {_UTTERANCES} generated utterances ({minutes:.0f} minutes)")
    yield (
        f"   {size(4 * values)} as float32, {size(stored)} stored: "
        f"{8 * stored / values:.1f} bits a value, at {_speed(values / seconds)}"
    )
    yield f"   the first array's key is {keys['utt-0000']}"

    yield from ("", f"2. Read shuffled, padded batches of {_BATCH_SIZE}, with checksums on")
    report["epochs"] = []
    for number in range(1, _EPOCHS + 1):
        speed, peak = values / _read_epoch(path, keys, arrays, random), peak_memory()
        report["epochs"].append({"values_per_second": speed, "peak_memory_bytes": peak})
        yield f"   epoch {number}: {_speed(speed)}, peak memory {size(peak)}"

    yield from ("", f"3. Convert {_CONVERTED} arrays from a lilcom HDF5 file, as Lhotse writes it")
    yield from _convert(folder, dict(list(arrays.items())[:_CONVERTED]), report)

    keys, _ = _write(path := f"{folder}/grid.lca", arrays, codec="grid")
    speed = values / min(_read_epoch(path, keys, arrays, random) for _ in range(_EPOCHS))
    bits = 8 * os.path.getsize(path) / values
    report["grid"] = {"bits_per_value": bits, "values_per_second": speed}
    yield from ("", '4. Write the same utterances with codec="grid", which gives the same values')
    yield f"   {bits:.1f} bits a value; the fastest of {_EPOCHS} shuffled epochs: {_speed(speed)}"

    yield from (
        "",
        f"5. Write {_TEXTS} arrays like a model's hidden states: bfloat16, {_WIDTH} wide",
    )
    yield from _compare_states(folder, _hidden_states(random), report)
    yield from ("", "Every value read was compared with what was written.")


def _write(path: str, arrays: dict[str, Array], **settings: Any) -> tuple[dict[str, str], float]:
    """Returns the arrays' keys, and the seconds that writing them took."""
    with Writer(path, **settings) as writer:
        start = time.perf_counter()
        keys = {id: writer.write(id, array) for id, array in arrays.items()}
        return keys, time.perf_counter() - start


def _read_epoch(
    path: str, keys: dict[str, str], arrays: dict[str, Array], random: np.random.Generator
) -> float:
    """Returns the seconds that reading a shuffled epoch took."""
    reader, order, seconds = Reader(path), random.permutation(list(keys)).tolist(), 0.0
    for first in range(0, len(order), _BATCH_SIZE):
        ids, start = order[first : first + _BATCH_SIZE], time.perf_counter()
        batch, lengths = reader.read_batch([keys[id] for id in ids])
        seconds += time.perf_counter() - start
        for id, row, length in zip(ids, batch, lengths, strict=True):
            _check(id, np.array_equal(row[:length], on_grid(arrays[id], -5)))
    return seconds


def _convert(folder: str, arrays: dict[str, Array], report: dict[str, Any]) -> Iterator[str]:
    h5py, lilcom = load("h5py"), load("lilcom")  # `--help` need not wait for these.
    with h5py.File(source := f"{folder}/legacy.h5", "w") as file:
        for id, array in arrays.items():
            file[id] = np.void(lilcom.compress(array.copy(), tick_power=-5))
    with h5py.File(source) as file:
        start = time.perf_counter()
        old = {id: lilcom.decompress(file[id][()].tobytes()) for id in file}
        speed = sum(array.size for array in old.values()) / (time.perf_counter() - start)
    done = convert(source, f"{folder}/converted", progress=False)
    store = open_store(f"{folder}/converted")
    for id, array in old.items():
        _check(id, np.array_equal(store[id], array))
    report["convert"] = {
        "arrays": done.written,
        "hdf5_bytes": done.source_bytes,
        "stored_bytes": done.stored_bytes,
        "largest_error": done.largest_error,
        "stock_values_per_second": speed,
    }
    sizes = f"{size(done.source_bytes)} before, {size(done.stored_bytes)} after"
    yield f"   {sizes}, largest error {done.largest_error:g}"
    yield f"   h5py and lilcom read that file at {_speed(speed)}"


def _compare_states(folder: str, arrays: dict[str, Array], report: dict[str, Any]) -> Iterator[str]:
    paths = f"{folder}/exact.lca", f"{folder}/rounded.lca"
    _write(paths[0], arrays)
    _write(paths[1], arrays, relative_error=_RELATIVE_ERROR)
    (exact, rounded), largest = map(open_store, paths), 0.0
    for id, array in arrays.items():
        wide = array.astype(np.float64)
        error = (np.linalg.norm(rounded[id] - wide, axis=1) / np.linalg.norm(wide, axis=1)).max()
        _check(id, exact[id].tobytes() == array.tobytes() and error <= _RELATIVE_ERROR)
        largest = max(largest, float(error))
    values = sum(array.size for array in arrays.values())
    exact_bits, bits = (8 * os.path.getsize(path) / values for path in paths)
    report["states"] = {
        "arrays": _TEXTS,
        "width": _WIDTH,
        "exact_bits_per_value": exact_bits,
        "bits_per_value": bits,
        "largest_relative_error": largest,
    }
    yield f"   bit for bit: {exact_bits:.1f} bits a value"
    yield (
        f"   with relative_error={_RELATIVE_ERROR}: {bits:.1f} bits a value, "
        f"and no frame errs by more than {largest:.2%}"
    )


def _hidden_states(random: np.random.Generator) -> dict[str, Array]:
    """Returns arrays like a language model's: columns of many scales, a huge first token."""
    means, scales = random.normal(0, 1, _WIDTH), random.lognormal(1, 0.3, _WIDTH)
    arrays = {}
    for number in range(_TEXTS):
        states = random.normal(means, scales, (random.integers(100, 300), _WIDTH))
        states[0, ::100] = 20_000
        arrays[f"text-{number:02d}"] = states.astype(ml_dtypes.bfloat16)
    return arrays


def _utterance(random: np.random.Generator) -> Array:
    """Returns noise that is smooth in time and across bins, as log-mel features are."""
    values = random.standard_normal((random.integers(300, 1600), _BINS), np.float32)
    for shift in (1, 2, 4, 8):
        values[shift:] += 0.85**shift * values[:-shift]
    values[:, 1:] += 0.7 * values[:, :-1]
    return np.asarray(values * 0.6 - np.linspace(4, 12, _BINS), np.float32)


def _check(id: str, is_right: bool) -> None:
    if not is_right:
        raise CorruptError(f"the demo read {id} back wrong. Please report this.")


def _speed(values_per_second: float) -> str:
    return f"{values_per_second / 1e6:,.0f} million values/s"
