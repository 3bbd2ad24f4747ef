"""`FeatureCache` in one process: hits, misses, versions, bad input and damage."""

import errno
import os
import pickle
import shutil
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import featstore
from featstore import FeatureCache, system, versions
from featstore.archive.scan import Scanner
from featstore.feature_cache.table import BadTableError, Table, key_of
from featstore.storage.access import open_source
from featstore.storage.location import Location

RNG = np.random.default_rng(0)
MATRIX = RNG.normal(0, 3, (40, 16)).astype("float32")
TOKENS = np.arange(9)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


def never():
    raise AssertionError("it was computed")


def row(n):
    return np.arange(4) + n


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, dict):
        assert list(got) == list(expected)
        for name in expected:
            assert_same(got[name], expected[name])
    elif isinstance(expected, np.ndarray):
        assert (got.dtype, got.shape, got.tobytes()) == (
            expected.dtype,
            expected.shape,
            expected.tobytes(),
        )
        assert got.flags.writeable and got.flags.c_contiguous
    else:
        assert got == expected


def on_machine(monkeypatch, name, folder):
    monkeypatch.setattr(system, "MACHINE", name)
    return FeatureCache(folder)


def flip(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 0x55]))


SAMPLE = {
    "latent": MATRIX,
    "tokens": [1, 2, 3],
    "caption": "a café",
    "long": "x" * 2000,
    "raw": b"\0\1",
    "label": 7,
    "score": np.float32(0.5),
    "flag": True,
}


@pytest.mark.parametrize(
    ("value", "settings"),
    [
        (MATRIX, {}),
        (MATRIX.astype("float64"), {}),
        (MATRIX.T, {"codec": "lossless"}),
        (MATRIX.astype(">f4"), {"codec": "lossless"}),
        (MATRIX, {"codec": "grid", "time_axis": 1}),
        (MATRIX.astype(ml_dtypes.bfloat16), {"relative_error": 0.02}),
        (MATRIX.astype("float16"), {}),
        (np.float32(3), {}),
        (np.zeros((0, 5)), {}),
        (SAMPLE, {}),
        (SAMPLE, {"fields": {"latent": {"relative_error": 0.01}}}),
        ({f"layer{n}": MATRIX[n] for n in range(40)}, {}),  # Its key is too long for a table.
    ],
)
def test_a_miss_returns_what_every_later_read_does(folder, value, settings):
    with FeatureCache(folder, **settings) as cache:
        assert cache.get("a") is None and "a" not in cache and len(cache) == 0 and cache
        first = cache.get("a", lambda: value)
        assert_same(first, cache.get("a", never))
        assert_same(first, pickle.loads(pickle.dumps(cache)).get("a"))
        assert_same(first, featstore.open(folder)["a"])
        assert "a" in cache and 1 not in cache and len(cache) == 1
    assert_same(first, FeatureCache(folder, **settings).get("a"))


def test_a_value_is_rounded_on_a_miss_and_shares_no_memory(folder):
    cache = FeatureCache(folder, tick_power=-4, codec="grid")
    assert_array_equal(cache.get("a", lambda: MATRIX), np.round(MATRIX * 16) / 16)
    assert_array_equal(cache.get("b", lambda: iter([MATRIX[:9], MATRIX[9:]])), cache.get("a"))
    assert not np.shares_memory(FeatureCache(folder / "b").get("c", lambda: TOKENS), TOKENS)


def test_fields_come_in_the_order_of_the_first_value(folder):
    cache = FeatureCache(folder)
    cache.put("a", {"x": row(0), "y": row(1)})
    assert_same(cache.get("b", lambda: {"y": row(3), "x": row(2)}), {"x": row(2), "y": row(3)})
    assert_same(cache.get("b"), {"x": row(2), "y": row(3)})


def test_another_version_is_a_miss(folder):
    cache = FeatureCache(folder)
    cache.put("a", row(0))
    assert cache.get("a", version="cat") is None
    assert_array_equal(cache.get("a", lambda: row(1), version="cat"), row(1))
    assert_array_equal(cache.get("a", never, version="cat"), row(1))
    assert_array_equal(cache.get("a", lambda: row(2), version="tiger"), row(2))
    assert cache.get("a", version="cat") is None
    assert_array_equal(cache.get("a"), row(2))
    assert_array_equal(featstore.open(folder)["a"], row(2))
    assert len(cache) == 1


