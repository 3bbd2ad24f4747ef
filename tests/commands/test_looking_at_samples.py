import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from matplotlib.image import imread

import featstore
from featstore import groups
from featstore.reading import stored_groups
from featstore.storage.location import Location
from featstore.storage.settings import write_settings
from samples import assert_same, fbank, flip, offset_of, on_grid, run_cli

NASTY = "\x1b[31m$\\frac$\n\t\u202e"
SETTINGS = {"mel": {"codec": "grid"}, "codes": {"time_axis": 1}}
SAMPLES = {
    f"spk{n // 2}/u{n}": {
        "label": n * n,
        "mel": on_grid(fbank(frames, 8, n)),
        "codes": np.arange(2 * n + 6, dtype="i2").reshape(2, -1),
        "text": text,
        "blob": bytes(range(n * 9)),
        "score": np.float32(n / 4),
    }
    for n, (frames, text) in enumerate(
        [(1100, "a cat"), (30, NASTY), (90, "a" + "é" * 900), (5, "")]
    )
}


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(samples, name="s/a.lca", **options):
    with featstore.Writer(name, **options) as writer:
        return {id: writer.write(id, sample) for id, sample in samples.items()}


def report(*args, status=0):
    result = run_cli(*args, "--json")
    assert result.exit_code == status, result.stderr
    return json.loads(result.stdout)


def listing(*args):
    lines = run_cli("ls", *args, "--json").stdout.splitlines()
    return {entry["id"]: entry for entry in map(json.loads, lines)}


@pytest.fixture(params=["store", "archive", "remote store", "remote archive"])
def source(request):
    items = list(SAMPLES.items())
    if is_store := "store" in request.param:
        write(dict(items[:3]), fields=SETTINGS)
        write(dict(items[3:]), "s/b.lca", fields=SETTINGS)
        assert report("index", "s")["samples"] == 4
    else:
        write(SAMPLES, fields=SETTINGS)
    name = "s" if is_store else "s/a.lca"
    return f"{request.getfixturevalue('server').url}/{name}" if "remote" in request.param else name


def test_info_describes_each_field(source):
    info = report("info", source)
    fields = info["fields"]
    assert (info["samples"], info["frames"], info["failed"]) == (4, 1225, [])
    assert [(name, field["kind"]) for name, field in fields.items()] == [
        ("label", "number"),
        ("mel", "array"),
        ("codes", "array"),
        ("text", "text"),
        ("blob", "bytes"),
        ("score", "number"),
    ]
    assert fields["mel"]["codecs"] == {"grid at tick_power -5": 4}
    assert (fields["mel"]["shortest"], fields["mel"]["longest"]) == (5, 1100)
    assert (fields["codes"]["shapes"], fields["codes"]["dtypes"]) == ({"(2, T)": 4}, {"int16": 4})
    assert (fields["score"]["dtypes"], fields["score"]["bytes"]) == ({"float32": 4}, 4 * 9)
    assert fields["blob"]["bytes"] == 54 + 4 * 5
    assert info["bytes"] == sum(file.stat().st_size for file in Path("s").glob("*.lca"))
    assert 0 < info["bytes"] - sum(field["bytes"] for field in fields.values()) < 2500
    text = " ".join(run_cli("info", source).stdout.split())
    assert "samples: 4" in text and "field 'mel': kind: array size:" in text
    assert "shapes: (T, 8): 4 frames: 1,225; 5 to 1,100 a sample" in text


def test_ls_gives_shapes_and_the_start_of_values(source):
    lines = [line.split("\t") for line in run_cli("ls", source).stdout.splitlines()]
    assert [line[0] for line in lines] == list(SAMPLES)
    assert lines[0][1:-1] == [
        "label=0",
        "mel=(1100, 8) float32",
        "codes=(2, 3) int16",
        "text='a cat'",
        "blob=b''",
        "score=0.0",
    ]
    assert lines[1][4] == f"text={NASTY!r}" and lines[2][4] == f"text='a{'é' * 39}...'"
    assert lines[2][5] == f"blob={bytes(range(16)) + b'...'!r}"

    listed = listing(source, "spk1/*")
    assert list(listed) == ["spk1/u2", "spk1/u3"]
    path, fields = listed["spk1/u2"]["path"], listed["spk1/u2"]["fields"]
    assert_same(featstore.Reader(path).read(fields["mel"]["key"]), SAMPLES["spk1/u2"]["mel"])
    assert fields["text"] == {
        "kind": "text",
        "bytes": 1801,
        "value": "a" + "é" * 255,
        "shortened": True,
    }
    assert bytes.fromhex(fields["blob"]["value"]) == bytes(range(18))
    assert (fields["label"]["value"], fields["score"]["value"]) == (4, 0.5)


