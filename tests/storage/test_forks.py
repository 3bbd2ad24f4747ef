import importlib
import os
import sys
import threading

import pytest

from samples import fbank, run_python, write_archive, write_hdf5

FORK_DURING_FIRST_USE = """
import os, signal, sys, threading, time, warnings
import featstore
folder, url = sys.argv[1:]
warnings.simplefilter("ignore", DeprecationWarning)


def batches():
    store = featstore.open(folder + "/a.lca")
    next(store.batches(featstore.BatchSampler(store.lengths, batch_size=1)))


def write():
    with featstore.Writer(f"memory://{os.getpid()}/a") as writer:
        writer.write("a", [1.0])


class Slow:
    "Holds the thread inside one import, until the fork is under way."

    def find_spec(self, name, *_):
        if name == module and not reached.is_set():
            spec = next(filter(None, (f.find_spec(name, *_) for f in sys.meta_path[1:])))
            run = spec.loader.exec_module
            spec.loader.exec_module = lambda m: (reached.set(), time.sleep(0.1), run(m))
            return spec


def status_of(work):
    if not (pid := os.fork()):
        signal.alarm(30)
        work()
        os._exit(0)
    return os.waitpid(pid, 0)[1]


def trial():
    sys.meta_path.insert(0, Slow())
    threading.Thread(target=use, daemon=True).start()
    assert reached.wait(20), module
    os._exit(status_of(use) != 0)


reached = threading.Event()
for module, use in {
    "concurrent.futures.thread": batches,
    "h5py._hl.files": lambda: featstore.Reader(folder + "/a.h5").read("a"),
    "aiohttp.client": lambda: featstore.open(url + "/a.lca")["a"],
    "fsspec.implementations.memory": write,
}.items():
    print(module in sys.modules or status_of(trial))
"""


def test_a_child_forked_during_a_first_use_can_do_the_same(tmp_path, server):
    write_archive(tmp_path / "a", {"a": fbank(9)})
    write_hdf5(tmp_path / "a.h5", {"a": fbank(9)})
    result = run_python(FORK_DURING_FIRST_USE, tmp_path, server.url)
    assert (result.stdout.split(), result.stderr) == (["0"] * 4, "")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_fork_does_not_wait_for_a_program_that_runs_inside_an_import(tmp_path, monkeypatch):
    (tmp_path / "program.py").write_text("import sys; sys.began.set(); sys.may_end.wait(30)")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("began", "may_end"):
        monkeypatch.setattr(sys, name, threading.Event(), raising=False)
    thread = threading.Thread(target=importlib.import_module, args=["program"])
    thread.start()
    sys.began.wait()
    if not (pid := os.fork()):
        os._exit(0)
    was_importing = thread.is_alive()
    sys.may_end.set()
    thread.join()
    del sys.modules["program"]
    assert (was_importing, os.waitpid(pid, 0)[1]) == (True, 0)


FORK_DURING_A_CACHED_PROPERTY = """
import os, signal, sys, threading, warnings
import featstore
from featstore.store.view import View
warnings.simplefilter("ignore", DeprecationWarning)
store, inside = featstore.open(sys.argv[1]), threading.Event()


def stay_inside(frame, event, _):
    if event == "call" and frame.f_code is View.lengths.func.__code__:
        inside.set()
        threading.Event().wait()


threading.Thread(target=lambda: (sys.setprofile(stay_inside), store.lengths), daemon=True).start()
assert inside.wait(20)
if not (pid := os.fork()):
    signal.alarm(20)
    os._exit(int(store.lengths[0]))
print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"""


def test_a_child_forked_while_a_thread_finds_the_lengths_finds_them_too(tmp_path):
    write_archive(tmp_path / "a", {"a": fbank(7)})
    assert run_python(FORK_DURING_A_CACHED_PROPERTY, tmp_path / "a.lca").stdout == "7\n"
