"""`info`, `ls`, `stats`, `plot`, `index` and `export` give for rows what they give for records."""

import json
import sys

import h5py
import ml_dtypes
import numpy as np
import pytest

import featstore
from featstore.store import scan
from samples import assert_same, flip, run_cli
from trials.row_faults import packs_of

COUNT = 30
VECTORS = np.random.default_rng(0).normal(size=(COUNT, 3, 4)).astype(np.float32)
VECTORS[5, 1, 2] = np.nan
COLUMNS = {
    "x": VECTORS,
    "label": np.arange(COUNT) - 3,
    "text": ["é" * (n % 4) for n in range(COUNT)],
    "long": ["word " * (40 + n) for n in range(COUNT)],
    "raw": [bytes([255, n]) for n in range(COUNT)],
}


def part(values, rows):
    return {n: c[rows] for n, c in values.items()} if isinstance(values, dict) else values[rows]


@pytest.fixture(params=[VECTORS, COLUMNS], ids=["arrays", "samples"])
def stores(request, tmp_path, monkeypatch):
    """The same values as packs among records, and as records alone."""
    monkeypatch.setattr(scan, "_GROUP_ROWS", 16)
    for name in ("packed", "records"):
        for file, spans in (("a", [(0, 9), (9, 10), (10, 20)]), ("b", [(20, 21), (21, 30)])):
            with featstore.Writer(tmp_path / name / file, codec="lossless") as writer:
                for start, stop in spans:
                    attrs = [{"n": n} if start else {} for n in range(start, stop)]
                    if name == "packed" and stop - start > 1:
                        ids = range(start, stop) if start else list(map(str, range(stop)))
                        writer.write_many(ids, part(request.param, slice(start, stop)), attrs=attrs)
                        continue
                    for n, own in enumerate(attrs, start):
                        writer.write(str(n), part(request.param, n), attrs=own)
        assert f"Indexed {COUNT} " in run_cli("index", tmp_path / name).stdout
    return tmp_path / "packed", tmp_path / "records"


def report(*args):
    result = run_cli(*args, "--json")
    assert result.exit_code == 0, result.output
    return (
        [json.loads(line) for line in result.stdout.splitlines()]
        if args[0] == "ls"
        else json.loads(result.stdout)
    )


def without(value, *names):
    if isinstance(value, list):
        return [without(one, *names) for one in value]
    if isinstance(value, dict):
        return {name: without(one, *names) for name, one in value.items() if name not in names}
    return value


def test_info_and_ls_agree(stores, server):
    packed, records = stores
    for source in (packed, server.url + "/packed/"):
        for command, *pattern in (["info"], ["ls"], ["ls", "*[09]"]):
            ours, theirs = (report(command, one, *pattern) for one in (source, records))
            own = "bytes", "bits_per_value", "key", "path"
            assert without(ours, *own) == without(theirs, *own)
    for n, line in enumerate(report("ls", packed)):
        key = line["fields"]["x"]["key"] if "fields" in line else line["key"]
        assert_same(featstore.Reader(line["path"]).read(key), VECTORS[n])


@pytest.mark.parametrize("options", [[], ["--vectors"], ["1*"]])
def test_stats_agree(stores, server, options):
    ours, by_url, theirs = (
        report("stats", one, *options) for one in (stores[0], server.url + "/packed/", stores[1])
    )
    assert ours == by_url
    assert without(ours, "mean", "variance", "std") == without(theirs, "mean", "variance", "std")
    for name, own in ours.get("fields", {None: ours}).items():
        for figure in ("mean", "variance"):
            np.testing.assert_allclose(
                own[figure], (theirs["fields"][name] if name else theirs)[figure], 1e-10
            )


def test_exports_agree(stores, server, tmp_path):
    def exported(source, to, *options):
        dest = tmp_path / f"out-{len(list(tmp_path.iterdir()))}"
        assert report("export", source, "-o", dest, "--to", to, *options)["written"] == COUNT
        if to != "hdf5":
            return {p.relative_to(dest): p.read_bytes() for p in dest.rglob(f"*.{to}")}
        found = {}
        with h5py.File(dest) as file:
            file.visititems(
                lambda name, one: found.update(
                    {name: (dict(one.attrs), isinstance(one, h5py.Dataset) and repr(one[()]))}
                )
            )
        return found

    for to, *options in (
        ["hdf5"],
        ["npy"],
        ["ark", *["--field", "x"] * bool(featstore.open(stores[0]).fields)],
    ):
        expected = exported(stores[1], to, *options)
        assert expected
        assert exported(stores[0], to, *options) == expected
        assert exported(server.url + "/packed/", to, *options) == expected


