"""Every backend keeps the same promises, and says truly what it can do."""

import io
import os
import stat
import subprocess
import sys
import tempfile
from contextlib import closing, suppress
from itertools import count

import fsspec
import numpy as np
import psutil
import pytest

import featstore
from featstore import ExistsError, MissingFileError, UsageError, WrongKindError, system
from featstore.storage import access, source
from featstore.storage.access import backend_of, open_source, statuses
from featstore.storage.location import Location
from featstore.storage.source import ByteRange, read_each
from trials.processes import KILLED

DATA = bytes(range(200))


@pytest.fixture
def memory():
    yield Location("memory://backends")
    if (files := fsspec.filesystem("memory")).exists("/backends"):
        files.rm("/backends", recursive=True)


@pytest.fixture(params=["path", "bucket", "other file system"])
def folder(request, tmp_path, memory):
    kinds = {"path": Location(tmp_path), "bucket": memory}
    return kinds.get(request.param) or Location(f"local://{tmp_path}")


@pytest.fixture
def web(tmp_path, server):
    (tmp_path / "a.bin").write_bytes(DATA)
    return Location(server.url)


def put(location, data=DATA, replace=True):
    with access.whole_file(location, replace) as file:
        file.write(data)
    return location


def content(location):
    file = io.BytesIO(b"longer than the copy" * 20)
    assert backend_of(location).download(location, file)
    return file.getvalue()


def check_reading(file):
    backend, missing = backend_of(file), file.parent.join("missing")
    with closing(backend.open(file)) as opened:
        assert (opened.size, opened.start, opened.read(190, 50)) == (200, DATA[:16], DATA[190:])
        assert (opened.fd >= 0) == file.is_direct
        assert statuses([file])[0][:2] == (200, opened.version_tag)
    with closing(backend.refer(file)) as referred:
        parts = [ByteRange(100, 3), ByteRange(5, 2)]
        assert read_each([(referred, parts)]) == [[DATA[100:103], DATA[5:7]]]
    assert content(file) == DATA and not backend.download(file, io.BytesIO(), limit=199)
    assert backend.exists(file) and not backend.exists(missing) and not backend.is_folder(file)
    assert os.path.exists(file.path) == file.is_local
    for call in (backend.open, lambda at: statuses([file, at])):
        with pytest.raises(MissingFileError, match="missing"):
            call(missing)


def test_a_file_reads_the_same_everywhere(folder):
    check_reading(put(folder.join("a.bin")))


def test_a_web_server_is_read_but_neither_listed_nor_written(web, server):
    file, backend = web.join("a.bin"), backend_of(web)
    check_reading(file)
    server.requests.clear()
    assert not backend.can_list and access.matches(pattern := web.join("*")) == [pattern]
    with pytest.raises(MissingFileError, match="cannot list"):
        backend.list_files(web)
    for write in (put, access.remove_folder, lambda at: backend.open_sink(at, "w")):
        with pytest.raises(UsageError, match="read-only"):
            write(file)
    assert not server.requests


def test_listing_leaves_out_hidden_files_but_removing_does_not(folder):
    inner = folder.join("inner")
    for name in ("b.LCA", "sub/a.lca", "c.txt", ".d.lca", ".hidden/e.lca"):
        put(inner.join(name))
    listed = backend_of(inner).list_files(inner, ".lca")
    assert sorted(listed) == sorted(access.walk(inner, ".lca")) == ["b.LCA", "sub/a.lca"]
    assert listed["b.LCA"].size == len(DATA) and listed["b.LCA"].mtime_ns
    assert [match.basename for match in access.matches(inner.join("*.txt"))] == ["c.txt"]
    assert access.is_folder(inner)
    access.remove_folder(inner)
    assert not access.exists(inner.join(".hidden/e.lca"))


def test_a_file_appears_whole_or_not_at_all(folder):
    file = put(folder.join("a.bin"))
    with pytest.raises(KeyError), access.whole_file(file) as draft:
        draft.write(b"half")
        raise KeyError
    with pytest.raises(ExistsError):
        put(file, b"other", replace=False)
    access.move_file(file, moved := folder.join("b.bin"))
    assert content(moved) == DATA and not access.exists(file)