def test_a_path_stands_for_its_files_content(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(versions._File, "is_settled", True)
    cache, image = FeatureCache(folder), tmp_path / "a.png"
    image.write_bytes(b"one")
    cache.put("a", row(1), (image, "cat"))
    image = image.rename(tmp_path / "moved.png")
    assert_array_equal(cache.get("a", never, version=(image, "cat")), row(1))
    with monkeypatch.context() as patch:  # The new times were noted, so it is not read again.
        patch.setattr(versions, "_content_of", never)
        assert_array_equal(FeatureCache(folder).get("a", version=(image, "cat")), row(1))
    assert cache.get("a", version=(str(image), "cat")) is None
    image.write_bytes(b"three")
    assert_array_equal(cache.get("a", lambda: row(2), version=(image, "cat")), row(2))
    image.unlink()
    assert_array_equal(cache.get("a", never, version=(image, "cat")), row(2))
    assert cache.get("a", version=(image, "dog")) is None


def test_a_value_is_not_stored_if_its_file_changed_while_it_was_computed(folder, tmp_path):
    def compute():
        image.write_bytes(b"other")
        return row(1)

    cache, image = FeatureCache(folder), tmp_path / "a.png"
    image.write_bytes(b"one")
    assert_array_equal(cache.get("a", compute, version=image), row(1))
    assert "a" not in cache


def test_of_two_workers_that_compute_one_id_both_return_the_stored_value(folder):
    def compute():
        FeatureCache(folder).get("a", lambda: row(1), version=1)
        return row(2)

    assert_array_equal(FeatureCache(folder).get("a", compute, version=1), row(1))
    assert_array_equal(featstore.open(folder)["a"], row(1))


def test_a_reader_that_finds_the_first_table_knows_the_fields(folder, monkeypatch):
    def create(location):
        table = real(location)
        assert reader.get("a") is None
        return table

    reader, real = FeatureCache(folder), Table.create
    monkeypatch.setattr(Table, "create", create)
    monkeypatch.setattr("featstore.feature_cache.folder._LISTING_SECONDS", 1000)
    FeatureCache(folder).put("a", {"x": row(1)})
    assert_same(reader.get("a"), {"x": row(1)})


def test_threads_share_a_cache(folder):
    def work(thread):
        for n in range(150):
            found.append(np.array_equal(cache.get(str(n), lambda n=n: row(n)), row(n)))
            cache.put(f"own{thread}", row(n))
            found.append(np.array_equal(cache.get(f"own{thread}"), row(n)))

    cache, found = FeatureCache(folder), []
    threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == [True] * 1200 and len(cache) == 154


def test_machines_share_no_file_and_see_each_others_entries(folder, monkeypatch):
    one = on_machine(monkeypatch, "one", folder)
    one.put("a", row(1))
    assert_array_equal(one.get("a"), row(1))
    two = on_machine(monkeypatch, "two", folder)
    two.put("a", row(2))
    assert_array_equal(one.get("a"), row(2))
    one.put("a", row(3))
    assert_array_equal(two.get("a"), row(3))
    one.close()
    two.close()
    on_machine(monkeypatch, "three", folder).put("b", row(4))
    assert len(list(folder.glob("*.lca"))) == len(list(folder.glob("*.table"))) == 3
    featstore.compact(folder)
    assert len(list(folder.glob("*.table"))) == 1
    one.put("b", row(5))
    for values in (two, featstore.open(folder)):
        assert [values.get(id)[0] for id in "ab"] == [3, 5]


def test_a_tie_goes_to_the_last_archive_by_name(folder, monkeypatch):
    monkeypatch.setattr("featstore.feature_cache.folder.next_generation", lambda _: 5)
    first, second = FeatureCache(folder), FeatureCache(folder)
    first.put("other", row(0))
    second.put("a", row(2))
    first.put("a", row(1))
    for table in folder.glob("*.table"):
        system.unlink(str(table))
    assert FeatureCache(folder).get("a")[0] == featstore.open(folder)["a"][0] == 2


def test_a_new_entry_wins_although_the_clock_went_back(folder, monkeypatch):
    first, second = FeatureCache(folder), FeatureCache(folder)
    first.put("other", row(0))
    second.put("a", row(1))
    monkeypatch.setattr("time.time_ns", lambda: 0)
    first.put("a", row(2))
    assert second.get("a")[0] == featstore.open(folder)["a"][0] == 2


# Bad input


def test_an_exception_in_the_function_comes_through_and_stores_nothing(folder):
    def fail():
        raise error

    cache = FeatureCache(folder)
    for error in (KeyError("no"), OSError(errno.ENOSPC, "full"), featstore.StorageError("ours")):
        with pytest.raises(type(error)) as caught:
            cache.get("a", fail)
        assert caught.value is error
    assert "a" not in cache and not list(folder.glob("*.lca"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"store_attrs": {"vae": "flux"}}, "store_attrs: vae was 'sdxl' and is now 'flux'"),
        ({"store_attrs": None}, "vae was 'sdxl' and is now None"),
        ({"fields": {"x": {"relative_error": 0.02}}}, "x.relative_error was 0.01 and is now 0.02"),
        ({"chunk_frames": 9}, "settings: chunk_frames was None and is now 9"),
    ],
)
def test_other_attributes_or_settings_are_refused_by_name(folder, changes, message):
    settings = {"fields": {"x": {"relative_error": 0.01}}, "store_attrs": {"vae": "sdxl"}}
    FeatureCache(folder, **settings)
    with pytest.raises(featstore.UsageError, match=message):
        FeatureCache(folder, **settings | changes)
    assert featstore.open(folder).attrs == {"vae": "sdxl"}


