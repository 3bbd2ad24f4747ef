"""What kills, Ctrl-C and full disks leave of a command's output."""

import errno
import gc
import os
import signal
import sys
import time
import weakref
from pathlib import Path

import numpy as np
import pytest

from featstore import ExistsError, system
from featstore.archive import recovery
from featstore.commands import contents
from featstore.commands.export import exporting as export
from featstore.commands.export import hdf5 as export_formats
from featstore.jobs.interrupts import noting_interrupts
from featstore.storage import durability
from featstore.storage.access import whole_file
from featstore.storage.location import Location
from featstore.store.index import building as indexing
from samples import assert_same, fbank, on_grid, run_cli, write_archive
from trials.processes import KILLED, die, limit_file_size, status_of

ARRAYS = {f"d/u{n}": on_grid(fbank(200, 80, n)) for n in range(3)}
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.fixture(autouse=True)
def _store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_archive("s/a", ARRAYS)


@pytest.fixture(params=["unnamed", "named", "no links"])
def kind(request, monkeypatch):
    """Drafts as on a local disk, as on NFS, and as in some sandboxes."""

    def refuse(*_, **__):
        raise OSError(errno.EXDEV, "no links")

    if (fd := system.open_unnamed(".", 0o600)) is None and request.param != "named":
        pytest.skip("this file system has no files without a name")
    if fd is not None:
        os.close(fd)
    if request.param == "named":
        monkeypatch.setattr(system, "open_unnamed", lambda *_: None)
    elif request.param == "no links":
        monkeypatch.setattr(os, "link", refuse)
    return request.param


def files():
    return sorted(path.as_posix() for path in Path().rglob("*") if path.is_file())


def dying_pieces(column):
    def pieces():
        yield slice(0, 100), contents.read_frames(column, 0, 0, 100)
        die()

    yield pieces()


@pytest.mark.parametrize(
    ("command", "made"),
    [
        ("export s -o out --to hdf5", ["out"]),
        ("export s -o out --to npy", [f"out/{id}.npy" for id in ARRAYS]),
        ("export s -o out --to ark", ["out/feats.ark", "out/feats.scp"]),
        ("recover s/a.lca -o out", ["out.lca"]),
        ("index s", ["s/featstore.index"]),
    ],
)
def test_a_kill_leaves_nothing_that_outlasts_a_rerun(command, made, kind):
    def killed():
        contents.read_pieces, recovery._copy = dying_pieces, die
        if "index" in command:
            indexing._write_buckets = die
        run_cli(*command.split())

    assert status_of(killed) == KILLED
    left = [name for name in files() if name != "s/a.lca"]
    assert all(name.endswith(".draft") for name in left) and bool(left) == (kind == "named")
    assert run_cli(*command.split()).exit_code == 0
    assert files() == sorted(["s/a.lca", *made])
    if "npy" in command:
        assert_same(np.load("out/d/u2.npy"), ARRAYS["d/u2"])


def test_the_draft_of_a_live_writer_is_left_alone(kind):
    with whole_file(Location("x")) as first:
        first.write(b"first")
        with whole_file(Location("x")) as second:
            second.write(b"second")
    assert Path("x").read_bytes() == b"first" and files() == ["s/a.lca", "x"]


def test_the_draft_of_another_machine_gets_a_day():
    young, old = Path(".0123456789abcdef.draft"), Path(".fedcba9876543210.draft")
    for path in (young, old, Path(".notes.draft")):
        path.touch()
        os.utime(path, (0, time.time() - (23 if path == young else 25) * 3600))
    durability.sweep(".")
    assert files() == [str(young), ".notes.draft", "s/a.lca"]


def test_a_file_that_appears_meanwhile_is_not_replaced(kind):
    with pytest.raises(ExistsError), whole_file(Location("x"), replace=False):
        Path("x").write_text("theirs")
    assert Path("x").read_text() == "theirs" and files() == ["s/a.lca", "x"]


@pytest.mark.parametrize("to", ["hdf5", "npy", "ark"])
@pytest.mark.posix
def test_a_full_disk_gives_one_line_and_leaves_nothing(to):
    def limited():
        limit_file_size(50_000)
        result = run_cli("export", "s", "-o", "out", "--to", to)
        assert result.stderr.count("\n") == 1 and "file-size limit" in result.stderr, result.stderr
        os._exit(10 + result.exit_code)

    assert status_of(limited) == 11 and files() == ["s/a.lca"]


@pytest.fixture
def _default_ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def interrupt_in_a_finaliser():
    weakref.finalize(set(), signal.raise_signal, signal.SIGINT)


@pytest.mark.usefixtures("_default_ctrl_c")
@pytest.mark.parametrize(
    "command", ["export s -o out --to hdf5", "export s -o out --to npy", "recover s/a.lca -o out"]
)
def test_ctrl_c_that_python_ignores_still_ends_the_command(command, monkeypatch):
    for module, name in ((export.Export, "_start_writeback"), (recovery, "_copy")):
        monkeypatch.setattr(module, name, lambda *_: interrupt_in_a_finaliser())
    result = run_cli(*command.split())
    assert (result.exit_code, files()) == (130, ["s/a.lca"]) and "Traceback" not in result.stderr


@pytest.mark.usefixtures("_default_ctrl_c")
def test_ctrl_c_at_any_call_of_an_hdf5_export_ends_it():
    def run(at):
        calls = []

        def profile(frame, event, _):
            place = frame.f_code.co_filename
            if event == "call" and (calls or place == export_formats.__file__):
                calls.append(place)
                if len(calls) == at:
                    signal.raise_signal(signal.SIGINT)

        gc.disable()  # A collection would add calls to some runs and not to others.
        sys.setprofile(profile)
        try:
            with noting_interrupts():
                export.export("s", "out", "hdf5")
        finally:
            sys.setprofile(None)
            gc.enable()
        return calls

    run(0)
    os.unlink("out")
    places = [n for n, place in enumerate(run(0), 1) if "h5py" in place or "weakref" in place]
    os.unlink("out")
    assert len(places) > 100
    for at in places[:-1:7]:
        with pytest.raises(KeyboardInterrupt):
            run(at)
        assert files() == ["s/a.lca"], at
