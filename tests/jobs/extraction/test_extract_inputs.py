"""`featstore extract` accounts for every file, and keeps nothing from one that changed."""

import json
import os
import shutil
from pathlib import Path

import pytest
import soundfile

import featstore
from encoded import encode, ffmpeg_samples, silent_video
from featstore.audio import computing, lists
from featstore.jobs.extraction.from_audio import AudioJob
from featstore.storage.changes import ChangedError
from samples import assert_same, run_cli, write_audio


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("in")


def extract(*arguments, status=0):
    """The causes of what failed, and of what was left out."""
    result = run_cli("extract", *arguments, "-o", "store", "--json", "-j", 0)
    assert result.exit_code == status, result.stderr
    report = json.loads(result.stdout)
    return [{item["id"]: item["cause"] for item in report[key]} for key in ("failed", "left_out")]


def pointer(server):
    return f"version {server.url}/spec/v1\noid sha256:{'0' * 64}\nsize 1000\n"


def test_m4a_and_webm_give_the_features_of_their_samples():
    for id, data in (("a.m4a", encode("ipod", "aac")), ("b.webm", encode("webm", "libopus"))):
        Path("in", id).write_bytes(data)
        soundfile.write(f"in/{id}.wav", ffmpeg_samples(data), 48_000, "FLOAT")
    assert run_cli("extract", "in", "-o", "store").exit_code == 0
    store = featstore.open("store")
    assert_same(store["a"], store["a.m4a"])
    assert_same(store["b"], store["b.webm"])


def test_every_file_of_a_folder_is_used_left_out_or_failed(server):
    wav = write_audio(Path("in/good.wav"), 2000).read_bytes()
    Path("in/no-suffix").write_bytes(wav)
    Path("in/stray.wav").write_bytes(wav + b"\1\2\3")
    Path("in/cut.dat").write_bytes(wav[:999])
    Path("in/headerless.pcm").write_bytes(wav[44:])
    Path("in/pointer.m4a").write_text(pointer(server))
    Path("in/silent.mp4").write_bytes(silent_video())
    Path("in/notes.txt").write_text(f"see {server.url}/a.wav")
    Path("in/old.scp").write_text(f"a {server.url}/a.wav")
    os.symlink("nowhere", "in/dangling.wav")
    os.mkfifo("in/fifo")
    failed, left_out = extract("in", status=1)
    assert sorted(featstore.open("store")) == ["good", "no-suffix", "stray"]
    assert sorted(failed) == ["cut", "dangling", "headerless", "pointer"]
    assert "Git LFS" in failed["pointer"] and server.requests == []
    names = ["fifo", "notes.txt", "old.scp", "silent.mp4", "stray.wav"]
    assert sorted(left_out) == [f"in/{name}" for name in names]
    printed = run_cli("extract", "in", "-o", "store").stdout
    assert "in/notes.txt: it is not an audio file" in printed


@pytest.mark.parametrize("source", ["in", "in/a.[mw][4ae][avb]*"])
def test_a_rarer_format_gives_way_to_a_usual_one(source):
    write_audio(Path("in/a.wav"), 1600)
    Path("in/a.m4a").write_bytes(encode("ipod", "aac"))
    Path("in/a.webm").write_bytes(encode("webm", "libopus"))
    cause = "in/a.wav already gives the id 'a'."
    assert extract(source) == [{}, {"in/a.m4a": cause, "in/a.webm": cause}]
    assert len(featstore.open("store")["a"]) == 10


def test_a_backup_is_left_out_and_equals_still_clash():
    shutil.copy(write_audio(Path("in/a.wav"), 1600), "in/a.wav.bak")
    assert list(extract("in")[1]) == ["in/a.wav.bak"] and list(featstore.open("store")) == ["a"]
    for name in ("in/b.m4a", "in/b.aac"):
        Path(name).touch()
    result = run_cli("extract", "in", "-o", "store")
    assert result.exit_code == 1 and "'b' from in/b.aac and in/b.m4a" in result.stderr


