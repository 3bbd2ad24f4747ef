from dataclasses import asdict
from typing import Any

import click

from featstore.audio.filterbank import KINDS, Filterbank
from featstore.cli import options, printing
from featstore.codecs.precision import SPEECH_TICK_POWER
from featstore.jobs.extraction.from_audio import WHISPER_TICK_POWER, AudioJob, Estimate
from featstore.jobs.report import Report

_EXECUTION = ("jobs", "timeout", "shard", "archive_bytes", "ray", "replace")


def _parse_channel(ctx: click.Context, param: click.Parameter, text: str) -> int | str:
    if text != "mean" and not text.isdecimal():
        raise click.BadParameter("it is a number from 0, or mean.")
    return text if text == "mean" else int(text)


def _parse_speeds(ctx: click.Context, param: click.Parameter, text: str) -> tuple[float, ...]:
    try:
        speeds = tuple(map(float, text.split(",")))
    except ValueError:
        speeds = ()
    if not speeds or len(set(speeds)) < len(speeds) or not all(0.1 <= s <= 10 for s in speeds):
        raise click.BadParameter(
            "it is a list of different factors from 0.1 to 10, as 0.9,1.0,1.1."
        )
    return speeds


@click.command("extract")
@click.argument("sources", nargs=-1, required=True, metavar="AUDIO...")
@options.store
@options.jobs
@click.option("--features", type=click.Choice(KINDS), default="fbank", show_default=True)
@click.option("--bins", type=int, metavar="N", help="Mel bins.  [default: 80, or 23 for mfcc]")
@click.option(
    "--coefficients", default=13, show_default=True, metavar="N", help="MFCCs in a frame."
)
@click.option(
    "--sample-rate", default=16_000, show_default=True, metavar="HZ", help="Resample to this."
)
@click.option(
    "--channel",
    default="0",
    show_default=True,
    metavar="N",
    callback=_parse_channel,
    help="The channel to use, or mean.",
)
@click.option("--segments", metavar="FILE", help="Kaldi's list of segments, for a wav.scp.")
@click.option(
    "--speed",
    "speeds",
    default="1.0",
    metavar="FACTORS",
    callback=_parse_speeds,
    help="Store a copy at each speed, such as 0.9,1.0,1.1.",
)
@click.option(
    "--dry-run", is_flag=True, help="Give the hours and estimate the size. Write nothing."
)
@click.option(
    "--codec",
    type=options.CODEC,
    default="auto",
    help="grid gives lilcom's values, smaller and faster.  [default: auto, which is lilcom]",
)
@click.option(
    "--tick-power",
    type=options.TICK_POWER,
    metavar="N",
    help="Round to multiples of 2**N.  "
    f"[default: {SPEECH_TICK_POWER}, or {WHISPER_TICK_POWER} for whisper]",
)
@options.relative_error
@options.chunk_frames
@click.option(
    "--timeout", type=float, metavar="SECONDS", help="Fail a recording that takes longer."
)
@click.option("--shard", metavar="K/N", help="Do one of N parts, as a job of a Slurm array.")
@options.replace
@options.map_prefix
@options.archive_bytes
@options.ray
@options.storage_options
@options.as_json
def command(
    sources: tuple[str, ...],
    output: str | None,
    features: str,
    bins: int | None,
    coefficients: int,
    sample_rate: int,
    channel: int | str,
    dry_run: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Compute features of audio, as Lhotse's Fbank and Mfcc or Whisper do.

    AUDIO is a file, folder, glob pattern or URL, a Kaldi data folder or wav.scp, or a Lhotse
    manifest of recordings or cuts. A file's id is its stem. Run the same command again to resume.
    """
    if output is None and not dry_run:
        raise click.MissingParameter(param_hint="'-o' / '--output'", param_type="option")
    execution = {name: settings.pop(name) for name in _EXECUTION}
    job = AudioJob(
        sources, Filterbank(features, bins, sample_rate, coefficients, channel), **settings
    )
    if output is None or dry_run:
        _print_estimate(job.estimate(), as_json)
        return
    with printing.job_progress() as progress:
        report = job.run(output, progress=progress, **execution)
    if as_json:
        printing.print_json(asdict(report))
    else:
        printing.print_fields(printing.job_fields(report))
    printing.end_job(report, as_json)


def _print_estimate(found: Estimate, as_json: bool) -> None:
    if as_json:
        printing.print_json(asdict(found))
    else:
        fields = {
            "utterances": f"{found.total:,}",
            "hours": "about " * found.hours_are_estimated + f"{found.hours:,.2f}",
            "size": f"about {printing.size(found.stored_bytes)}",
        }
        printing.print_fields(fields)
    printing.end_job(Report(failed=found.failed, left_out=found.left_out), as_json)