@pytest.mark.parametrize("version", [object(), ("a", never), {"k": [object()]}, Path(".")])
def test_a_version_that_cannot_be_hashed_is_refused(folder, version):
    cache = FeatureCache(folder)
    with pytest.raises(featstore.UnsupportedError, match="cannot be hashed"):
        cache.get("a", never, version=version)
    with pytest.raises(featstore.UnsupportedError, match="cannot be hashed"):
        cache.put("a", row(0), version)


def test_bad_ids_values_and_folders_are_refused(folder, tmp_path):
    cache = FeatureCache(folder)
    cache.put("a", {"x": row(0)})
    for call, message in [
        (lambda: cache.get(1, never), "an id is text"),
        (lambda: cache.get("b", row(0)), "compute is a function"),
        (lambda: cache.get("b", lambda: None), "cannot store 'b'"),
        (lambda: cache.get("b", lambda: {"y": 1}), "field 'y', which the cache lacks"),
        (lambda: FeatureCache(folder).put("b", row(0)), "has no fields"),
        (lambda: cache.get("b", lambda: (MATRIX, MATRIX)), "a tuple of arrays"),
        (lambda: FeatureCache("s3://bucket/cache"), "not a URL"),
    ]:
        with pytest.raises(featstore.UsageError, match=message):
            call()
    featstore.Writer(tmp_path / "store" / "a").close()
    with pytest.raises(featstore.UsageError, match="not a cache"):
        FeatureCache(tmp_path / "store")
    assert list(featstore.open(folder)) == ["a"]


def test_nothing_else_writes_to_a_cache(folder):
    with FeatureCache(folder) as cache:
        cache.put("a", row(0))
    for call in (
        lambda: featstore.extract({"b": 1}, row, folder, jobs=0),
        lambda: featstore.extract({"b": 1}, row, folder, jobs=0, replace=True),
        lambda: featstore.remove(folder, ["a"]),
        lambda: featstore.Writer(next(folder.glob("*.lca")), "a"),
    ):
        with pytest.raises(featstore.UsageError, match="a cache"):
            call()
    assert list(featstore.open(folder)) == ["a"]


# Damage and a full disk


def test_a_damaged_entry_is_a_miss_and_never_an_older_value(folder):
    cache = FeatureCache(folder)
    cache.put("a", row(1))
    cache.put("a", row(2))
    (archive,) = folder.glob("*.lca")
    flip(archive, archive.stat().st_size - 2)
    assert cache.get("a") is None and "a" not in cache
    assert featstore.verify([folder]).damaged
    assert_array_equal(cache.get("a", lambda: row(3)), row(3))
    assert_array_equal(featstore.open(folder)["a"], row(3))
    cache.close()
    featstore.compact(folder)
    assert not featstore.verify([folder]).damaged


@pytest.mark.parametrize("damage", ["deleted", "emptied", "header", "page", "copied"])
def test_a_lost_table_is_made_again(folder, damage, tmp_path):
    first, second = FeatureCache(folder), FeatureCache(folder)
    for n in range(20):
        second.put(str(n), row(0), version="old")
        first.put(str(n), row(n), version=n)
    (table,) = folder.glob("*.table")
    if damage == "deleted":
        table.unlink()
    elif damage == "emptied":
        table.write_bytes(b"")
    elif damage == "copied":
        folder = shutil.copytree(folder, tmp_path / "b", ignore=shutil.ignore_patterns("*.table"))
    else:
        flip(table, 0 if damage == "header" else 4200)
    for cache in (FeatureCache(folder), first, second):
        assert [cache.get(str(n), never, version=n)[0] for n in range(20)] == list(range(20))
    second.put("0", row(9))
    assert first.get("0")[0] == 9


