"""A key gives its own array or an error, also after its archive is written again."""

import numpy as np
import pytest

import featstore
from samples import assert_same, place_of

SETTINGS = {
    "grid": {"codec": "grid"},
    "relative": {"relative_error": 0.01},
    "lossless": {"codec": "lossless"},
    "field": {},
    "row": {},
    "field of a row": {},
}


def write(path, kind, values):
    """The arrays differ only in their order of frames, so all are stored in as many bytes."""
    with featstore.Writer(path, "w", **SETTINGS[kind]) as writer:
        if "row" in kind:
            rows = np.stack(list(values.values()))
            keys = writer.write_many(list(values), {"x": rows} if "field" in kind else rows)
        else:
            keys = [
                writer.write(id, {"x": x} if kind == "field" else x) for id, x in values.items()
            ]
    return [key["x"] if "field" in kind else key for key in keys]


@pytest.mark.parametrize("kind", SETTINGS)
@pytest.mark.parametrize("change", ["order", "values"])
@pytest.mark.parametrize("is_remote", [False, True])
def test_a_key_never_reads_the_array_that_took_its_place(
    path, kind, change, is_remote, server, rng
):
    a = rng.integers(256, size=(2, 8)).astype("f4" if kind in ("grid", "relative") else "u1")
    b = a[::-1]
    old = write(path, kind, {"a": a, "b": b})
    where = f"{server.url}/{path.name}" if is_remote else path
    info = featstore.open(path).info("a")
    assert old[0] == (info.fields["x"] if "field" in kind else info).key
    first = featstore.Reader(where, handles=featstore.HandleCache()).read(old[0])
    assert np.abs(first - a).max() <= 3 * (kind == "relative")

    new = write(path, kind, {"b": b, "a": a} if change == "order" else {"a": b, "b": a})
    assert place_of(new[0]) == place_of(old[0])
    reader = featstore.Reader(where, handles=featstore.HandleCache())
    for read in (
        lambda: reader.read(old[0]),
        lambda: reader.read(old[0], 1, 2),
        lambda: reader.read_batch([new[0], old[0]]),
    ):
        with pytest.raises(featstore.CorruptError, match="written again"):
            read()
    assert_same(reader.read(place_of(old[0])), reader.read(new[0]))  # as older releases made them


def test_a_lilcom_key_has_only_numbers(writer):
    key = writer.write("a", np.ones((600, 80)), codec="lilcom")
    assert all(map(str.isdigit, key.split(",")))


@pytest.mark.parametrize(
    "check", ["@", "@1234567", "@123456789", "@ABCDEF01", "@12345678@12345678"]
)
def test_a_malformed_check_is_refused(writer, reader, check):
    key = place_of(writer.write("a", np.arange(3)))
    with pytest.raises(featstore.UsageError, match="malformed"):
        reader.read(key + check)


def test_a_key_with_a_check_does_not_read_a_bare_archive(path):
    import lhotse

    with lhotse.LilcomChunkyWriter(path) as writer:
        key = writer.write("a", np.ones((5, 8), "f4"))
    with pytest.raises(featstore.CorruptError, match="written again"):
        featstore.Reader(path).read(f"{key}@00000000")