def test_a_job_that_can_use_nothing_fails():
    Path("in/notes.txt").write_text("no audio")
    result = run_cli("extract", "in", "-o", "store")
    assert result.exit_code == 1 and "1 of other kinds, such as in/notes.txt" in result.stderr
    Path("in/silent.mp4").write_bytes(silent_video())
    assert extract("in", status=1)[0] == {"in/silent.mp4": "it has no audio track."}
    assert "no audio track" in extract("in/silent.mp4", status=1)[0]["silent"]


def test_segments_and_empty_lists_get_a_warning():
    Path("in/wav.scp").write_text(f"a {write_audio(Path('a.wav'), 1600)}")
    assert run_cli("extract", "in/wav.scp", "-o", "store").stderr == ""
    Path("in/segments").write_text("a-1 a 0 0.05")
    Path("empty.scp").write_text("\n")
    result = run_cli("extract", "in/wav.scp", "empty.scp", "-o", "store")
    assert result.exit_code == 0 and "Warning: empty.scp names no recording" in result.stderr
    assert "Warning: in/segments: it is not applied" in result.stderr


@pytest.mark.parametrize("name", ["a.m4a", "a.mp3", "a.m3u8", "a.txt", "a"])
def test_what_a_playlist_or_a_pointer_names_is_never_opened(server, name):
    url = f"{server.url}/{write_audio(Path('b.wav'), 1600)}"
    for text in (
        f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n",
        "ffconcat version 1.0\nfile b.wav\n",
        f"ffconcat version 1.0\nfile {url}\n",
        f"See {url} for the audio.\n",
        pointer(server),
    ):
        Path(name).write_text(text)
        result = run_cli("extract", name, "-o", "store", "-j", 0)
        assert result.exit_code == 1 and server.requests == []
        assert not list(Path("store").glob("*.lca")), text


def test_a_remote_pointer_is_named(server):
    Path("a.wav").write_text(pointer(server))
    assert "Git LFS" in extract(f"{server.url}/a.wav", status=1)[0]["a"]
    assert len(server.requests) == 1


@pytest.mark.parametrize("event", ["overwritten", "shortened", "replaced", "deleted"])
def test_a_recording_that_changes_while_it_is_read_is_not_kept(monkeypatch, event):
    path = write_audio(Path("a.wav"), 2_500_000)  # long enough to be stored in pieces
    other, read_samples = write_audio(Path("b.wav"), 2_500_000, seed=1), computing.read_samples

    def interrupted(*arguments):
        for number, block in enumerate(read_samples(*arguments)):
            yield block
            if number == 8:
                {
                    "overwritten": lambda: shutil.copyfile(other, path),
                    "shortened": lambda: os.truncate(path, 999),
                    "replaced": lambda: os.replace(other, path),
                    "deleted": path.unlink,
                }[event]()

    monkeypatch.setattr(computing, "read_samples", interrupted)
    assert "while it was being read" in extract(path, status=1)[0]["a"]
    assert not list(Path("store").glob("*.lca"))


def test_no_entry_is_taken_from_a_second_version_of_a_list(monkeypatch):
    monkeypatch.setattr(lists, "PAGE_IDS", 2)
    old, new = write_audio(Path("old.wav"), 1600), write_audio(Path("new.wav"), 3200)
    Path("wav.scp").write_text("".join(f"{n}{' ' * 9000}{old}\n" for n in range(8)))

    def rewrite(_):
        Path("wav.scp").write_text("".join(f"{n}{' ' * 9000}{new}\n" for n in range(8)))

    with pytest.raises(ChangedError, match="wav.scp: the file changed"):
        AudioJob(["wav.scp"], featstore.Filterbank()).run("store", jobs=0, progress=rewrite)
    assert {id: len(array) for id, array in featstore.open("store").items()} == {"0": 10, "1": 10}
