"""A job that writes to an archive by name can be run again after `compact` has renamed it."""

import os

import numpy as np
import pytest

import featstore

IDS = [f"u{n}" for n in range(6)]


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def job(ids, mode="a", value=0, packed=False):
    """Returns the ids that it wrote."""
    with featstore.Writer("s/rank-0", mode) as writer:
        missing = [id for id in ids if mode != "a" or id not in writer]
        if packed:
            keys = writer.write_many(missing, np.full((len(missing), 4), value))
        else:
            keys = [writer.write(id, np.full(4, value)) for id in missing]
    assert all(featstore.Reader(writer.path).read(key)[0] == value for key in keys)
    return missing


def held():
    return {id: int(array[0]) for id, array in featstore.open("s").items()}


def remove_and_compact(id):
    featstore.remove("s", [id])
    assert featstore.compact("s").archives


@pytest.mark.parametrize("packed", [False, True])
def test_a_resume_appends_to_the_successor_of_any_number_of_compactions(packed):
    job(IDS[:3], packed=packed)
    for count in (4, 5, 6):
        remove_and_compact("u0")
        assert job(IDS[:count], value=count, packed=packed) == ["u0", IDS[count - 1]]
    assert held() == {"u0": 6, "u1": 0, "u2": 0, "u3": 4, "u4": 5, "u5": 6}
    assert len([name for name in os.listdir("s") if name.endswith(".lca")]) == 1


def test_a_resume_starts_again_if_nothing_was_left_to_move():
    job(["u0"])
    remove_and_compact("u0")
    assert job(IDS) == IDS and len(featstore.open("s/rank-0.lca")) == 6


@pytest.mark.parametrize("packed", [False, True])
def test_a_new_archive_of_the_old_name_refuses_the_successors_ids(packed):
    job(IDS[:3], packed=packed)
    remove_and_compact("u2")
    with pytest.raises(featstore.DuplicateIdError, match="u0"):
        job(IDS, "x", 1, packed)
    assert job(IDS, value=2, packed=packed) == IDS[2:]
    assert held() == dict(zip(IDS, [0, 0, 2, 2, 2, 2], strict=True))


def test_replacing_the_archive_replaces_what_was_moved_out_of_it():
    job(IDS)
    remove_and_compact("u2")
    job(IDS[:2], "w", 1)
    assert held() == {"u0": 1, "u1": 1} and not featstore.verify("s").damaged


@pytest.mark.parametrize("is_compacted", [False, True])
@pytest.mark.parametrize("replaced", [IDS[1:2], IDS[:3]])
def test_a_resume_does_not_write_a_replaced_id_again(is_compacted, replaced):
    job(IDS[:3])
    featstore.extract(dict.fromkeys(replaced, 7), lambda n: np.full(4, n), "s", 0, replace=True)
    if is_compacted:
        featstore.compact("s")
    assert job(IDS) == IDS[3:]
    assert held() == dict.fromkeys(IDS, 0) | dict.fromkeys(replaced, 7)
