"""A lilcom key has no check, yet it must not read another array after a replacement."""

from contextlib import suppress

import numpy as np
import pytest

import featstore
from featstore import CorruptError, Reader, Writer
from samples import assert_same, fbank, on_grid

pytestmark = pytest.mark.usefixtures("no_wait_for_file_times")


def size_of(key):
    return key.partition(",")[2]


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """Four different arrays whose chunks have the same size."""
    by_size = {}
    with Writer(tmp_path_factory.mktemp("twins") / "a", tick_power=-5) as writer:
        for n in range(100):
            values = on_grid(fbank(4, 8, n))
            by_size.setdefault(size_of(writer.write(str(n), values)), []).append(values)
    arrays = max(by_size.values(), key=len)[:4]
    assert len(arrays) == 4
    return arrays


def write(path, arrays, as_samples=False, mode="w"):
    fields = {"mel": {"codec": "lilcom", "tick_power": -5}} if as_samples else None
    with Writer(path, mode, -5 if not as_samples else None, fields=fields) as writer:
        if as_samples:
            return [writer.write(f"u{n}", {"n": 1, "mel": a})["mel"] for n, a in enumerate(arrays)]
        return [writer.write(f"u{n}", array) for n, array in enumerate(arrays)]


def assert_own_array_or_error(path, keys, arrays):
    for key, array in zip(keys, arrays, strict=True):
        assert "@" not in key
        with suppress(CorruptError):
            assert_same(Reader(path).read(key), array)


@pytest.mark.parametrize("as_samples", [False, True])
@pytest.mark.parametrize("kept", [0, 1])
def test_no_earlier_key_reads_the_first_array_that_differs(path, twins, as_samples, kept):
    earlier = []
    for twin in twins:
        arrays = [twins[0]] * kept + [twin]
        keys = write(path, arrays, as_samples)
        for old in earlier:
            assert_own_array_or_error(path, *old)
        assert_same(Reader(path).read(keys[-1]), twin)
        earlier.append((keys, arrays))
    assert len({keys[-1] for keys, _ in earlier}) == 4
    assert not featstore.verify(path).damaged


def test_a_later_record_does_not_take_an_old_key_either(path, tmp_path, twins):
    def write_after_exact(path, label, twin):
        with Writer(path, "w", -5) as writer:
            writer.write("label", np.array([label]))
            return writer.write("u", twin)

    key = write_after_exact(path, 1, twins[0])
    assert write_after_exact(tmp_path / "fresh", 2, twins[1]) == key
    assert_same(Reader(path).read(write_after_exact(path, 2, twins[1])), twins[1])
    with pytest.raises(CorruptError):
        Reader(path).read(key)


@pytest.mark.parametrize("as_samples", [False, True])
def test_the_same_data_gets_the_same_keys_and_bytes(path, twins, as_samples):
    for arrays in (twins, twins[::-1]):
        keys, data = write(path, arrays, as_samples), path.read_bytes()
        assert (write(path, arrays, as_samples), path.read_bytes()) == (keys, data)


def test_the_keys_of_a_remote_archive_are_avoided_too(tmp_path, twins):
    url = f"memory://{tmp_path.name}/a.lca"
    assert write(url, twins[:1]) != write(url, twins[1:2])


def test_so_are_those_of_a_compacted_archive(path, twins):
    old = write(path, twins[:2])
    featstore.remove(path.parent, ["u1"])
    featstore.compact(path.parent)
    assert not path.exists()
    assert not set(old) & set(write(path, twins[2:]))
