"""A file that changes under a job is noticed."""

import os

import pytest

from featstore.storage.changes import ChangedError, FileVersion, changes
from featstore.storage.location import Location


def test_a_changed_or_deleted_file_is_told_from_an_unchanged_one(path):
    path.write_bytes(b"one")
    version = FileVersion.now(Location(path))
    version.check()
    path.write_bytes(b"other")
    with pytest.raises(ChangedError, match="changed while"):
        version.check()
    path.unlink()
    with pytest.raises(ChangedError, match="was deleted"):
        version.check()


@pytest.mark.parametrize("how", ["in place", "renamed", "folder swapped"])
def test_a_replacement_that_keeps_size_and_time_is_noticed(tmp_path, how):
    old, new = tmp_path / "old" / "a", tmp_path / "new" / "a"
    for path in (old, new):
        path.parent.mkdir()
        path.write_text(path.parent.name)
        os.utime(path, ns=(5, 5))
    version = FileVersion.now(Location(old))
    if how == "in place":
        old.write_text("new")
        os.utime(old, ns=(5, 5))
    elif how == "renamed":
        new.replace(old)
    else:
        old.parent.rename(tmp_path / "gone")
        new.parent.rename(old.parent)
    with pytest.raises(ChangedError, match="changed while"):
        version.check()


def test_new_permissions_and_links_are_no_change(path):
    path.write_bytes(b"one")
    version = FileVersion.now(Location(path))
    path.chmod(0o400)
    os.link(path, path.with_name("backup"))
    assert list(changes([version])) == []


def test_of_many_urls_only_those_that_changed_are_told(server, tmp_path):
    for name in "abc":
        (tmp_path / name).write_text("one")
    versions = [FileVersion.now(Location(f"{server.url}/{name}")) for name in "abc"]
    (tmp_path / "a").write_text("two")
    (tmp_path / "c").unlink()
    found = [(version.location.basename, type(error)) for version, error in changes(versions)]
    assert found == [("a", ChangedError), ("c", ChangedError)]
