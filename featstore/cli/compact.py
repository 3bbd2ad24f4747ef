from dataclasses import asdict

import click

from featstore.cli import options, printing
from featstore.commands.upkeep.compacting import compact


@click.command("compact")
@click.argument("store")
@click.option(
    "--keep",
    type=click.Choice(["first", "last"]),
    help="Which value of an id to keep, if archives hold different ones. They count in the order "
    "of their names.",
)
@options.as_json
def command(store: str, keep: str | None, as_json: bool) -> None:
    """Free the space of removed and replaced arrays, and mend ids that are stored twice.

    Archives that hold any are copied under new names, so their keys change. Manifests inside the
    store are rewritten, and `featstore relocate MANIFEST` mends any other.
    """
    report = compact(store, keep=keep)
    if as_json:
        printing.print_json(asdict(report))
    else:
        freed = printing.size(max(report.freed_bytes, 0))
        click.echo(f"Compacted {len(report.archives):,} archive(s), which freed {freed}.")
        if report.duplicates:
            click.echo(f"Kept one copy each of {report.duplicates:,} id(s) that had several.")
        printing.print_some("Manifests rewritten", report.manifests)
        printing.print_some("Entries dropped", [f"{one.id}: {one.cause}" for one in report.dropped])
    printing.end_job(report, as_json)