def test_stats_measures_every_array_and_number(source, monkeypatch):
    for module in (groups, stored_groups):
        monkeypatch.setattr(module, "PIECE_BYTES", 10_000)
    fields = report("stats", source)["fields"]
    assert list(fields) == ["label", "mel", "codes", "score"]
    for name, figures in fields.items():
        each = [np.atleast_1d(sample[name]) for sample in SAMPLES.values()]
        frames = np.concatenate([x.T if name == "codes" else x for x in each]).astype("f8")
        assert figures["frames"] == len(frames)
        np.testing.assert_allclose(figures["mean"], frames.mean(0), rtol=1e-12)
        np.testing.assert_allclose(figures["variance"], frames.var(0), rtol=1e-12)
    assert report("stats", source, "--field", "codes") == fields["codes"]
    assert report("stats", source, "spk1/*", "--field", "label")["mean"] == 6.5
    assert "field 'label': 4 frames of 4 samples" in run_cli("stats", source).stdout

    assert "field 'mel'" in run_cli("stats", source, "-o", "cmvn.npz").stdout
    with np.load("cmvn.npz") as saved:
        assert (saved["field"], saved["mean"].tolist()) == ("mel", fields["mel"]["mean"])
    assert run_cli("stats", source, "-o", "x.json", "--field", "score").exit_code == 0
    assert json.loads(Path("x.json").read_text()) == fields["score"]


def test_plot_takes_the_first_array_field_or_the_one_named(source):
    assert "'mel'" in run_cli("plot", source, "spk0/u1", "-o", "a.png").stdout
    assert "'codes'" in run_cli("plot", source, "spk0/u1", "--field", "codes").stdout
    assert not np.array_equal(imread("a.png"), imread("plot.png"))


def test_listing_by_url_costs_one_request_a_sample(server):
    write({str(n): {"x": fbank(9), "text": "a cat", "label": n} for n in range(40)})
    run_cli("index", "s")
    assert len(listing(f"{server.url}/s")) == 40
    assert sum("a.lca" in request.path for request in server.requests) <= 40 + 1


def test_only_the_first_array_field_is_drawn_in_seconds():
    write(SAMPLES)
    write_settings(Location("s"), {"attrs": {"frame_shift": 0.01}})
    for field in ("mel", "codes"):
        run_cli("plot", "s", "spk0/u1", "--field", field, "-o", "a.svg")
        assert ("time (s)" in Path("a.svg").read_text()) == (field == "mel")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("stats s --field Mel", "'Mel', which is not among 'label', 'mel', 'codes', 'text'"),
        ("plot s spk0/u0 --field Mel", "'Mel', which is not among 'label', 'mel'"),
        ("stats s --field text", "'text' is text. Choose an array or a number: 'label', 'mel'"),
        ("plot s spk0/u0 --field blob", "'blob' is bytes"),
        ("plot s spk0/u0 --field label", "the field 'label' of 'spk0/u0' has shape ()"),
        ("stats plain.lca --field mel", "holds plain arrays"),
        ("plot plain.lca a --field mel", "holds plain arrays"),
    ],
)
def test_a_field_that_does_not_fit_is_named(command, message):
    write(SAMPLES)
    write({"a": fbank(3)}, "plain.lca")
    result = run_cli(*command.split())
    assert result.exit_code == 2 and message in result.stderr
    assert not Path("plot.png").exists()


def test_a_store_with_no_arrays_and_odd_names():
    numbers = [2**62 + 1, True, float("nan"), 1j, ml_dtypes.bfloat16(1.5), np.uint64(2**64 - 1)]
    write({str(n): {"text": "x", NASTY: value, "n": n} for n, value in enumerate(numbers)})
    values = [entry["fields"][NASTY]["value"] for entry in listing("s").values()]
    assert values == [2**62 + 1, True, "nan", "1j", 1.5, 2**64 - 1] and values[1] is True
    assert len(report("info", "s")["fields"][NASTY]["dtypes"]) == 6
    assert report("stats", "s")["fields"]["n"]["mean"] == 2.5
    assert report("stats", "s", "-o", "x.npz")["field"] == NASTY
    for command in ("info", "ls", "stats"):
        result = run_cli(command, "s")
        assert result.exit_code == 0 and not {"\x1b", "\u202e"} & set(result.output)

    write({"a": {"text": "x"}}, "t.lca")
    assert report("info", "t.lca")["samples"] == 1
    assert "text or bytes only: 'text'" in run_cli("stats", "t.lca").stderr


def test_a_field_without_figures_costs_only_itself():
    widths = [3, 2, 2, 2]
    write(
        {
            str(n): {"z": np.ones(2, "c8"), "image": np.ones((2, n + 1)), "x": np.full((2, w), n)}
            for n, w in enumerate(widths)
        }
    )
    found = report("stats", "s")
    assert list(found["not_measured"]) == ["z", "image"] and list(found["fields"]) == ["x"]
    assert found["fields"]["x"]["mean"] == [2, 2] and found["fields"]["x"]["arrays_left_out"] == 1
    assert "no figures for the field 'z'" in run_cli("stats", "s").stderr
    result = run_cli("stats", "s", "-o", "x.npz")
    assert result.exit_code == 2 and "field 'z'" in result.stderr and not Path("x.npz").exists()


def test_a_damaged_value_costs_only_its_sample():
    keys = write(SAMPLES)
    flip("s/a.lca", Path("s/a.lca").read_bytes().index(b"a cat"))
    result = run_cli("ls", "s")
    assert [line.split("\t")[0] for line in result.stdout.splitlines()] == list(SAMPLES)[1:]
    assert result.exit_code == 1 and "'spk0/u0'" in result.stderr and "'text'" in result.stderr
    assert [failure["id"] for failure in report("info", "s", status=1)["failed"]] == ["spk0/u0"]

    flip("s/a.lca", offset_of(keys["spk1/u2"]["mel"]) + 9)
    result = run_cli("stats", "s")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "'spk1/u2'" in result.stderr and "'mel'" in result.stderr
    assert report("stats", "s", "--field", "label")["frames"] == 4
