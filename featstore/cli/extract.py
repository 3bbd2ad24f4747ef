from dataclasses import asdict
from typing import Any

import click

from featstore.audio.features import Features
from featstore.cli import options, printing
from featstore.codecs.encoding import DEFAULT_TICK_POWER
from featstore.jobs.extract_audio import extract_audio


@click.command("extract")
@click.argument("sources", nargs=-1, required=True, metavar="AUDIO...")
@click.option("-o", "--output", required=True, metavar="STORE", help="The store to fill.")
@options.jobs
@click.option(
    "--tick-power",
    type=options.TICK_POWER,
    default=DEFAULT_TICK_POWER,
    show_default=True,
    metavar="N",
    help="Round to multiples of 2**N.",
)
@options.archive_bytes
@options.as_json
def command(sources: tuple[str, ...], output: str, as_json: bool, **settings: Any) -> None:
    """Compute log-mel features of audio files."""
    with printing.job_progress() as progress:
        report = extract_audio(sources, output, Features(), progress=progress, **settings)
    if as_json:
        printing.print_json(asdict(report))
    else:
        printing.print_fields(printing.job_fields(report))
    printing.end_job(report, as_json)
