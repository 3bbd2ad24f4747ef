"""Files that change while a command reads them."""

import json
import os
import shutil
import tracemalloc
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import featstore
from featstore import progress_bars
from featstore.archive import watch
from featstore.cli import printing
from featstore.store.index import scanning
from samples import (
    assert_same,
    fbank,
    flip,
    on_grid,
    run_cli,
    stock_chunks,
    write_archive,
    write_bare,
    write_hdf5,
)

OLD = {f"u{n}": on_grid(fbank(20, 4, n)) for n in range(6)}
NEW = {id: values + 1 for id, values in OLD.items()}
COMMANDS = {
    "hdf5": "export {} -o out --to hdf5",
    "npy": "export {} -o out --to npy",
    "ark": "export {} -o out.ark --to ark",
    "stats": "stats {} -o out.npz",
    "verify": "verify {}",
    "recover": "recover {} -o out",
}


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(scanning, "PAGE_RECORDS", 2)
    monkeypatch.setattr(watch, "_WRITE_SECONDS", 0)


def on_progress(monkeypatch, update):
    bar = contextmanager(lambda **_: (yield SimpleNamespace(update=update)))
    monkeypatch.setattr(progress_bars, "_is_interactive", lambda: True)
    monkeypatch.setattr(progress_bars, "_bar_class", lambda: bar)


@pytest.fixture
def run(monkeypatch):
    """Runs a command, and makes the change once the command has done `after` things."""

    def run(command, source, change, after=1):
        steps = []

        def update(_):
            steps.append(change() if len(steps) + 1 == after else None)

        on_progress(monkeypatch, update)
        result = run_cli(*COMMANDS[command].format(source).split(), "--json")
        assert len(steps) >= after
        return result

    return run


def assert_noticed(result, command):
    assert result.exit_code == 1 and "while it was being read" in result.output
    assert not [name for name in os.listdir() if name.startswith((".", "out"))]
    if command == "verify":
        assert len(json.loads(result.stdout)["damaged"]) == 1


def renamed_over():
    write_archive("new/a", NEW)
    os.replace("new/a.lca", "s/a.lca")


def written_anew_and_longer():
    with featstore.Writer("s/a", "w") as writer:
        for id, values in NEW.items():
            writer.write(id, np.tile(values, (2, 2)))


def copied_over_with_its_time():
    before = os.stat("s/a.lca")
    flip("s/a.lca", 150)
    os.utime("s/a.lca", ns=(before.st_atime_ns, before.st_mtime_ns))


def cut():
    os.truncate("s/a.lca", 500)


def deleted():
    os.unlink("s/a.lca")


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    "change", [renamed_over, written_anew_and_longer, copied_over_with_its_time, cut, deleted]
)
def test_an_archive_that_changes_is_noticed_and_nothing_is_kept(run, command, change):
    write_archive("s/a", OLD)
    assert_noticed(run(command, "s/a.lca" if command == "recover" else "s", change), command)


@pytest.mark.parametrize("command", ["npy", "stats", "verify"])
def test_so_is_one_that_changes_after_its_turn(run, command):
    write_archive("s/a", OLD)
    write_archive("s/b", {f"v{n}": fbank(9, 4) for n in range(4)})
    last_step = 5 if command == "stats" else 9  # It counts groups, and the others count items.
    assert_noticed(run(command, "s", renamed_over, after=last_step), command)


@pytest.mark.parametrize("command", ["hdf5", "stats", "verify", "recover"])
def test_so_is_one_on_a_server(run, command, server):
    write_archive("s/a", OLD)
    write_archive("new", NEW | {"x": [1]})
    longer = partial(os.replace, "new.lca", "s/a.lca")
    assert_noticed(run(command, f"{server.url}/s/a.lca", longer), command)


