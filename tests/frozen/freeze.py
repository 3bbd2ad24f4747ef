"""Made the frozen files in this folder. They never change, so it refuses to replace one.

    PYTHONPATH=CHECKOUT python freeze.py release1  # with release 1 in CHECKOUT
    PYTHONPATH=CHECKOUT python freeze.py release2  # with release 2
    python freeze.py outputs                       # the --json output of the commands

The store release1/store is older than this script. test_frozen_stores.py has its contents.
"""

import gzip
import json
import os
import shutil
import signal
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import frozen_cases as cases
import numpy as np

import featstore


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_at(source):
    return lambda n: n == source and die()


def killed(function, *args, **options):
    """Calls the function in a child process, which must be killed."""
    if not (child := os.fork()):
        try:
            function(*args, **options)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        os._exit(1)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL


def killed_conversion(name):
    source, options = cases.CONVERSIONS[name]
    killed(featstore.convert, source, name, 0, progress=lambda r: r.written and die(), **options)


def write_arrays():
    import ml_dtypes

    with featstore.Writer("arrays/0", store_attrs={"model": "m", "layer": 9}) as writer:
        keys = {id: writer.write(id, value, **how) for id, (value, how, _) in cases.ARRAYS.items()}
        for name in cases.SMALL_FLOATS:
            keys[name] = writer.write(name, cases.noise(13, 9, 8).astype(getattr(ml_dtypes, name)))
        keys["pieces"] = writer.write_pieces("pieces", np.split(cases.noise(14, 30, 8), 3))
    featstore.index("arrays")
    Path("arrays-keys.json").write_text(json.dumps(keys))


def write_samples():
    for archive in range(2):
        with featstore.Writer(f"samples/{archive}", fields={"mel": {"codec": "grid"}}) as writer:
            for n in range(4 * archive, 4 * archive + 4):
                writer.write(f"u{n}", cases.sample(n), attrs={"n": n})


def write_rows():
    for seed, (name, (options, _)) in enumerate(cases.ROWS.items()):
        with featstore.Writer(f"rows/{name}") as writer:
            ids, attrs = [f"{name}{n}" for n in range(20)], [{"n": n} for n in range(20)]
            writer.write_many(ids, cases.noise(seed, 20, 8), attrs=attrs, **options)
    featstore.index("rows")
    with featstore.Writer("table/0", fields={"vector": {"tick_power": -6}}) as writer:
        writer.write_many(range(40), cases.TABLE, attrs={"split": "dev"})


def write_unchanged(store):
    values = list(cases.before_changes().items())
    for name, records in (("a", values[:4]), ("b", values[4:8])):
        with featstore.Writer(f"{store}/{name}") as writer:
            for id, value in records:
                writer.write(id, value)
    with featstore.Writer(f"{store}/c") as writer:
        ids, rows = zip(*values[8:], strict=True)
        writer.write_many(ids, np.stack(rows))
    featstore.index(store)


def replace_until_rename(store, is_renamed):
    """Dies just before, or just after, the rename that commits the new values."""
    renames = []

    def watch(event, arguments):
        if event == "os.rename" and "-new-" in str(arguments[1]):
            renames.append(arguments)
            if not is_renamed:
                die()
        elif event == "open" and renames:
            die()

    sys.addaudithook(watch)
    cases.replace(store)


def write_changed_stores():
    write_unchanged("removed")
    featstore.remove("removed", cases.REMOVED)
    cases.replace("removed")
    shutil.copytree("removed", "compacted")
    featstore.compact("compacted")
    for store, is_renamed in (("pending-old", False), ("pending-new", True)):
        write_unchanged(store)
        killed(replace_until_rename, store, is_renamed)


def write_unclosed():
    writer = featstore.Writer("unclosed/0")
    for n in range(3):
        writer.write(f"u{n}", cases.noise(n, 8))
    writer.write_many([f"u{n}" for n in range(3, 23)], [cases.noise(n, 8) for n in range(3, 23)])
    die()


def write_conversion_sources():
    with (
        featstore.Writer("many-arrays/0") as writer,
        gzip.GzipFile("cuts.jsonl.gz", "w", mtime=0) as manifest,
    ):
        for n in range(cases.MANY):
            frames = len(cases.short(n))
            times = {"start": 0, "duration": frames / 100}
            features = times | {
                "type": "fbank",
                "num_frames": frames,
                "num_features": 3,
                "frame_shift": 0.01,
                "sampling_rate": 16_000,
                "storage_type": "lilcom_chunky",
                "storage_path": "many-arrays/0.lca",
                "storage_key": writer.write(f"u{n}", cases.short(n)),
            }
            cut = {"id": f"u{n}", **times, "channel": 0, "features": features, "type": "MonoCut"}
            manifest.write(json.dumps(cut).encode() + b"\n")
    with featstore.Writer("many-samples/0") as writer:
        for n in range(cases.MANY):
            writer.write(f"u{n}", {"x": cases.short(n), "label": n})


def write_killed_jobs():
    """Writes the jobs that every release can run."""
    killed(cases.extract_default, "extract-default", die_at(7))
    killed(cases.extract_batches, "extract-batches", die_at(7))
    cases.extract_default("extract-shards", die_at(None), shard=(0, 3))
    seen = []
    second_item_dies = lambda n: seen.append(n) or (len(seen) == 2 and die())  # noqa: E731
    killed(cases.extract_default, "extract-shards", second_item_dies, shard=(1, 3))
    cases.write_sources()
    killed_conversion("convert-kaldi")


def release2():
    write_arrays()
    write_samples()
    write_rows()
    write_changed_stores()
    killed(write_unclosed)
    write_conversion_sources()
    write_killed_jobs()
    killed(cases.extract_samples, "extract-samples", die_at(7))
    killed(cases.extract_outputs, "extract-outputs", die_at(7))
    killed(cases.extract_rows, "extract-rows", die_at(1100))
    for name in list(cases.CONVERSIONS)[1:]:
        killed_conversion(name)


def freeze_stores(name, write):
    write()
    for generated in ("feats.ark", "table.npy"):
        os.remove(generated)
    for path in Path().iterdir():
        target = cases.FROZEN / name / path.name
        assert not target.exists(), f"{target} is frozen"
        target.parent.mkdir(exist_ok=True)
        shutil.move(path, target)


def freeze_outputs():
    outputs = {}
    for release in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            cases.thaw(release, folder)
            os.chdir(folder)
            for store in sorted(path.name for path in Path().iterdir() if path.is_dir()):
                outputs[f"{release}/{store}"] = {
                    command: cases.json_output(command, store)
                    for command in ("info", "ls", "stats", "verify")
                }
    with gzip.GzipFile(cases.FROZEN / "outputs.json.gz", "x", mtime=0) as file:
        file.write(json.dumps(outputs).encode())


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    step = {
        "release1": partial(freeze_stores, "release1", write_killed_jobs),
        "release2": partial(freeze_stores, "release2", release2),
        "outputs": freeze_outputs,
    }[sys.argv[1]]
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        step()
