"""What counts as a change of a source."""

import dataclasses
import datetime
import decimal
import enum
import itertools
import os
import shutil
import types
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from featstore import UnsupportedError, versions
from featstore.versions import SharedParts, Version


def is_change(before, now):
    recorded = before if isinstance(before, bytes) else Version(before, True).record()
    return Version(now, True).compare(recorded) is None


def test_different_values_have_different_versions():
    values = [
        *(None, "None", True, 1, 1.0, "1", b"1", "", b"", (), {}, set(), range(2), [0, 1], {0, 1}),
        *(["a", "b"], ["ab"], [["a"], "b"], {"a": "b"}, {"b": "a"}, [1, 23], [12, 3], "\ud800"),
        *(np.zeros(4, dtype) for dtype in ("i2", "f2", ml_dtypes.bfloat16, "M8[s]")),
        *(np.zeros(4, dtype) for dtype in (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz)),
        *(np.zeros((2, 2), "i2"), np.arange(4).reshape(2, 2), np.arange(4).reshape(2, 2).T),
        *(np.zeros((0, 3)), np.array([{"a": 1}]), np.array([{"a": 2}]), np.longdouble(3)),
        *(np.zeros(2, [(name, "i4")]) for name in "ab"),
        *(np.datetime64(day) for day in ("2020-01-01", "2020-01-02")),
        *(datetime.date(2020, 1, day) for day in (1, 2)),
        *(
            decimal.Decimal("1.5"),
            decimal.Decimal("2.5"),
            *enum.Enum("Split", {"a": "x", "b": "y"}),
        ),
        *(list(range(5000)), [*range(2500), 0, *range(2501, 5000)]),
    ]
    for one, other in itertools.combinations(values, 2):
        assert Version(one).stamp != Version(other).stamp, (one, other)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        ((1, "a"), [np.int64(1), np.str_("a")]),
        (list(range(20)), list(np.arange(20))),
        (np.arange(6)[::2], np.array([0, 2, 4])),
        (enum.IntEnum("Label", "cat").cat, 1),
        ({"x", "y", "z"}, frozenset("zyx")),
    ],
)
def test_equal_values_have_one_version(one, other):
    assert Version(one).record() == Version(other).record()


def test_a_dataclass_counts_by_the_fields_that_it_compares(tmp_path):
    @dataclasses.dataclass
    class Picture:
        path: Path
        caption: str
        loaded_at: float = dataclasses.field(default=0, compare=False)

    (path := tmp_path / "a.png").write_bytes(b"old")
    recorded = Version(Picture(path, "a cat"), True).record()
    assert not is_change(recorded, Picture(path, "a cat", loaded_at=1))
    assert is_change(recorded, Picture(path, "a dog"))
    path.write_bytes(b"new!")
    assert is_change(recorded, Picture(path, "a cat"))


@pytest.mark.parametrize("library", ["types", "attrs", "pydantic"])
def test_other_classes_that_declare_their_fields_count_by_those(library):
    module, kind = pytest.importorskip(library), types.SimpleNamespace
    if library == "attrs":
        kind = module.make_class("Picture", ["caption"])
    elif library == "pydantic":
        kind = module.create_model("Picture", caption=(str, ...))
    assert not is_change(kind(caption="a cat"), kind(caption="a cat"))
    assert is_change(kind(caption="a cat"), kind(caption="a dog"))


def test_an_image_is_its_pixels():
    image = pytest.importorskip("PIL.Image")
    red, blue = (image.new("RGB", (4, 4), colour) for colour in ("red", "blue"))
    assert not is_change({"image": red}, {"image": red.copy()})
    assert is_change({"image": red}, {"image": blue}) and is_change(red, red.resize((2, 8)))
    assert is_change(red.quantize(), blue.quantize())  # Only their palettes differ.


def test_a_folder_that_is_a_whole_source_is_its_files(tmp_path):
    (tmp_path / "a" / "inner").mkdir(parents=True)
    for name in ("0.png", "inner/1.png"):
        (tmp_path / "a" / name).write_text(name)
    recorded = Version(tmp_path / "a", True).record()
    assert not Version((tmp_path / "a", "0.png"), True).has_files
    assert not Version(str(tmp_path / "a"), True).has_files
    changes = [
        lambda folder: (folder / "inner/1.png").write_text("edited"),
        lambda folder: (folder / "2.png").write_text("added"),
        lambda folder: (folder / "0.png").rename(folder / "00.png"),
        lambda folder: (folder / "0.png").unlink(),
    ]
    for number, change in enumerate(changes):
        copy = shutil.copytree(tmp_path / "a", tmp_path / str(number))
        assert not is_change(recorded, copy)
        change(copy)
        assert is_change(recorded, copy)
    shutil.rmtree(tmp_path / "a")
    assert not is_change(recorded, tmp_path / "a")


