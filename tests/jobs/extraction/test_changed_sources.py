"""A rerun of `extract` notices changed sources, and ids that have none."""

import json
import multiprocessing
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
from click.testing import CliRunner

import featstore
from featstore import Output, extract, versions
from featstore.cli import main
from featstore.jobs import changing


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def encode(text):
    if text == "bad":
        raise ValueError("a bad caption")
    return {"text": text}


def read(path):
    return encode(Path(path).read_text())


def words(text):
    for word in text.split():
        yield Output(word.partition("=")[0], encode(word.partition("=")[2]))


def texts():
    return {id: sample["text"] for id, sample in featstore.open("store").items()}


def run(items, fn=encode, jobs=0, **options):
    return extract(items, fn, "store", jobs, **options)


def counts(report):
    return report.written, report.skipped, [failure.id for failure in report.failed]


def corpus(folder, count):
    return {str(n): f"{folder}/{n}.txt" for n in range(count)}


def write_corpus(count):
    os.mkdir("in")
    for id, path in corpus("in", count).items():
        Path(path).write_text(f"file {id}")


@pytest.mark.parametrize("options", [{}, {"jobs": 2}, {"batch_size": 64}])
def test_a_changed_source_fails_until_sync_computes_it(options):
    fn = (lambda batch: list(map(encode, batch))) if "batch_size" in options else encode
    before = {str(n): f"caption {n}" for n in range(130)}
    run(before, fn, **options)
    changed = [str(n) for n in range(60)]  # So many failures at the start are no reason to stop.
    now = before | dict.fromkeys(changed, "corrected") | {"new": "added"}
    report = run(now, fn, **options)
    assert counts(report) == (1, 70, changed) and "sync=True" in report.failed[0].cause
    assert texts() == before | {"new": "added"}
    report = run(iter(now.items()), fn, sync=True, **options)
    assert counts(report) == (60, 71, []) and report.replaced == 60 and texts() == now
    featstore.compact("store")
    assert counts(run(now, fn, **options)) == (0, 131, [])
    assert len(run(before, fn, **options).failed) == 60


@pytest.mark.parametrize(
    ("count", "jobs"), [(40, 2), pytest.param(10_000, 0, marks=pytest.mark.slow)]
)
def test_moving_or_touching_computes_nothing_and_editing_ten_computes_ten(count, jobs, monkeypatch):
    monkeypatch.setattr(versions._File, "is_settled", True)
    write_corpus(count)
    options = {"fn": lambda paths: list(map(read, paths)), "jobs": jobs, "batch_size": 256}
    run(corpus("in", count), **options)
    os.rename("in", "moved")
    items = corpus("moved", count)
    for path in list(items.values())[::2]:
        os.utime(path, (1e9, 1e9))
    assert counts(run(items, **options)) == (0, count, [])
    with monkeypatch.context() as patch:  # The new paths and times were recorded.
        patch.setattr(versions, "_content_of", None)
        assert counts(run(items, **options)) == (0, count, [])
    for n in range(10):
        Path(items[str(3 * n)]).write_text("edited again")
    os.remove(items["1"])
    assert counts(run(items, sync=True, **options)) == (10, count - 10, [])
    assert list(texts().values()).count("edited again") == 10 and texts()["1"] == "file 1"


def test_only_the_workers_read_the_files_of_new_items(monkeypatch):
    def content(file):
        assert os.getpid() != parent
        return real(file)

    parent, real = os.getpid(), versions._content_of
    write_corpus(4)
    with monkeypatch.context() as patch:
        patch.setattr(versions, "_content_of", content)
        assert counts(run(corpus("in", 4), read, jobs=1)) == (4, 0, [])
    shutil.copytree("in", "copy")
    assert counts(run(corpus("copy", 4), read)) == (0, 4, [])