def test_so_are_other_attributes_in_an_archive_that_seems_only_to_have_grown(run):
    def write(label, arrays):
        writer = featstore.Writer("s/a", "w")
        for id, values in OLD.items():
            writer.write(id, values, attrs={"label": label})
        writer.close()
        if arrays:
            with featstore.Writer("s/a", "a") as writer:
                writer.write("more", [1])

    write("cat", False)
    assert_noticed(run("hdf5", "s", lambda: write("dog", True)), "hdf5")


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("state", ["closed", "open", "torn"])
def test_an_archive_that_is_only_appended_to_is_no_damage(run, command, state):
    writer = featstore.Writer("s/a")
    for id, values in OLD.items():
        writer.write(id, values)
    if state != "open":
        writer.close()
    if state == "torn":
        with open("s/a.lca", "ab") as file:
            file.write(b"torn")

    def append():
        with writer if state == "open" else featstore.Writer("s/a", "a") as adding:
            adding.write("late", fbank(900, 4))

    result = run(command, "s/a.lca", append)
    report = json.loads(result.stdout)
    assert result.exit_code == 0
    assert [report[n] for n in ("written", "arrays", "intact", "saved") if n in report] == [6]
    assert ("lacks what was added" in result.stderr) == (command == "recover")
    if command == "npy":
        assert_same(np.load("out/u5.npy"), OLD["u5"])


def write_rows(name, arrays, mode="w", **options):
    with featstore.Writer(name, mode) as writer:
        writer.write_many(list(arrays), np.stack(list(arrays.values())), **options)


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("change", [renamed_over, cut, deleted])
def test_packed_rows_that_change_are_noticed(run, command, change):
    write_rows("s/a", OLD)
    assert_noticed(run(command, "s/a.lca", change), command)


@pytest.mark.parametrize("command", ["npy", "stats", "verify", "recover"])
def test_so_are_rows_on_a_server(run, command, server):
    write_rows("s/a", OLD)
    longer = partial(write_rows, "s/a", NEW | {"x": NEW["u0"]})
    assert_noticed(run(command, f"{server.url}/s/a.lca", longer), command)


@pytest.mark.parametrize(("arrays", "label"), [(NEW, "cat"), (OLD, "dog")])
def test_so_are_other_rows_in_an_archive_that_seems_only_to_have_grown(run, arrays, label):
    def change():
        write_rows("s/a", arrays, attrs=[{"label": label}] * 6)
        write_rows("s/a", {"more": OLD["u0"]}, "a")

    write_rows("s/a", OLD, attrs=[{"label": "cat"}] * 6)
    assert_noticed(run("hdf5", "s", change), "hdf5")


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("is_closed", [True, False])
def test_rows_that_are_appended_meanwhile_are_no_damage(run, command, is_closed):
    writer = featstore.Writer("s/a")
    writer.write_many(list(OLD), np.stack(list(OLD.values())))
    if is_closed:
        writer.close()

    def append():
        with featstore.Writer("s/a", "a") if is_closed else writer as adding:
            adding.write_many(range(6), np.stack(list(NEW.values())))

    result = run(command, "s/a.lca", append)
    report = json.loads(result.stdout)
    assert result.exit_code == 0
    assert [report[n] for n in ("written", "arrays", "intact", "saved") if n in report] == [6]


@pytest.mark.parametrize("command", ["ls", "info"])
@pytest.mark.parametrize("kind", ["arrays", "samples", "rows"])
@pytest.mark.parametrize("change", ["compact", "replace"])
def test_ls_and_info_never_mix_in_an_archive_that_is_replaced(command, kind, change, monkeypatch):
    def write(name, ids, label):
        with featstore.Writer(name, "w") as writer:
            if kind == "rows":
                writer.write_many(ids, {"label": np.full(len(ids), label)})
                return
            for id in ids:
                writer.write(id, {"label": label} if kind == "samples" else np.arange(label))

    def change_once(*_):
        if changes:
            changes.pop()()

    write("s/a", ["a0", "a1", "a2"], 1)
    write("s/b", ["b0", "b1", "b2", "removed"], 1)
    featstore.remove("s", ["removed"])
    before = run_cli(command, "s", "--json").stdout
    replace = partial(write, "s/b", ["b0", "b1", "b2"], 2)
    changes = [partial(featstore.compact, "s") if change == "compact" else replace]
    on_progress(monkeypatch, change_once)
    monkeypatch.setattr(printing, "is_stdout_closed", change_once)
    result = run_cli(command, "s", "--json")
    assert not changes
    if (command, kind) == ("info", "rows"):  # The store's index has all that it shows.
        assert (result.exit_code, result.stdout) == (0, before)
    else:
        assert result.exit_code == 1 and all(f"'b{n}'" in result.stderr for n in range(3))
    if command == "ls":
        assert result.stdout.splitlines() == before.splitlines()[:3]
    assert run_cli(command, "s").exit_code == 0


