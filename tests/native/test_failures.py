"""What must not take the kernel, or its process, down."""

import numpy as np
import pytest

import featstore
from samples import run_python, write_archive


@pytest.mark.parametrize("key", ["0,5,5", "1,5,5", "0,5"])
def test_a_slice_by_a_key_with_no_room_for_a_locator_is_refused(path, reader, key):
    good = write_archive(path, {"a": np.ones((9, 3), np.float32)})["a"]
    with pytest.raises(featstore.CorruptError, match="matches no record"):
        reader.read(key, 1, 2)
    with pytest.raises(featstore.CorruptError, match="matches no record"):
        reader.read_batch([good, key], stops=2)


def test_a_process_exits_cleanly_while_daemon_threads_decompress(path, rng):
    code = """if True:
        import featstore, sys, threading
        def read():
            while True:
                featstore.Reader(sys.argv[1]).read_batch([sys.argv[2]] * 16)
                has_read.release()
        has_read = threading.Semaphore(0)
        for _ in range(4):
            threading.Thread(target=read, daemon=True).start()
        for _ in range(8):
            has_read.acquire()
    """
    key = write_archive(path, {"a": rng.integers(0, 999, (3000, 80), np.int16)})["a"]
    result = run_python(code, path, key)
    assert (result.returncode, result.stderr) == (0, "")
