import json
import os
import tracemalloc
from pathlib import Path

import lhotse
import numpy as np
import pytest
import soundfile
import soxr

import featstore
from featstore.audio import recording
from samples import assert_same, run_cli, voice, write_audio

TOLERANCE = 2**-6 + 0.01


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def extract(*arguments, status=0, dest="store"):
    result = run_cli("extract", *arguments, "-o", dest, "--json")
    assert result.exit_code == status, result.stderr
    return {failure["id"]: failure["cause"] for failure in json.loads(result.stdout)["failed"]}


def assert_close(id, samples, extractor=None, rate=16_000, dest="store", tolerance=TOLERANCE):
    expected, got = (extractor or lhotse.Fbank()).extract(samples, rate), featstore.open(dest)[id]
    assert got.shape == expected.shape and np.abs(got - expected).max() < tolerance


def stereo():
    samples = np.stack([voice(9000, 1), voice(9000, 2)], axis=1)
    soundfile.write("two.wav", samples, 16_000, "FLOAT")
    return samples


def test_mfcc_bins_and_resampling():
    write_audio(Path("a.wav"), 50_000, 44_100, subtype="FLOAT")
    extract("a.wav", "--features", "mfcc")
    assert_close("a", soxr.resample(voice(50_000), 44_100, 16_000), lhotse.Mfcc())
    extract("*.wav", "--bins", 40, "--sample-rate", 8000, dest="low")
    fbank = lhotse.Fbank(lhotse.FbankConfig(sampling_rate=8000, num_filters=40))
    assert_close("a", soxr.resample(voice(50_000), 44_100, 8000), fbank, 8000, "low")
    assert "bins was 40" in run_cli("extract", "a.wav", "-o", "low", "--sample-rate", 8000).stderr


def test_channels():
    samples = stereo()
    for channel, expected in (
        ("0", samples[:, 0]),
        ("1", samples[:, 1]),
        ("mean", samples.mean(1)),
    ):
        extract("two.wav", "--channel", channel, dest=channel)
        assert_close("two", expected.copy(), dest=channel)
    assert "no channel 2" in extract("two.wav", "--channel", 2, status=1)["two"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_wav_scp_gives_the_ids_and_its_pipes_never_run(encoding):
    write_audio(Path("my audio/a b.wav"), 9000, subtype="FLOAT")
    lines = ["", "utt-é\tmy audio/a b.wav ", "", "piped touch ran |", "gone no.wav", "alone"]
    Path("wav.scp").write_bytes("\r\n".join(lines).encode(encoding))
    causes = extract("wav.scp", status=1)
    assert set(causes) == {"piped", "gone", "alone"} and not os.path.exists("ran")
    assert "wav.scp, line 4" in causes["piped"] and "shell pipe" in causes["piped"]
    assert_close("utt-é", voice(9000))


def test_a_recording_manifest():
    samples, good = stereo(), lhotse.Recording.from_file("two.wav", "good")
    paths = [write_audio(Path(f"{n}.wav"), 9000, seed=n, subtype="FLOAT") for n in range(2)]
    sources = [lhotse.AudioSource("file", [1 - n], str(path)) for n, path in enumerate(paths)]
    recordings = [
        good,
        lhotse.Recording("split", sources, 16_000, 9000, 9 / 16),
        lhotse.Recording(
            "command", [lhotse.AudioSource("command", [0, 1], "touch ran")], 16_000, 1, 1
        ),
        good.perturb_speed(1.1),
    ]
    lhotse.RecordingSet.from_recordings(recordings).to_file("r.jsonl.gz")
    causes = extract("r.jsonl.gz", "--channel", 1, status=1)
    assert "runs no commands" in causes["command"] and "transforms" in causes["good_sp1.1"]
    assert_close("good", samples[:, 1].copy())
    assert_close("split", voice(9000, 0))
    assert not os.path.exists("ran")


def test_empty_truncated_and_foreign_files_are_failed_items():
    for suffix in ("wav", "flac", "ogg", "mp3", "aiff"):
        write_audio(Path(f"in/good-{suffix}.{suffix}"), 80_000)
        path = write_audio(Path(f"in/cut-{suffix}.{suffix}"), 80_000)
        os.truncate(path, path.stat().st_size * 2 // 3)
    write_audio(Path("in/no-samples.wav"), 0)
    Path("in/empty.wav").touch()
    Path("in/text.wav").write_text("not audio at all")
    piped = bytearray(Path("in/good-wav.wav").read_bytes())
    piped[40:44] = b"\xff" * 4  # as a program leaves it that cannot seek back
    Path("in/good-piped.wav").write_bytes(piped)
    causes = extract("in", status=1)
    assert all(id.startswith("good") for id in featstore.open("store")) and len(causes) == 8
    assert all("truncated" in cause for id, cause in causes.items() if id.startswith("cut"))
    assert "empty" in causes["empty"] and "empty" in causes["no-samples"]
    assert "not audio" in causes["text"]


def test_long_audio_streams_in_bounded_memory():
    with soundfile.SoundFile("long.wav", "w", 16_000, 1) as file:
        for _ in range(30):
            file.write(voice(960_000))
    extract(write_audio(Path("warm-up.wav"), 9000), "-j", 0)
    tracemalloc.start()
    try:
        extract("long.wav", "-j", 0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    store = featstore.open("store")
    assert store.info("long").shape == (180_000, 80) and peak < 180_000 * 80 * 4 / 3
    expected = lhotse.Fbank().extract(
        soundfile.read("long.wav", start=-960_000, dtype="float32")[0], 16_000
    )
    assert np.abs(store.read("long", -5990) - expected[10:]).max() < TOLERANCE


def test_urls_are_fetched_at_once_with_retries_and_only_if_missing(server, monkeypatch):
    monkeypatch.setattr(
        recording, "MAX_DOWNLOAD_BYTES", 5000
    )  # so that the workers fetch the long one
    paths = [write_audio(Path(f"{n}.wav"), 9000 if n == 5 else 2000, seed=n) for n in range(40)]
    urls = [f"{server.url}/{path}?token=secret" for path in [*paths, "gone.wav"]]
    server.delay, server.fault = 0.1, lambda number, path: {3: 503, 9: "short"}.get(number)
    causes = extract(*urls, status=1)
    assert list(causes) == ["gone"] and "404" in causes["gone"] and "secret" not in causes["gone"]
    assert 8 < server.most_busy <= recording.DOWNLOADS_AT_ONCE + 1
    extract(*paths, dest="local")
    for id, array in featstore.open("local").items():
        assert_same(featstore.open("store")[id], array)
    server.requests.clear()
    extract(*urls[:-1])
    assert server.requests == []


def test_shards_on_the_command_line():
    paths = [write_audio(Path(f"{n}.wav"), 2000) for n in range(12)]
    extract(*paths, "--shard", "1/2")
    with pytest.warns(featstore.FeatstoreWarning, match="0/2 of its job did not finish"):
        first = len(featstore.open("store"))
    extract(*paths, "--shard", "2/2")
    assert 0 < first < len(featstore.open("store")) == 12
