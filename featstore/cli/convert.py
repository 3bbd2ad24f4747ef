from typing import Any

import click

from featstore.cli import options, printing
from featstore.jobs.convert import convert


@click.command("convert")
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...")
@click.option("-o", "--output", required=True, metavar="STORE", help="The store to fill.")
@options.jobs
@click.option(
    "--tick-power",
    type=options.TICK_POWER,
    metavar="N",
    help="Round floats to multiples of 2**N. Without this, no value changes.",
)
@options.archive_bytes
@options.as_json
def command(sources: tuple[str, ...], output: str, as_json: bool, **settings: Any) -> None:
    """Convert legacy archives to a store."""
    with printing.job_progress() as progress:
        report = convert(sources, output, progress=progress, **settings)
    more = {
        "sources": printing.size(report.source_bytes),
        "largest error": f"{report.largest_error:g}",
    }
    printing.finish_job(report, as_json, more)