def test_a_sink_shows_its_bytes_before_the_commit_only_if_it_can_append(folder):
    file, backend = folder.join("a.lca"), backend_of(folder)
    with closing(backend.open_sink(file, "x")) as sink:
        sink.write(0, [b"abc", b"def"])
        sink.write(4, [b"!"])
        assert backend.exists(file) == file.is_local
        sink.commit()
    assert content(file) == b"abcd!"
    with pytest.raises(ExistsError):
        backend.open_sink(file, "x")


def test_files_of_several_backends_keep_their_order_and_their_own_errors(tmp_path, web, memory):
    files = [web.join("a.bin"), put(Location(tmp_path / "b"), b"bb"), put(memory.join("c"), b"ccc")]
    assert [status.size for status in statuses(files)] == [200, 2, 3]
    files.insert(1, web.join("missing"))
    replies = read_each([(backend_of(at).refer(at), [ByteRange(1, 1)]) for at in files])
    assert isinstance(replies.pop(1), MissingFileError) and replies == [[b"\1"], [b"b"], [b"c"]]


@pytest.mark.parametrize("is_named", [False, True])
def test_a_killed_upload_leaves_no_temporary_file(tmp_path, memory, monkeypatch, is_named):
    code = f"""
import os, featstore
from featstore import system
if {is_named}:
    system.open_unnamed = lambda *_: None
writer = featstore.Writer("memory://backends/a")
writer.write("a", [1, 2])
os.kill(os.getpid(), 9)
"""
    ended = subprocess.run([sys.executable, "-c", code], env=os.environ | {"TMPDIR": str(tmp_path)})
    assert ended.returncode == KILLED
    if (fd := system.open_unnamed(str(tmp_path), 0o600)) is not None:
        os.close(fd)
    assert len(os.listdir(tmp_path)) == (is_named or fd is None)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    featstore.Writer("memory://backends/b").close()  # The next writer sweeps a named draft away.
    assert os.listdir(tmp_path) == []


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.posix
def test_a_forked_child_that_ends_leaves_its_parents_upload_whole(memory):
    with featstore.Writer("memory://backends/a") as writer:
        writer.write("a", np.arange(3))
        if not (child := os.fork()):
            try:
                del writer._archive._sink
            finally:
                os._exit(0)
        os.waitpid(child, 0)
    assert featstore.open("memory://backends/a.lca")["a"].tolist() == [0, 1, 2]


def descriptors():
    """Counts all but sockets, since those of earlier tests may close at any time."""
    if os.name == "nt":
        return psutil.Process().num_handles()
    total = 0
    for name in os.listdir("/dev/fd"):
        with suppress(OSError):  # that of the listing itself
            total += not stat.S_ISSOCK(os.fstat(int(name)).st_mode)
    return total


def test_an_interrupt_at_any_bytecode_leaks_no_descriptor_and_is_never_swallowed(tmp_path):
    file, before = put(Location(tmp_path / "a")), descriptors()
    for step in count():
        steps, fired, caught = count(), [], []

        def trace(frame, event, _, step=step, steps=steps, fired=fired):
            if frame.f_code.co_filename not in (
                source.__file__,
                system.open_owned.__code__.co_filename,
            ):
                return None
            frame.f_trace_opcodes = True
            if event in ("call", "opcode") and next(steps) == step:
                fired.append(step)
                raise KeyboardInterrupt
            return trace

        earlier = sys.gettrace()
        try:
            sys.settrace(trace)
            open_source(file).close()
            open_source(file)  # dropped
        except KeyboardInterrupt:
            caught.append(step)
        finally:
            sys.settrace(earlier)
        assert (caught, descriptors()) == (fired, before), step
        if not fired:
            break
    assert step > 100


@pytest.mark.posix
def test_what_is_not_a_plain_file_is_refused_and_left_closed(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    before = descriptors()
    for path, cause in ((tmp_path, "a folder"), (tmp_path / "pipe", "not a plain file")):
        with pytest.raises(WrongKindError, match=cause):
            open_source(Location(path))
        assert descriptors() == before
