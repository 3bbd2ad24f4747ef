from dataclasses import asdict

import click

from featstore.cli import options, printing
from featstore.commands.upkeep.removing import remove
from featstore.errors import quoted
from featstore.sources.choices import read_ids
from featstore.storage.location import Location


@click.command("remove")
@click.argument("store")
@click.option(
    "--ids",
    metavar="FILE",
    help="Remove the ids in this file. Each line is one whole id, except in a Kaldi table.",
)
@click.option("--select", metavar="PATTERN", help="Remove the ids that match.")
@click.option("--dry-run", is_flag=True, help="List the ids that would be removed.")
@options.as_json
def command(store: str, ids: str | None, select: str | None, dry_run: bool, as_json: bool) -> None:
    """Hide arrays or samples at once, without rewriting any.

    Their keys still read, until `featstore compact` frees their space.
    """
    listed = None if ids is None else read_ids(Location(ids))
    report = remove(store, listed, select=select, dry_run=dry_run)
    if as_json:
        printing.print_json(asdict(report))
        return
    if dry_run:
        for id in report.ids:
            click.echo(printing.plain(id))
        summary = f"Would remove {len(report.ids):,} of {report.remaining:,}. Nothing was changed."
        click.echo(summary, err=True)
    else:
        click.echo(f"Removed {report.removed:,}, and {report.remaining:,} remain.")
    printing.print_some("Not in the store", list(map(quoted, report.unknown)))
    if padded := [id for id in report.unknown if id != id.strip()]:
        hint = (
            f"Warning: each line is one whole id, so the blanks around {quoted(padded[0])} count."
        )
        click.echo(printing.plain(hint), err=True)
