"""`featstore extract` on Kaldi's data folders and Lhotse's cuts."""

import json
import os
from pathlib import Path

import lhotse
import numpy as np
import pytest
import soundfile
import soxr

import featstore
from encoded import encode, ffmpeg_samples
from featstore.audio import computing
from featstore.audio.lists import decoded_file
from samples import assert_same, on_grid, run_cli, voice, write_audio

FBANK = featstore.Filterbank()
FILES = {
    "wav.scp": "call audio/call.flac\nphone audio/phone.wav\n",
    "segments": "a-1 call 0.5 2.25\na-2 phone 1 -1\nb-1 call 2.0 9.5 1\nb-2 call 30 31.5\n",
    "text": "a-1 one  two\na-2 trois été\nb-1 四\nb-2\n",
    "utt2spk": "a-1 a\na-2 a\nb-1 b\nb-2 b\n",
}


@pytest.fixture(autouse=True)
def _data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_audio(Path("audio/phone.wav"), 24_000, 8000)
    stereo = np.stack([voice(640_000, 1), voice(640_000, 2)], axis=1)
    soundfile.write("audio/call.flac", stereo, 16_000)
    os.mkdir("data")
    write(**FILES)


def write(**files):
    for name, text in files.items():
        Path("data", name).write_bytes(text if isinstance(text, bytes) else text.encode())


def extract(*arguments, status=0, to="store"):
    result = run_cli("extract", *(arguments or ["data"]), "-o", to, "--json", "-j", 0)
    assert result.exit_code == status, result.stderr
    report = json.loads(result.stdout)
    return [{item["id"]: item["cause"] for item in report[key]} for key in ("failed", "left_out")]


def expected(name, start, end, channel=0):
    samples, rate = soundfile.read(f"audio/{name}", dtype="float32", always_2d=True)
    return on_grid(FBANK(samples[round(start * rate) : round(end * rate), channel], rate))


def test_a_folder_gives_samples_from_one_decoding_of_each_recording(monkeypatch):
    decoded, decode = [], computing.decode
    monkeypatch.setattr(computing, "decode", lambda f, w: decoded.append(f.name) or decode(f, w))
    assert extract() == [{}, {}] and len(decoded) == 2
    store = featstore.open("store")
    assert store.fields == ("features", "text", "speaker")
    for id, text, *place in (
        ("a-1", "one  two", "call.flac", 0.5, 2.25),
        ("a-2", "trois été", "phone.wav", 1, 3),
        ("b-1", "四", "call.flac", 2, 9.5, 1),
        ("b-2", "", "call.flac", 30, 31.5),
    ):
        assert (store[id]["text"], store[id]["speaker"]) == (text, id[0])
        assert_same(store[id]["features"], expected(*place))
    assert extract() == [{}, {}] and len(decoded) == 2


def test_segments_are_near_lhotses_and_its_cuts_give_the_same():
    write(segments="a-1 call 0.503 2.257\nb-2 call 30.00003 31.5\n", text="a-1 x\nb-2 y\n")
    extract()
    recording = lhotse.Recording.from_file("audio/call.flac")
    cuts = lhotse.CutSet.from_cuts(
        lhotse.MonoCut(id, start, duration, channel, recording=recording)
        for id, start, duration, channel in (
            ("a-1", 0.503, 1.754, 0),
            ("right", 3, 1, 1),
            ("b-2", 30.00003, 1.49997, 0),
        )
    )
    cuts.to_file("cuts.jsonl.gz")
    extract("cuts.jsonl.gz", to="cut")
    store, from_cuts = featstore.open("store"), featstore.open("cut")
    for cut in cuts:
        assert np.abs(from_cuts[cut.id] - cut.compute_features(lhotse.Fbank())).max() < 0.05
    for id in store.ids:
        assert_same(store[id]["features"], from_cuts[id])


def test_cuts_that_only_lhotse_can_make_fail_alone():
    both = lhotse.Recording.from_file("audio/call.flac").to_cut().truncate(duration=2)
    cut = lhotse.MonoCut("plain", 0, 1, 0, recording=both.recording)
    odd = [cut.perturb_speed(1.1), cut.pad(duration=3)]
    lhotse.CutSet.from_cuts([*odd, cut, both]).to_file("cuts.jsonl")
    failed, _ = extract("cuts.jsonl", "--channel", 1, status=1)
    assert "transforms" in failed[odd[0].id] and "padded" in failed[odd[1].id]
    store = featstore.open("store")
    assert_same(store["plain"], expected("call.flac", 0, 1))
    assert_same(store[both.id], expected("call.flac", 0, 2, 1))


