"""The compact set of ids answers exactly as a Python set does."""

import random
import tracemalloc

import pytest

from featstore import idset
from featstore.format.row_ids import as_row_ids, texts_of
from featstore.idset import IdSet


@pytest.mark.parametrize("do_hashes_collide", [False, True])
def test_any_mix_of_calls_agrees_with_a_set(monkeypatch, do_hashes_collide):
    monkeypatch.setattr(idset, "PAGE_IDS", 20)
    if do_hashes_collide:
        monkeypatch.setattr(idset, "_PRIME", 1)
    rng, ids, model = random.Random(0), IdSet(), set()

    def any_id():
        return rng.choice(["", "", "0", "é-"]) + str(rng.randrange(2000))

    for _ in range(25 if do_hashes_collide else 150):
        for id in [any_id() for _ in range(12)]:
            assert ids.add(id) == (id not in model)
            model.add(id)
        start, count = rng.randrange(2000), rng.choice([0, 3, 40, 100])
        many = rng.choice([range(start, start + count), as_row_ids(any_id() for _ in range(count))])
        texts = texts_of(many)
        expected = [id in model or id in texts[:n] for n, id in enumerate(texts)]
        assert ids.repeats(many).tolist() == expected
        if rng.random() < 0.5:
            ids.update(many)
            model.update(texts)
    assert all(id in ids for id in model)
    assert not any(other in ids for other in ("", "\ud800", 7, "x"))


def test_ids_of_any_length_are_found_singly_after_they_were_added_together():
    texts, ids = ["a", "\U0010ffff" * 16_383, *(f"utt-{n}" for n in range(20))], IdSet()
    ids.update(as_row_ids(texts))
    assert all(id in ids for id in texts)


def test_an_id_takes_a_few_bytes_and_a_range_none():
    ids = IdSet()
    tracemalloc.start()
    ids.update(range(10**12))
    for start in range(0, 100_000, 10_000):
        ids.update(as_row_ids(f"speaker-7/utterance-{n}" for n in range(start, start + 10_000)))
    used = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert used < 12 * 100_000