def test_a_version_never_changes_between_releases():
    value = ("a cat", 1, 0.5, None, b"x", {"k": np.arange(3, dtype="<i4")})
    assert Version(value).record().hex() == "7d9591582c394d6b"


def test_what_cannot_be_hashed_is_refused_or_else_ignored(tmp_path):
    loop = []
    loop.append(loop)
    for value in (object(), loop, tmp_path):
        with pytest.raises(UnsupportedError):
            Version(value)
        assert not is_change("text", value)
    assert not is_change((object(), "cat"), (object(), "cat"))
    assert is_change((object(), "cat"), (object(), "dog"))
    assert not is_change("http://127.0.0.1/a?signature=1", "http://127.0.0.1/a?signature=2")
    assert is_change("http://127.0.0.1 is down", "http://127.0.0.1 is up")


def read_only(size):
    return np.frombuffer(bytes(size), np.uint8)


@pytest.mark.parametrize(
    ("make", "lifetime"),
    [(np.zeros, None), (np.zeros, 2), (lambda n: ["a"] * n, 2), (bytes, 1), (read_only, 1)],
)
def test_a_large_part_that_sources_share_is_hashed_once(monkeypatch, make, lifetime):
    part, shared = make(2**20 if make in (np.zeros, read_only) else 5000), SharedParts(lifetime)
    first = Version((part, 0), True, shared=shared)
    assert first.stamp == Version((make(len(part)), 0), True, shared=SharedParts()).stamp
    with monkeypatch.context() as patch:
        patch.setattr(versions, "sha256", None)
        patch.setattr(os, "access", None)
        assert Version((part, 1), True, shared=shared).stamp != first.stamp
    if lifetime == 2:  # The next batch hashes it again, and so sees any change.
        part[7] = 1
        assert Version((part, 0), True, shared=shared).stamp != first.stamp


def test_a_key_never_stands_for_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text").write_text("a Kaldi table")
    assert not Version({"text": "a cat"}, True).has_files


def test_a_caption_that_names_a_folder_is_still_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("cat")
    assert is_change("dog", "cat")


@pytest.mark.parametrize("kind", [str, Path])
@pytest.mark.parametrize("count", [1, 2, 12])
def test_a_file_is_its_content(tmp_path, kind, count):
    def source(folder, caption="cat"):
        return [kind(tmp_path / folder / str(n)) for n in range(count)], caption

    (tmp_path / "a").mkdir()
    for n in range(count):
        (tmp_path / "a" / str(n)).write_text(f"file {n}")
    recorded = Version(source("a"), True).record()
    (tmp_path / "a").rename(tmp_path / "b")
    assert not is_change(recorded, source("b")) and is_change(recorded, source("b", "dog"))
    assert not is_change(recorded, source("a")) and is_change(recorded, source("a", "dog"))
    assert is_change(recorded, source("c"))

    recorded, last = Version(source("b"), True).record(), tmp_path / "b" / str(count - 1)
    before = last.stat()
    last.write_bytes(last.read_bytes().upper())  # the same size, and then the same time
    os.utime(last, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert is_change(recorded, source("b"))


def test_a_deleted_file_hides_no_change_of_another(tmp_path):
    source = tmp_path / "audio", tmp_path / "alignment"
    for path in source:
        path.write_text(path.name)
    recorded = Version(source).record()
    source[0].unlink()
    assert Version(source).compare(recorded) == recorded
    source[1].write_text("corrected")
    assert Version(source).compare(recorded) is None


def test_a_file_with_the_same_size_and_times_is_not_read(tmp_path, monkeypatch):
    monkeypatch.setattr(versions._File, "is_settled", True)
    (path := tmp_path / "a").write_text("a")
    recorded = Version(path).record()
    monkeypatch.setattr(versions, "_content_of", None)
    assert Version(path).compare(recorded) == recorded