@pytest.mark.parametrize(("format", "codec"), [("ipod", "aac"), ("mp3", "libmp3lame")])
def test_segments_of_a_compressed_file_are_those_of_its_samples(format, codec):
    Path("audio/packed").write_bytes(data := encode(format, codec))
    soundfile.write("audio/same.wav", ffmpeg_samples(data), 48_000, "FLOAT")
    write(**{"wav.scp": "r audio/packed\n", "mine": "x r 0.5 0.9\ny r 0.1 0.6\n"})
    extract("data/wav.scp", "--segments", "data/mine")
    assert_same(featstore.open("store")["x"], expected("same.wav", 0.5, 0.9))
    assert_same(featstore.open("store")["y"], expected("same.wav", 0.1, 0.6))


def test_a_recording_that_was_cut_short_fails_even_its_early_segments():
    os.truncate("audio/call.flac", os.path.getsize("audio/call.flac") - 5000)
    failed, _ = extract(status=1)
    assert set(failed) == {"a-1", "b-1", "b-2"} and "truncated" in failed["a-1"]


@pytest.mark.parametrize(
    ("name", "line", "cause"),
    [
        ("segments", "x call 39 40.6", "segments, line 5: it reaches 40.60 s, past the end"),
        ("segments", "x call 40.1 40.2", "past the end"),
        ("segments", "x call 1e300 1e301", "past the end"),
        ("segments", "x call 2 1", "segments, line 5: a segment starts"),
        ("segments", "x call nan 1", "segments, line 5: a segment starts"),
        ("segments", "x call 1,5 2", "segments, line 5: a segment has"),
        ("segments", "x", "segments, line 5: a segment has"),
        ("segments", "x nowhere 0 1", "segments, line 5: its recording, 'nowhere', is not in"),
        ("segments", "x call 0 1 2", "no channel 2"),
        ("segments", "x call 1 1.00001", "segments, line 5: the audio is empty"),
        ("text", "", "segments, line 5: 'x' has no line in data/text"),
        ("text", "x a\nx b", "text, line 6: 'x' has another value at data/text, line 5"),
        ("utt2spk", "x", "utt2spk, line 5: there is no speaker"),
    ],
)
def test_a_bad_line_is_named_and_costs_only_its_utterance(name, line, cause):
    more = {"segments": "x call 0 1", "text": "x hello", "utt2spk": "x s", name: line}
    write(**{n: (FILES[n] + text).encode() for n, text in more.items()})
    failed, _ = extract(status=1)
    assert list(failed) == ["x"] and cause in failed["x"]
    assert len(featstore.open("store")) == 4


def test_unused_lines_and_a_slightly_late_end_are_listed():
    write(segments="a-1 call 39 40.3\n", utt2spk="a-1 a\n", text="a-1 x\nb-1 y\n")
    _, left_out = extract()
    assert sorted(left_out) == [
        "audio/call.flac",  # Its second channel
        "data/segments, line 1",
        "data/text, line 2",
        "data/wav.scp, line 2",
    ]
    assert_same(featstore.open("store")["a-1"]["features"], expected("call.flac", 39, 40))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_files_as_windows_saves_them(encoding):
    extract(to="clean")
    write(**{n: f"\n{t}".replace("\n", " \r\n").encode(encoding) for n, t in FILES.items()})
    assert extract() == [{}, {}]
    clean, store = featstore.open("clean"), featstore.open("store")
    np.testing.assert_equal([store[id] for id in store.ids], [clean[id] for id in clean.ids])


def test_the_two_decoding_pipes_and_the_sides_of_a_call():
    soundfile.write("audio/my call.sph", *soundfile.read("audio/call.flac"), format="NIST")
    lines = {
        "left": "flac -c -d -s audio/call.flac |",
        "right": "/opt/kaldi/sph2pipe -f wav -p -c 2 'audio/my call.sph'|",
        "b": "audio/call.flac",
        "mono": "audio/phone.wav",
        "other": "touch ran |",
    }
    for name in FILES:
        os.remove(f"data/{name}")
    write(**{"wav.scp": "".join(f"{id} {text}\n" for id, text in lines.items())})
    write(reco2file_and_channel="right call A\nb call B\nmono phone B\n")
    failed, _ = extract(status=1)
    assert list(failed) == ["other"] and "line 5" in failed["other"] and not os.path.exists("ran")
    store = featstore.open("store")
    for id, channel in (("left", 0), ("right", 1), ("b", 1)):
        assert_same(store[id], expected("call.flac", 0, 40, channel))
    assert_same(store["mono"], expected("phone.wav", 0, 3))