def test_your_own_version_decides():
    def own(source):
        return source["etag"]

    options = {"fn": lambda source: encode(source["text"]), "version": own, "sync": True}
    run({"a": {"text": "one", "etag": "s3://b/1"}, "b": {"text": "one", "etag": 1}}, **options)
    now = {"a": {"text": "two", "etag": "s3://b/2"}, "b": {"text": "two", "etag": 1}}
    report = run(now | {"c": {"etag": object()}, "d": {}}, **options)
    assert counts(report) == (1, 1, ["c", "d"]) and texts() == {"a": "two", "b": "one"}
    assert "cannot be hashed" in report.failed[0].cause and "KeyError" in report.failed[1].cause
    with pytest.raises(featstore.UsageError, match="version must be a function"):
        run(now, version="v2")


def test_other_sources_and_ids_without_a_version_count_as_unchanged():
    run({"a": object(), "b": "http://127.0.0.1/1"}, lambda _: encode("x"))
    with featstore.Writer("store/more") as writer:
        writer.write("c", encode("x"))
    assert counts(run({"a": object(), "b": "http://127.0.0.1/2", "c": "any"})) == (0, 3, [])


@pytest.mark.parametrize("jobs", [0, 2])
def test_one_value_in_a_large_buffer_that_is_refilled_is_a_change(jobs):
    def items(*values):
        buffer = np.zeros(2**20, np.uint8)
        view = buffer[:]
        view.flags.writeable = False
        for id, value in zip("abc", values, strict=True):
            buffer[7] = value
            yield id, (view, 7)

    def pick(source):
        return encode(str(source[0][source[1]]))

    run(items(1, 2, 3), pick, jobs)
    assert texts() == {"a": "1", "b": "2", "c": "3"}
    assert counts(run(items(1, 9, 3), pick, jobs)) == (0, 2, ["b"])


def test_a_shared_matrix_is_hashed_once_for_a_list_and_warns_for_an_iterator(monkeypatch):
    matrix, hashed, real = np.zeros(2**20, np.uint8), [], versions.sha256
    items = [(str(n), (matrix, n)) for n in range(101)]
    monkeypatch.setattr(versions, "sha256", lambda data: hashed.append(1) or real(data))
    assert run(items, lambda _: encode("x")).written == 101 and len(hashed) == 1
    with pytest.warns(featstore.FeatstoreWarning, match="as a list"):
        assert run(iter(items)).skipped == 101


def test_a_failed_item_keeps_its_old_value_and_version():
    run({"a": "one", "b": "one", "c": "bad"})
    assert counts(run({"a": "bad", "b": "two", "c": "one"}, sync=True)) == (2, 0, ["a"])
    assert texts() == {"a": "one", "b": "two", "c": "one"}
    assert counts(run(texts())) == (0, 3, [])


def test_replace_and_a_removed_id_get_the_new_version():
    run({"a": "one", "b": "one"})
    run({"a": "two"}, replace=True)
    featstore.remove("store", ["b"])
    assert counts(run({"a": "two", "b": "two"})) == (1, 1, [])
    assert counts(run({"a": "one", "b": "one"})) == (0, 0, ["a", "b"])


@pytest.mark.parametrize("is_moved", [False, True])
@pytest.mark.parametrize("text", ["one", "two"])
def test_an_interrupted_sync_never_takes_one_value_for_the_other(monkeypatch, is_moved, text):
    def interrupted(*stores):
        if is_moved:
            real(*stores)
        raise KeyboardInterrupt

    run({"a": "one"})
    real = changing.swap
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(changing, "swap", interrupted)
        run({"a": "two"}, sync=True)
    run({"a": text}, sync=True)
    assert texts() == {"a": text} and counts(run({"a": text})) == (0, 1, [])


def test_an_interrupted_run_has_recorded_what_it_stored():
    def interrupted(path):
        if path == "in/2.txt":
            raise KeyboardInterrupt
        return read(path)

    write_corpus(3)
    with pytest.raises(KeyboardInterrupt):
        run(corpus("in", 3), interrupted)
    Path("in/1.txt").write_text("edited")
    assert counts(run(corpus("in", 3), read)) == (1, 1, ["1"])