def test_plot_draws_a_row_as_it_draws_a_record(stores, server, tmp_path):
    for n, source in enumerate((server.url + "/packed/", stores[1])):
        assert (
            run_cli("plot", source, "12", "--start", 1, "-o", tmp_path / f"{n}.png").exit_code == 0
        )
    assert (tmp_path / "0.png").read_bytes() == (tmp_path / "1.png").read_bytes()


def test_a_damaged_row_costs_only_itself(stores, tmp_path):
    archive = stores[0] / "a.lca"
    pack = packs_of(archive)[1]
    flip(archive, pack.payload + int(pack.head.bounds()[3 * pack.head.sizes.shape[1]]) - 1)
    result = run_cli("export", stores[0], "-o", tmp_path / "out", "--to", "npy", "--json")
    found = json.loads(result.stdout)
    assert (found["written"], [one["id"] for one in found["failed"]]) == (COUNT - 1, ["12"])
    result = run_cli("stats", stores[0])
    assert result.exit_code == 1
    assert "'12'" in result.stderr and "1 " in result.stderr.splitlines()[-1]


def test_stats_leave_out_rows_of_another_shape_by_name(path):
    with featstore.Writer(path) as writer:
        writer.write_many(["a", "b"], np.ones((2, 3), np.int8))
        writer.write_many(range(5), np.arange(10).reshape(5, 2))
        writer.write_many(["c"], np.ones((1, 0), np.int8))
    found = report("stats", path, "--vectors")
    assert (found["mean"], [one["id"] for one in found["misfits"]]) == ([4, 5], ["a", "b", "c"])


@pytest.mark.parametrize("dtype", [bool, np.uint8, ml_dtypes.bfloat16, ml_dtypes.float8_e8m0fnu])
@pytest.mark.parametrize("shape", [(), (2,)])
def test_stats_take_rows_of_any_real_dtype(path, dtype, shape):
    with featstore.Writer(path) as writer:
        writer.write_many(range(4), np.ones((4, *shape), dtype))
    assert without(report("stats", path), "misfits")["mean"] == np.ones(shape).tolist()


@pytest.mark.parametrize("command", ["verify", "info", "stats"])
def test_no_python_runs_for_each_row(tmp_path, command):
    def calls(count):
        with featstore.Writer(tmp_path / f"{count}" / "a") as writer:
            ids = [f"row {n}" for n in range(count)]
            writer.write_many(
                ids, {"x": np.ones((count, 2), int), "text": ids, "n": np.arange(count)}
            )
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            assert run_cli(command, tmp_path / f"{count}").exit_code == 0
        finally:
            sys.setprofile(None)
        return len(events)

    calls(10)
    assert calls(5000) - calls(1000) < 1000


@pytest.mark.parametrize("command", ["verify", "info", "stats", "ls", "export"])
def test_a_url_costs_few_requests(tmp_path, server, command):
    with featstore.Writer(tmp_path / "s" / "a") as writer:
        writer.write_many(range(200), {"x": np.ones((200, 2)), "n": np.arange(200)}, attrs={"a": 1})
    run_cli("index", tmp_path / "s")
    options = ["-o", tmp_path / "out", "--to", "npy"] * (command == "export")
    assert run_cli(command, server.url + "/s/", *options).exit_code == 0
    assert len(server.requests) < 25


@pytest.mark.parametrize("starts_with_a_record", [False, True])
def test_stats_of_a_table_are_by_column(path, rng, starts_with_a_record):
    vectors = rng.normal(size=(101, 384)) + np.arange(384)
    with featstore.Writer(path) as writer:
        if starts_with_a_record:
            writer.write("first", {"embedding": vectors[0]})
        writer.write_many(range(100), {"embedding": vectors[1:]})
    found = report("stats", path, "--field", "embedding")
    assert np.allclose(found["mean"], vectors[not starts_with_a_record :].mean(0))


def test_stats_of_signals_of_several_lengths_are_of_all_their_values(path):
    with featstore.Writer(path) as writer:
        writer.write_many(range(10), np.ones((10, 3)))
        writer.write("longer", np.full(30, 3.0))
    assert report("stats", path)["mean"] == 2