@pytest.mark.parametrize(
    "command",
    [
        "flac -c -d -s a.flac | sox - -t wav - speed 0.9",
        "flac -c -d -s --skip=100 a.flac",
        "flac -c -s a.flac",
        "flac -c -d -s $(id)",
        "flac -c -d -s a.flac; rm b",
        "flac -c -d -s -",
        "flac -c -d -s 'a.flac",
        "sph2pipe -f wav -t 1:2 a.sph",
        "sph2pipe -f wav -c 1 -c 2 a.sph",
        "sph2pipe -f raw a.sph",
        "sox a.wav -t wav -",
        "",
    ],
)
def test_no_other_command_passes_for_a_file(command):
    assert decoded_file(command) is None


def test_speeds_have_kaldis_ids_and_are_resampled_once():
    extract("data", "--speed", "0.9,1.0,1.1")
    store = featstore.open("store")
    assert len(store) == 12 and store["sp0.9-b-1"]["speaker"] == "sp0.9-b"
    assert_same(store["a-1"]["features"], expected("call.flac", 0.5, 2.25))
    samples = soundfile.read("audio/call.flac", dtype="float32")[0][8000:36_000, 0]
    for speed in (0.9, 1.1):
        changed = soxr.resample(samples, 16_000 * speed, 16_000)
        assert len(changed) == round(len(samples) / speed)
        wanted = lhotse.Fbank().extract(changed, 16_000)
        assert np.abs(store[f"sp{speed}-a-1"]["features"] - wanted).max() < 0.05
    assert run_cli("extract", "data", "-o", "other", "--speed", "1,1.0").exit_code == 2


@pytest.mark.filterwarnings("ignore:store is incomplete")
def test_shards_keep_a_recordings_segments_together():
    counts = []
    for number in range(3):
        extract("data", "--shard", f"{number}/3")
        counts.append(len(featstore.open("store")))
    assert counts[-1] == 4 and 2 not in np.diff([0, *counts])


def test_sources_with_different_fields_are_refused_before_anything_is_written():
    result = run_cli("extract", "data", "audio", "-o", "store")
    assert result.exit_code and "same fields" in result.stderr and not os.path.exists("store")


@pytest.mark.parametrize(("source", "seconds"), [("data", 12.75), ("audio", 43)])
def test_a_dry_run_gives_the_hours_and_about_the_size(source, seconds):
    arguments = "extract", source, "--speed", "0.5,1", "--json"
    guess = json.loads(run_cli(*arguments, "--dry-run").stdout)
    assert guess["hours"] == pytest.approx(3 * seconds / 3600) and not guess["hours_are_estimated"]
    assert run_cli(*arguments[:-1], "--dry-run", "-o", "store").exit_code == 0
    assert sorted(os.listdir()) == ["audio", "data"]
    real = json.loads(run_cli(*arguments, "-o", "store").stdout)
    assert guess["stored_bytes"] == pytest.approx(real["stored_bytes"], rel=0.1)


def test_a_dry_run_does_not_pass_for_a_preview_of_pruning():
    result = run_cli("extract", "data", "-o", "store", "--prune", "--dry-run")
    assert result.exit_code == 2 and "what --prune would remove" in result.stderr


def test_stats_by_speaker():
    extract()
    store = featstore.open("store")
    listed = json.loads(run_cli("stats", "store", "--by", "speaker", "--json").stdout)
    assert run_cli("stats", "store", "--by", "speaker", "-o", "cmvn.npz").exit_code == 0
    saved = np.load("cmvn.npz")
    assert sorted(saved["groups"]) == ["a", "b"]
    for row, speaker in enumerate(saved["groups"]):
        frames = np.concatenate([store[f"{speaker}-{n}"]["features"] for n in (1, 2)], dtype=float)
        assert listed["groups"][speaker]["frames"] == saved["frames"][row] == len(frames)
        np.testing.assert_allclose(listed["groups"][speaker]["mean"], frames.mean(0))
        np.testing.assert_allclose(saved["variance"][row], frames.var(0))
    whole = json.loads(run_cli("stats", "store", "--json").stdout)["fields"]["features"]
    np.testing.assert_allclose(listed["variance"], whole["variance"])
    assert "\nb\t79\t" in run_cli("stats", "store", "--by", "speaker").stdout
    assert "'text', 'speaker'" in run_cli("stats", "store", "--by", "features").stderr