def test_ls_fails_the_items_of_an_archive_that_is_deleted(monkeypatch):
    write_archive("s/0", {"first": [1], "second": [2]})  # one page
    write_archive("s/a", OLD)
    monkeypatch.setattr(printing, "is_stdout_closed", deleted)
    result = run_cli("ls", "s")
    assert result.exit_code == 1 and len(result.stdout.splitlines()) == 2
    assert all(f"'{id}'" in result.stderr for id in OLD)


def write_source(kind, arrays):
    """Gives what a command takes, and the file in it that holds the values."""
    if kind == "hdf5":
        return [write_hdf5("x.h5", arrays)] * 2
    if kind == "npz":
        np.savez("x.npz", **arrays)
        return ["x.npz"] * 2
    if kind == "scp":
        shutil.rmtree("x", ignore_errors=True)
        write_archive("x/a", arrays)
        run_cli("export", "x/a.lca", "-o", "x/k", "--to", "ark")
        return "x/k/feats.scp", "x/k/feats.ark"
    keys = write_bare("x.lca", map(stock_chunks, arrays.values()))
    entry = {"type": "fbank", "num_frames": 20, "num_features": 4, "frame_shift": 0.01}
    entry |= {"sampling_rate": 16000, "start": 0, "duration": 0.2}
    entry |= {"storage_type": "lilcom_chunky", "storage_path": "x.lca"}
    lines = [entry | {"recording_id": key, "storage_key": key} for key in keys]
    Path("x.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return "x.jsonl" if kind == "manifest" else "x.lca", "x.lca"


@pytest.mark.parametrize(
    ("command", "kind"),
    [("stats", kind) for kind in ("hdf5", "npz", "scp", "bare", "manifest")]
    + [("verify", "bare"), ("verify", "manifest")],
)
def test_a_legacy_file_that_changes_is_noticed(run, command, kind):
    _, file = write_source(kind, NEW)
    shutil.move(file, "new")
    source, file = write_source(kind, OLD)
    assert run_cli(command, source).exit_code == 0
    assert_noticed(run(command, source, lambda: os.replace("new", file)), command)


def test_files_of_one_array_each_are_checked_before_they_are_let_go(run, monkeypatch):
    monkeypatch.setattr(watch, "_MAX_SHORT_LIVED", 2)
    os.mkdir("x")
    for id, values in OLD.items():
        np.save(f"x/{id}", values)
    Path("x/log.txt").write_text("a note\n")
    assert_noticed(run("stats", "x", lambda: np.save("x/u0", NEW["u0"])), "stats")
    assert run("stats", "x", lambda: Path("x/log.txt").write_text("another\n")).exit_code == 0


@pytest.mark.parametrize("command", ["ls s", "ls s *[02468]", "export s -o out --to npy"])
def test_large_attributes_are_not_in_memory_together(command, monkeypatch):
    monkeypatch.setattr(scanning, "PAGE_RECORDS", 1024)
    with featstore.Writer("s/a") as writer:
        for n in range(90):
            writer.write(f"u{n}", [n], attrs={"text": "x" * (2**19 if n >= 30 else 1)})
    run_cli("export", "--help")
    tracemalloc.start()
    try:
        assert run_cli(*command.split()).exit_code == 0
        assert tracemalloc.get_traced_memory()[1] < 8 * 2**20  # They take 30 MiB.
    finally:
        tracemalloc.stop()
