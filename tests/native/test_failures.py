"""What must not take the kernel, or its process, down."""

import lilcom
import numpy as np
import pytest

import featstore
from samples import run_python, write_archive, write_bare


@pytest.mark.parametrize("key", ["0,5,5", "1,5,5", "0,5"])
def test_a_slice_by_a_key_with_no_room_for_a_locator_is_refused(path, reader, key):
    good = write_archive(path, {"a": np.ones((9, 3), np.float32)})["a"]
    with pytest.raises(featstore.CorruptError, match="matches no record"):
        reader.read(key, 1, 2)
    with pytest.raises(featstore.CorruptError, match="matches no record"):
        reader.read_batch([good, key], stops=2)


@pytest.mark.parametrize(
    ("columns", "cut", "cause"),
    [(4, 9, r"its \d+ bytes are a malformed lilcom chunk"), (5, 0, r"\(20, 5\).* not \(20, 4\)")],
)
def test_an_error_names_the_chunk_that_does_not_decode_and_why(path, reader, columns, cut, cause):
    good, bad = (lilcom.compress(np.eye(20, n, dtype="f4"), -5, False) for n in (4, columns))
    (key,) = write_bare(path, [[good, bad[: len(bad) - cut], good]])
    assert np.array_equal(reader.read(key, 40), np.eye(20, 4))
    with pytest.raises(featstore.CorruptError, match=rf"a\.lca: key .*chunk 1 .*{cause}.*verify"):
        reader.read(key, 5)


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
