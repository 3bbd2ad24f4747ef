from dataclasses import asdict
from typing import Any

import click
from click.core import ParameterSource

from featstore.cli import options, printing
from featstore.codecs.encoding import DEFAULT_TICK_POWER, check_one_precision
from featstore.extraction.audio.features import Features
from featstore.extraction.from_audio import extract_audio


def _parse_channel(ctx: click.Context, param: click.Parameter, text: str) -> int | None:
    if text != "mean" and not text.isdecimal():
        raise click.BadParameter("it is a number from 0, or mean.")
    return None if text == "mean" else int(text)


@click.command("extract")
@click.argument("sources", nargs=-1, required=True, metavar="AUDIO...")
@click.option("-o", "--output", required=True, metavar="STORE", help="The store to fill.")
@options.jobs
@click.option(
    "--features", type=click.Choice(["fbank", "mfcc"]), default="fbank", show_default=True
)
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
@click.option(
    "--codec",
    type=options.CODEC,
    default="auto",
    help="grid gives lilcom's values, smaller and faster.  [default: auto, which is lilcom]",
)
@click.option(
    "--tick-power",
    type=options.TICK_POWER,
    default=DEFAULT_TICK_POWER,
    show_default=True,
    metavar="N",
    help="Round to multiples of 2**N.",
)
@options.relative_error
@options.chunk_frames
@click.option(
    "--timeout", type=float, metavar="SECONDS", help="Fail a recording that takes longer."
)
@click.option("--shard", metavar="K/N", help="Do one of N parts, as a job of a Slurm array.")
@options.map_prefix
@options.archive_bytes
@options.ray
@options.storage_options
@options.as_json
def command(
    sources: tuple[str, ...],
    output: str,
    features: str,
    bins: int | None,
    coefficients: int,
    sample_rate: int,
    as_json: bool,
    **settings: Any,
) -> None:
    """Compute features of audio, as Lhotse's Fbank and Mfcc do.

    AUDIO is a file, folder, glob pattern or URL, a wav.scp, or a Lhotse recording manifest. A
    file's id is its stem. Run the same command again to resume.
    """
    if click.get_current_context().get_parameter_source("tick_power") != ParameterSource.DEFAULT:
        check_one_precision(settings["tick_power"], settings["relative_error"])
    bins = {"fbank": 80, "mfcc": 23}[features] if bins is None else bins
    chosen = Features(features, bins, coefficients, sample_rate)
    with printing.job_progress() as progress:
        report = extract_audio(sources, output, chosen, progress=progress, **settings)
    if as_json:
        printing.print_json(asdict(report))
    else:
        printing.print_fields(printing.job_fields(report))
    printing.end_job(report, as_json)