def test_a_wav_scp_decides_what_its_folder_holds_even_with_audio_inside():
    extract(to="outside")
    os.rename("audio", "data/audio")
    write(**{"wav.scp": f"call ./data/audio/call.flac\nphone {os.getcwd()}/data/audio/phone.wav"})
    write_audio(Path("data/audio/spare.wav"), 1600)
    assert extract() == [{}, {"data/audio/spare.wav": "data/wav.scp does not name it."}]
    store, outside = featstore.open("store"), featstore.open("outside")
    assert list(store) == list(outside) and store["a-2"]["text"] == "trois été"
    assert_same(store["b-1"]["features"], outside["b-1"]["features"])


@pytest.mark.parametrize("files", [FILES, ["wav.scp", "segments"]])
def test_a_job_that_ignored_the_wav_scp_is_refused_and_can_be_finished_with_a_glob(files):
    os.rename("audio", "data/audio")
    write(**{"wav.scp": FILES["wav.scp"].replace("audio", "data/audio")})
    for name in FILES.keys() - files:
        os.remove(f"data/{name}")
    extract("data/audio/phone.wav")  # what release 2 had stored when it was stopped
    result = run_cli("extract", "data", "-o", "store")
    assert result.exit_code == 2 and "started without data/wav.scp" in result.stderr
    extract("data/audio/*")
    assert sorted(featstore.open("store")) == ["call", "phone"]


def test_a_folder_of_plain_arrays_with_audio_inside_resumes():
    for name in ("segments", "text", "utt2spk"):
        os.remove(f"data/{name}")
    lines = [f"{id} {write_audio(Path(f'data/{id}.wav'), 1600)}\n" for id in "ab"]
    for count in (1, 2):
        write(**{"wav.scp": "".join(lines[:count])})
        extract()
        assert list(featstore.open("store")) == ["a", "b"][:count]


@pytest.mark.parametrize("source", ["audio", "data/wav.scp", "data", "one", "two", "cut"])
def test_a_channel_that_nobody_chose_to_drop_is_listed(source):
    write(segments=FILES["segments"].replace("9.5 1", "9.5"))
    recording = lhotse.Recording.from_file("audio/call.flac")
    lhotse.RecordingSet([recording]).to_file("one.jsonl")
    lhotse.CutSet([recording.to_cut()]).to_file("cut.jsonl")
    paths = ["audio/phone.wav", str(write_audio(Path("right.wav"), 24_000, 8000))]
    sides = [lhotse.AudioSource("file", [n], path) for n, path in enumerate(paths)]
    lhotse.RecordingSet([lhotse.Recording("r", sides, 8000, 24_000, 3.0)]).to_file("two.jsonl")
    source = source if os.path.exists(source) else f"{source}.jsonl"

    def listed(*options, to):
        left_out = extract(source, *options, to=to)[1]
        return [Path(file).as_posix() for file, why in left_out.items() if "channel" in why]

    assert listed(to="default") == ["audio/phone.wav" if "two" in source else "audio/call.flac"]
    assert listed("--channel", 0, to="chosen") == []
    default, chosen = featstore.open("default"), featstore.open("chosen")
    assert default.attrs == chosen.attrs and list(default) == list(chosen)


def test_the_transcripts_of_cuts_are_listed_as_left_out():
    cuts = [lhotse.Recording.from_file("audio/phone.wav", id).to_cut() for id in "ab"]
    lhotse.CutSet(cuts).to_file("bare.jsonl")
    assert extract("bare.jsonl", to="bare") == [{}, {}]
    cuts[1].supervisions = [lhotse.SupervisionSegment("s", "b", 0, 1, text="hi", speaker="anna")]
    lhotse.CutSet(cuts).to_file("cuts.jsonl")
    assert "text and speakers" in extract("cuts.jsonl")[1]["cuts.jsonl"]
