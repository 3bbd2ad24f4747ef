"""A library call leaves the hooks of the whole process as they are, also while it runs."""

import signal
import sys
import threading
import warnings

import numpy as np
import pytest

import featstore
from featstore.errors import collecting_warnings, warn
from featstore.storage.source import LocalSource


def hooks():
    return warnings.showwarning, sys.unraisablehook, signal.getsignal(signal.SIGINT)


@pytest.mark.parametrize(
    "call",
    [
        lambda: featstore.extract({"a": 1}, lambda _: featstore.open("s")["a"], "out", 0),
        lambda: featstore.convert("s", "out", jobs=0),
        lambda: featstore.export("s", "out", to="npy"),
        lambda: featstore.verify("s"),
        lambda: featstore.recover("s/a.lca", "out.lca"),
    ],
    ids=["extract", "convert", "export", "verify", "recover"],
)
def test_no_hook_is_replaced_during_a_call(call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with featstore.Writer("s/a") as writer:
        writer.write("a", np.arange(6))
    seen, read = set(), LocalSource.read
    monkeypatch.setattr(LocalSource, "read", lambda *given: (seen.add(hooks()), read(*given))[1])
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        before = hooks()
        call()
    finally:
        signal.signal(signal.SIGINT, handler)
    assert seen == {before}


def test_collecting_warnings_leaves_those_of_other_threads_alone():
    with pytest.warns(featstore.FeatstoreWarning) as shown, collecting_warnings() as caught:
        warn("ours")
        thread = threading.Thread(target=warn, args=["theirs"])
        thread.start()
        thread.join()
    assert [str(warning) for warning in caught] == ["ours"]
    assert [str(warning.message) for warning in shown] == ["theirs"]
