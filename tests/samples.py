"""Arrays and files for tests, and what they should read back as."""

import os
import subprocess
import sys
from pathlib import Path

import h5py
import lilcom
import numpy as np
from numpy.testing import assert_array_equal

import featstore


def fbank(frames, bins=80, seed=0):
    """Smooth in time and across bins, as log-mel features are, so stock lilcom predicts on both."""
    noise = np.random.default_rng([seed, frames, bins]).normal(size=(frames, bins))
    for t in range(1, frames):
        noise[t] += 0.9 * noise[t - 1]
    for b in range(1, bins):
        noise[:, b] += 0.7 * noise[:, b - 1]
    return (noise - 8).astype(np.float32)


def on_grid(values, tick_power=-5):
    step = 2.0**tick_power
    return (np.rint(np.asarray(values, np.float64) / step) * step).astype(np.float32)


def assert_same(got, expected):
    assert_array_equal(got, expected, strict=True)


def padded(arrays, pad_value=0.0):
    longest = max(map(len, arrays))
    shape, dtype = (len(arrays), longest, *arrays[0].shape[1:]), np.result_type(*arrays)
    batch = np.full(shape, pad_value, dtype)
    for row, array in zip(batch, arrays, strict=True):
        row[: len(array)] = array
    return batch


def write_archive(path, arrays, mode="x", **options):
    with featstore.Writer(path, mode, **options) as writer:
        return {id: writer.write(id, array) for id, array in arrays.items()}


def utterances(count, prefix="u", bins=8, longest=60):
    lengths = np.random.default_rng(count).integers(1, longest, count)
    return {f"{prefix}{i}": on_grid(fbank(n, bins, i)) for i, n in enumerate(lengths.tolist())}


def write_store(folder, archives=3, each=5, **options):
    arrays = {}
    for number in range(archives):
        part = {id: a + number for id, a in utterances(each, f"p{number}-", **options).items()}
        write_archive(Path(folder) / f"part-{number:04d}", part)
        arrays |= part
    return arrays


def stock_chunks(array, frames=500):
    starts = range(0, len(array), frames)
    return [lilcom.compress(array[at : at + frames].copy(), tick_power=-5) for at in starts]


def write_bare(path, chunk_lists):
    keys = []
    with open(path, "wb") as file:
        for chunks in chunk_lists:
            keys.append(",".join(map(str, [file.tell(), *map(len, chunks)])))
            file.write(b"".join(chunks))
    return keys


def write_hdf5(path, datasets, **options):
    with h5py.File(path, "w") as file:
        for name, values in datasets.items():
            file.create_dataset(name, data=values, **options)
    return path


def flip(path, offset, mask=0xFF):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ mask]))


def place_of(key):
    """The key without its check."""
    return key.partition("@")[0]


def offset_of(key):
    return int(key.partition(",")[0])


def end_of(key):
    return sum(map(int, place_of(key).split(",")))


def open_files(suffix):
    import psutil

    return [file.path for file in psutil.Process().open_files() if file.path.endswith(suffix)]


def run_python(code, *args, prefix=(), **options):
    paths = os.pathsep.join(str(Path(__file__).parents[1] / name) for name in ("tests", "tools"))
    paths = os.pathsep.join(filter(None, [paths, os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": paths} | options.pop("env", {})
    command = [*prefix, sys.executable, "-c", code, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, env=env, timeout=200, **options)


def run_cli(*args):
    """Runs a command in this process. A traceback fails the test."""
    from click.testing import CliRunner

    from featstore.cli import main

    return CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)


def voice(samples, seed=0):
    """Noise with a hum, whose loudness varies."""
    time = np.arange(samples) / 16_000
    noise = np.random.default_rng(seed).normal(size=samples) * 0.05
    return ((noise + 0.2 * np.sin(900 * time)) * (1.1 + np.sin(9 * time))).astype(np.float32)


def write_audio(path, samples, rate=16_000, seed=0, **options):
    import soundfile

    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, voice(samples, seed), rate, **options)
    return path


def damage(store, id):
    info = store.info(id)
    flip(info.path, offset_of(info.key) + 3)
