"""An archive that another program moves, replaces or deletes while it is being written."""

import os
import shutil

import pytest

import featstore
from featstore import BusyError, FeatstoreWarning, Reader, Writer
from samples import place_of, run_cli, write_archive


def rename(path):
    return path.rename(path.with_name("moved.lca"))


def rename_and_replace(path):
    moved = rename(path)
    shutil.copy(moved, path)
    return moved


def rename_folder(path):
    return path.parent.rename(path.parent.with_name("moved")) / path.name


def link_and_delete(path):
    os.link(path, path.with_name("moved.lca"))
    path.unlink()
    return path.with_name("moved.lca")


MOVES = [rename, rename_and_replace, rename_folder, link_and_delete]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store" / "a.lca"


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("method", ["write", "write_pieces"])
def test_no_key_is_given_after_a_move_and_nothing_is_lost(path, move, method):
    with Writer(path) as writer:
        key = writer.write("a", [1])
        moved = move(path)
        for _ in range(2):
            with pytest.raises(BusyError, match="moved, renamed or replaced"):
                getattr(writer, method)("b", [[2]])
    assert Reader(moved).read(key).tolist() == [1]
    assert run_cli("verify", moved).stdout.endswith("checked: 1 arrays intact, no damage found.\n")


@pytest.mark.parametrize("move", MOVES)
def test_a_move_after_the_last_write_only_warns(path, move):
    with pytest.warns(FeatstoreWarning, match="new name") as caught, Writer(path) as writer:
        writer.write("a", [1])
        moved = move(path)
    assert caught[0].filename == __file__
    assert run_cli("verify", moved).stdout.count("\n") == 1


def test_an_archive_that_is_moved_back_or_touched_goes_on(path, writer):
    moved = rename(path)
    with pytest.raises(BusyError):
        writer.write("a", [1])
    moved.rename(path)
    for number in range(2):
        os.utime(path, (number, number))
        assert Reader(path).read(writer.write(str(number), [number])).tolist() == [number]


def test_a_link_that_is_pointed_elsewhere_counts_as_a_move(path, tmp_path):
    write_archive(path, {"a": [1]})
    link = tmp_path / "link.lca"
    link.symlink_to(path)
    with Writer(link, "a") as writer:
        writer.write("b", [2])
        link.unlink()
        link.symlink_to(shutil.copy(path, tmp_path / "copy.lca"))
        with pytest.raises(BusyError):
            writer.write("c", [3])


def test_another_archive_of_the_same_size_copied_over_it_is_left_alone(path, tmp_path):
    writer, other = Writer(path), Writer(tmp_path / "other")
    assert place_of(writer.write("a", [1])) == place_of(other.write("a", [2]))
    shutil.copyfile(other.path, path)
    os.utime(path, (0, 0))  # The clock may not have ticked.
    before = path.read_bytes()
    for use in (lambda: writer.write("b", [3]), writer.close):
        with pytest.raises(BusyError, match="another program changed"):
            use()
    assert path.read_bytes() == before
    other.close()


@pytest.mark.parametrize("jobs", [0, 1])
@pytest.mark.parametrize(
    ("written", "archive_bytes", "cause"),
    [(2, 2**20, "moved"), (5, 2**20, "moved"), (3, 1, "1 arrays went missing")],
    ids=["open", "after the last item", "closed"],
)
def test_a_job_whose_archive_is_taken_away_fails_and_a_rerun_mends_it(
    path, tmp_path, jobs, written, archive_bytes, cause
):
    def take(report):
        if report.written == written:
            min(path.parent.glob("*.lca")).rename(tmp_path / "taken")

    items = [(str(number), [number]) for number in range(5)]
    with pytest.raises(featstore.StorageError, match=cause):
        featstore.extract(
            items, list, path.parent, jobs, archive_bytes=archive_bytes, progress=take
        )
    featstore.extract(items, list, path.parent, 0)
    assert {id: a.tolist() for id, a in featstore.open(path.parent).items()} == dict(items)