@pytest.mark.parametrize("damage", ["deleted", "cut", "header"])
def test_the_entries_of_a_lost_archive_are_misses(folder, damage):
    with FeatureCache(folder) as cache:
        for n in range(300):
            cache.put(str(n), row(n))
    (archive,) = folder.glob("*.lca")
    if damage == "header":
        flip(archive, 9)
    else:
        archive.unlink() if damage == "deleted" else os.truncate(archive, 5000)
    assert cache.get("299") is None
    for compute in (row, never):
        assert [cache.get(str(n), lambda n=n: compute(n))[0] for n in range(300)] == [*range(300)]  # noqa: B023


def test_a_folder_that_is_deleted_meanwhile_fills_again(folder):
    cache = FeatureCache(folder)
    cache.put("a", row(1))
    system.remove_tree(str(folder))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert [cache.get("a", lambda: row(2))[0] for _ in range(2)] == [2, 2]
    assert FeatureCache(folder).get("a", never)[0] == 2


@pytest.mark.parametrize("writes", range(5))
def test_on_a_full_disk_get_returns_the_value_with_one_warning(folder, monkeypatch, writes):
    def write_at(fd, offset, data):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(fd, offset, data)

    cache, real, left = FeatureCache(folder), system.write_at, iter(range(writes))
    with monkeypatch.context() as patch, pytest.warns(match="No space left") as caught:
        patch.setattr(system, "write_at", write_at)
        values = [cache.get(id, lambda: MATRIX) for id in "abc"]
        with pytest.raises(featstore.StorageError):
            cache.put("d", MATRIX)
    assert len(caught) == 1
    for id, value in zip("abc", values, strict=True):
        assert_same(value, cache.get(id, lambda: MATRIX))
    assert len(cache) == 3 and not featstore.verify([folder]).damaged


# As a store


def test_compact_drops_the_superseded_entries_once_no_one_writes(folder, tmp_path):
    def value(n):
        return {"x": MATRIX + n, "caption": str(n)}

    first, second, reader = (FeatureCache(folder, fields={"x": {"codec": "grid"}}) for _ in "123")
    for n in range(300):
        first.put(str(n), value(0), version="old")
    expected = {
        str(n): (first, second)[n % 2].get(str(n), lambda n=n: value(n), version=n)
        for n in range(300)
    }
    assert_same(reader.get("7"), expected["7"])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(featstore.open(folder)) == featstore.verify([folder]).intact == 300
    with pytest.raises(featstore.BusyError, match="a writer"):
        featstore.compact(folder)
    first.close()
    second.close()
    size = sum(path.stat().st_size for path in folder.glob("*.lca"))
    report = featstore.compact(folder)
    assert len(report.archives) == 1 and 0.49 < report.freed_bytes / size < 0.51
    assert featstore.compact(folder).archives == []
    featstore.convert(folder, tmp_path / "store", jobs=0)
    for store in (featstore.open(folder), featstore.open(tmp_path / "store")):
        assert sorted(store) == sorted(expected)
        assert_same(store["8"], expected["8"])
    for n in range(300):
        assert_same(reader.get(str(n), never, version=n), expected[str(n)])
    first.put("0", value(5))
    assert reader.get("0")["caption"] == featstore.open(folder)["0"]["caption"] == "5"


@pytest.mark.parametrize("source", ["cache", "cache/*.lca", "."])
def test_convert_takes_only_the_entries_that_win(folder, tmp_path_factory, source):
    first, second = FeatureCache(folder), FeatureCache(folder)
    for cache, id, n in ((first, "a", 0), (first, "b", 0), (second, "a", 1), (first, "b", 2)):
        cache.put(id, row(n))
    report = featstore.convert(folder.parent / source, dest := tmp_path_factory.mktemp("to"), 0)
    assert not report.failed
    assert {id: array[0] for id, array in featstore.open(dest).items()} == {"a": 1, "b": 2}


@pytest.mark.parametrize("make", [row, lambda n: {"x": row(n)}])
def test_a_recovered_archive_can_take_the_damaged_ones_place(folder, tmp_path, make):
    with FeatureCache(folder) as first, FeatureCache(folder) as second:
        for cache, id, n in ((first, "a", 0), (first, "b", 0), (second, "a", 1), (first, "b", 2)):
            cache.put(id, make(n))
    flip(archive := min(folder.glob("*.lca")), 9)
    featstore.recover(archive, tmp_path / "new.lca")
    os.replace(tmp_path / "new.lca", archive)
    first.put("c", make(3))
    for values in (first, featstore.open(folder)):
        for n, id in enumerate("abc", 1):
            assert_same(values.get(id), make(n))
    assert not featstore.verify([folder]).damaged


