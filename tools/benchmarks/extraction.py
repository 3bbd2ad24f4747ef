"""Extraction: scaling over cores, audio from URLs, and the parent's memory."""

import shutil
import tempfile
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import av
import click
import lhotse
import numpy as np
import soundfile
import torch

import featstore
from benchmarks.corpus import audio_argument, audio_files
from benchmarks.measure import (
    alternate,
    in_fresh_process,
    peak_megabytes,
    print_machine,
    print_table,
)
from benchmarks.remote import server_process
from featstore.audio.computing import Computing
from featstore.audio.recording import Recording, Utterance
from featstore.jobs.extraction.from_audio import AudioJob
from featstore.storage.location import Location

Row = tuple[str, str]
FBANK = featstore.Filterbank()


@click.command()
@audio_argument
def main(audio: Path) -> None:
    """`featstore extract` against Lhotse, and against one URL at a time."""
    print_machine()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "audio").mkdir()
        for copy in range(10):
            for file in audio_files(audio):
                (folder / "audio" / f"{copy}-{file.name}").symlink_to(file.resolve())
        print_table(
            ("What", "Result"),
            (row for part in (cores, segments, urls, parent) for row in part(folder)),
        )


def extract_audio(sources: list, out: Path, jobs: int = 1) -> featstore.Report:
    return AudioJob(sources, FBANK).run(out, jobs=jobs)


def assert_close(got: np.ndarray, file: Path) -> None:
    expected = lhotse.Fbank().extract(*soundfile.read(file, dtype="float32"))
    assert np.abs(got - expected).max() < 0.026


def cores(folder: Path) -> Iterator[Row]:
    files, out = audio_files(folder / "audio"), folder / "out"
    cuts = lhotse.CutSet.from_cuts(lhotse.Recording.from_file(file).to_cut() for file in files)
    hours, sizes = sum(cut.duration for cut in cuts) / 3600, []

    def with_lhotse(_: None) -> lhotse.CutSet:
        options = {"storage_type": lhotse.LilcomChunkyWriter, "progress_bar": False}
        return cuts.compute_and_store_features(lhotse.Fbank(), out, 2, **options)

    def check(name: str, _: None, result: lhotse.CutSet | featstore.Report) -> None:
        made = {cut.recording_id: cut for cut in result} if name == "lhotse" else {}
        for file in files[::97]:
            got = made[file.stem].load_features() if made else featstore.open(out)[file.stem]
            assert_close(got, file)
        if name != "lhotse":
            assert result.written == len(files)
            sizes.append(sum(path.stat().st_size for path in out.iterdir()))

    contenders = {
        "one": lambda _: extract_audio([folder / "audio"], out, jobs=1),
        "two": lambda _: extract_audio([folder / "audio"], out, jobs=2),
        "lhotse": with_lhotse,
    }
    seconds = alternate(contenders, [None], check, 2, lambda _: shutil.rmtree(out, True))
    yield (
        f"One job, on {hours:.1f} hours of FLAC",
        f"{hours * 3600 / seconds['one']:,.0f}× real time; {sizes[0] / hours / 1e6:.1f} MB an hour",
    )
    yield "Two jobs ÷ one", f"{seconds['one'] / seconds['two']:.2f}×"
    yield (
        "Two jobs ÷ Lhotse's `compute_and_store_features` with two",
        f"{seconds['lhotse'] / seconds['two']:.1f}×",
    )


def segments(folder: Path) -> Iterator[Row]:
    """Fifty of 10 s each, and fifty that cover the hour."""
    files, out = audio_files(folder / "audio"), folder / "out"
    hour = np.concatenate([soundfile.read(f, dtype="int16")[0] for f in files[:400]])[
        : 3600 * 16_000
    ]
    soundfile.write(folder / "hour.flac", hour, 16_000)
    with av.open(folder / "hour.m4a", "w") as container:
        stream = container.add_stream("aac", 16_000, {"aac_coder": "fast"}, layout="mono")
        frame = av.AudioFrame.from_ndarray(hour[None], "s16", "mono")
        frame.sample_rate = 16_000
        container.mux(stream.encode(frame) + stream.encode(None))

    def check(name: str, _: None, report: featstore.Report) -> None:
        seconds = 3600 if name == "whole" else 50 * int(name)
        assert not report.failed and abs(report.values / 8000 - seconds) < 0.2

    for kind in ("flac", "m4a"):
        sources = {"whole": folder / f"hour.{kind}"}
        for length in (10, 72):
            data = sources[str(length)] = folder / f"{kind}-{length}"
            data.mkdir()
            (data / "wav.scp").write_text(f"hour {sources['whole']}\n")
            lines = (f"s{n} hour {72 * n} {72 * n + length}\n" for n in range(50))
            (data / "segments").write_text("".join(lines))
        calls = {n: lambda _, at=at: extract_audio([at], out, 0) for n, at in sources.items()}
        took = alternate(calls, [None], check, 3, lambda _: shutil.rmtree(out, True))
        yield (
            f"50 segments of an hour of {kind} ÷ the time for the whole file",
            f"{took['10'] / took['whole']:.2f} if they are 14% of it; "
            f"{took['72'] / took['whole']:.2f} if they cover it",
        )


def urls(folder: Path) -> Iterator[Row]:
    files, out = audio_files(folder / "audio")[:200], folder / "out"
    with server_process(folder / "audio", 0.1) as (root, _):
        addresses = [f"{root}/{file.name}" for file in files]

        def one_at_a_time(_: None) -> None:
            with featstore.Writer(out / "serial", tick_power=-5) as writer:
                for file, address in zip(files, addresses, strict=True):
                    with urllib.request.urlopen(address) as reply:
                        recording = Recording("", "", Location(address), 0, data=reply.read())
                    whole = Utterance.whole(recording)
                    writer.write(file.stem, Computing(FBANK, [whole]).features(whole))

        def check(name: str, *_: object) -> None:
            store = featstore.open(out)
            assert len(store) == len(files)
            assert_close(store[files[-1].stem], files[-1])

        contenders = {
            "serial": one_at_a_time,
            "ours": lambda _: extract_audio(addresses, out),
        }
        seconds = alternate(contenders, [None], check, 3, lambda _: shutil.rmtree(out, True))
    yield (
        f"{len(files)} URLs at 100 ms each, one job ÷ one at a time",
        f"{seconds['serial'] / seconds['ours']:.1f}×",
    )


def peak_for(count: int, dest: Path) -> float:
    report = featstore.extract(
        ((f"utterance-{n:012d}", n) for n in range(count)), np.int64, dest, 2
    )
    assert report.written == count
    return peak_megabytes()


def parent(folder: Path) -> Iterator[Row]:
    small, large = (
        in_fresh_process(peak_for, count, folder / str(count)) for count in (30_000, 300_000)
    )
    yield (
        "300,000 items against 30,000",
        f"the parent's peak grows by {(large - small) / 0.27:.0f} bytes an item",
    )