def test_setup_and_model_run_once_in_a_sync():
    calls = []
    options = {"model": lambda: calls.append("model"), "setup": lambda: calls.append("setup")}
    run({"a": "one"})
    run({"a": "two", "b": "new"}, lambda text, model, state: encode(text), sync=True, **options)
    assert calls == ["model", "setup"] and texts() == {"a": "two", "b": "new"}


def test_each_shard_syncs_its_own_items():
    for text in ("one", "two"):
        items = dict.fromkeys("abcdefgh", text)
        assert sum(run(items, sync=True, shard=(n, 2)).written for n in (0, 1)) == 8
        assert texts() == items


@pytest.mark.slow
@pytest.mark.posix
def test_shards_that_run_together_take_turns_to_replace():
    def sync(number):
        def after_both_started():
            barrier.wait(60)
            yield from dict.fromkeys("abcdefgh", "two").items()

        # A job looks at its first item only once it has its lock.
        assert not run(after_both_started(), sync=True, shard=(number, 2)).failed

    run(dict.fromkeys("abcdefgh", "one"))
    context = multiprocessing.get_context("fork")
    barrier, shards = context.Barrier(2), [context.Process(target=sync, args=[n]) for n in (0, 1)]
    for shard in shards:
        shard.start()
    for shard in shards:
        shard.join()
    assert [shard.exitcode for shard in shards] == [0, 0] and set(texts().values()) == {"two"}


def test_a_remote_store_has_versions_too():
    url = f"memory://{os.urandom(4).hex()}/store"
    extract({"a": "one", "b": "one"}, encode, url)
    assert counts(extract({"a": "two", "b": "one"}, encode, url)) == (0, 1, ["a"])
    for option in ("sync", "prune"):
        with pytest.raises(featstore.UsageError, match="only in a local folder"):
            extract({"a": "two"}, encode, url, **{option: True})


def test_many_runs_leave_few_files_of_versions():
    for n in range(12):
        run({str(n): "one"})
    assert len(os.listdir("store/.versions")) < 9
    assert len(run(dict.fromkeys(map(str, range(12)), "two")).failed) == 12


# Ids that no source gave


def test_only_prune_removes_an_id():
    run(dict.fromkeys("abcdefghi", "one"))
    for options in ({}, {"sync": True}, {"replace": True}):
        report = run({"a": "one", "b": "bad", "z": "new"}, **options)
        assert (report.orphaned, report.orphaned_ids, report.pruned) == (7, list("cdefg"), 0)
        assert len(texts()) == 10
    report = run({"a": "one", "b": "bad", "z": "new"}, prune=True)
    assert report.pruned == 7 and texts() == {"a": "one", "b": "one", "z": "new"}
    assert run(texts(), prune=True).orphaned == 0


def test_prune_is_refused_unless_it_has_seen_every_source():
    def broken():
        yield "a", "one"
        raise OSError("the list was cut short")

    run({"a": "one", "1": "one"})
    for items, options, message in [
        ({"a": "one"}, {"shard": (0, 2)}, "takes no --shard"),
        ({}, {}, "there are no sources"),
        ({"a": "one", 1: "one"}, {}, "not every source could be listed"),
        ({"x": "bad", "y": "bad", "a": "one"}, {"give_up_after": 1}, "not every source"),
        (broken(), {}, "cut short"),
    ]:
        with pytest.raises((featstore.UsageError, OSError), match=message):
            run(items, prune=True, **options)
    assert len(texts()) == 2


def test_outputs_follow_their_source():
    run({"x": "a=1 b=1 c=1", "y": "d=1", "z": "e=1", "gone": "f=1"}, words)
    now = {"x": "a=2 g=2", "y": "d=1", "z": ""}
    report = run(now, words)
    assert counts(report) == (0, 1, ["x", "z"]) and report.orphaned_ids == ["f"]
    assert sorted(run(now, words, sync=True).orphaned_ids) == list("bcef") and len(texts()) == 7
    featstore.compact("store")
    report = run(now, words, prune=True)
    assert counts(report) == (0, 3, []) and texts() == {"a": "2", "g": "2", "d": "1"}
    assert counts(run(now, words)) == (0, 3, [])