def test_an_empty_cache_opens_verifies_and_compacts(folder):
    FeatureCache(folder)
    assert len(featstore.open(folder)) == 0 and not featstore.verify([folder]).damaged
    assert featstore.compact(folder).archives == []


def test_the_frozen_tables_are_used(folder):
    shutil.copytree(Path(__file__).parents[2] / "spec/vectors-cache/arrays", folder)
    cache, names = FeatureCache(folder, store_attrs={"model": "m"}), os.listdir(folder)
    found = {id: cache.get(id)[0] for id in ("a", "only", "b", "tie", "last")}
    assert found == {"a": 10, "only": 20, "b": 40, "tie": 50, "last": 70}
    assert cache.get("a", version="v2")[0] == 10 and os.listdir(folder) == names


def test_every_index_is_of_a_kind_that_earlier_releases_refuse(folder):
    for ids in ("ab", "aa"):
        with FeatureCache(folder) as cache:
            for id in ids:
                cache.put(id, row(0))
    featstore.compact(folder)
    cache.put("a", row(1))
    (archive,) = folder.glob("*.lca")
    kinds = b"".join(block.kind for block in Scanner(open_source(Location(archive))))
    assert kinds == b"CCRRCR"


def test_info_describes_a_cache(folder):
    cache = FeatureCache(folder, store_attrs={"vae": "sdxl"})
    for id in "aab":
        cache.put(id, MATRIX)
    command = [sys.executable, "-m", "featstore", "info", folder, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert '"arrays": 2' in done.stdout and "sdxl" in done.stdout and not done.stderr


def test_two_caches_opened_as_one_may_not_share_an_id(tmp_path):
    for name in "ab":
        FeatureCache(tmp_path / name).put("x", row(0))
    with pytest.raises(featstore.DuplicateIdError):
        featstore.open(tmp_path)


# Costs


def test_a_new_worker_reads_no_more_of_a_larger_cache(folder, monkeypatch):
    def counted(function):
        return lambda *given, **named: calls.append(function) or function(*given, **named)

    counts, calls = [], []
    for start, stop in ((0, 300), (300, 2648)):
        with FeatureCache(folder) as cache:
            for n in range(start, stop):
                cache.put(str(n), row(n))
        with monkeypatch.context() as patch, FeatureCache(folder) as cache:
            patch.setattr(system, "read_at", counted(system.read_at))
            patch.setattr(Scanner, "_examine", counted(Scanner._examine))
            calls.clear()
            assert cache.get("7")[0] == 7
            hit = len(calls)
            cache.put("7", row(7))
            counts.append((hit, len(calls)))
    assert counts[1][0] <= counts[0][0] + 4 <= 20 and counts[1][1] < 2 * counts[0][1]


def test_every_flip_in_a_table_is_noticed_or_harmless(tmp_path, monkeypatch):
    monkeypatch.setattr("featstore.feature_cache.table._PAUSES", ())
    table, keys = Table.create(Location(tmp_path / "table")), [key_of(b"a"), key_of(b"b")]
    for key in keys:
        table.put(key, key[::-1])
    for offset in range(4096, 4170):
        flip(table.location.path, offset)
        if offset < 4096 + 7 + 2 * 26:
            with pytest.raises(BadTableError):
                table.get(keys[0])
        else:
            assert [table.get(key) for key in keys] == [key[::-1] for key in keys]
        flip(table.location.path, offset)


def test_a_table_keeps_every_key_whenever_its_writer_stops(tmp_path, monkeypatch):
    def write(page, body):
        real(page, body)
        if RNG.random() < 0.3 and body[0]:
            raise KeyboardInterrupt  # between freezing a page and writing its child

    table, expected = Table.create(Location(tmp_path / "table")), {}
    real, reader, keys = table._write, Table(table.location), [RNG.bytes(12) for _ in range(1500)]
    monkeypatch.setattr(table, "_write", write)
    for number in RNG.integers(0, len(keys), 4000):
        value = RNG.bytes(RNG.integers(1, 400))
        try:
            table.put(keys[number], value)
            expected[keys[number]] = value
        except KeyboardInterrupt:
            pass
        assert reader.get(keys[number]) == expected.get(keys[number])
    assert list(map(Table(table.location).get, keys)) == list(map(expected.get, keys))