def test_an_unfinished_source_that_changed_is_not_mixed_with_its_old_outputs():
    def halting(text):
        yield next(words(text))
        raise ValueError

    run({"x": "a=1 b=1"}, halting)
    assert counts(run({"x": "a=2 b=2"}, words)) == (0, 0, ["x"])
    run({"x": "a=2 b=2"}, halting, sync=True)
    run({"x": "a=1 b=1"}, words, sync=True)
    assert texts() == {"a": "1", "b": "1"}


# Audio


def write_audio(path, seed):
    soundfile.write(path, np.random.default_rng(seed).normal(0, 0.1, 8000), 16000)


def command(*options, folder="data"):
    result = CliRunner().invoke(main, ["extract", folder, "-o", "store", "-j", "0", *options])
    return result.exit_code, result.output


def report_of(*options, **named):
    output = command("--json", *options, **named)[1]
    report = json.loads(output[output.index("{\n") :])
    return report["written"], [failure["id"] for failure in report["failed"]]


@pytest.fixture
def data():
    os.mkdir("data")
    for seed, name in enumerate("rs"):
        write_audio(f"data/{name}.wav", seed)
    for name, text in {
        "wav.scp": "r data/r.wav\ns data/s.wav\n",
        "segments": "a r 0 0.2\nb r 0.2 0.4\nc s 0 0.3\n",
        "text": "a teh cat\nb two\nc three\n",
        "utt2spk": "a anna\nb anna\nc ben\n",
    }.items():
        Path("data", name).write_text(text)
    assert report_of() == (3, [])


def edit(name, old, new):
    Path("data", name).write_text(Path("data", name).read_text().replace(old, new))


@pytest.mark.parametrize(
    ("change", "ids"),
    [
        (lambda: edit("text", "teh", "the"), ["a"]),
        (lambda: edit("utt2spk", "ben", "carl"), ["c"]),
        (lambda: edit("segments", "0.2 0.4", "0.25 0.45"), ["b"]),
        (lambda: edit("wav.scp", "s data/s", "s data/r"), ["c"]),
        (lambda: write_audio("data/r.wav", 9), ["a", "b"]),
    ],
)
def test_changed_audio_transcripts_speakers_and_segments_are_changes(data, change, ids):
    change()
    assert report_of() == (0, ids)
    assert report_of("--sync") == (len(ids), [])
    os.rename("store", "synced")
    command()
    for id, sample in featstore.open("store").items():
        np.testing.assert_equal(featstore.open("synced")[id], sample)


def test_moved_or_deleted_audio_is_no_change(data):
    edit("wav.scp", "data/", "moved/")
    os.rename("data", "moved")
    assert report_of(folder="moved") == (0, [])
    os.remove("moved/r.wav")
    assert report_of(folder="moved") == (0, [])


@pytest.mark.posix
def test_the_input_of_a_pipe_is_part_of_its_version(data):
    edit("wav.scp", "data/s.wav", "cat data/s.wav | cat |")
    report_of("--run-pipes", "--sync")
    assert report_of("--run-pipes") == (0, [])
    write_audio("data/s.wav", 9)
    assert report_of("--run-pipes") == (0, ["c"])


def test_the_command_names_and_prunes_what_left_the_folder(data):
    edit("segments", "c s 0 0.3\n", "")
    status, output = command()
    assert status == 0 and "1, such as 'c'. --prune removes them." in output
    edit("segments", "0.2 0.4", "0.2 x")
    assert command("--prune")[0] == 2 and len(texts()) == 3
    edit("segments", "0.2 x", "0.2 0.4")
    assert command("--prune")[0] == 0 and list(texts()) == ["a", "b"]
