from dataclasses import asdict

import click

from featstore.cli import options, printing
from featstore.commands.upkeep.removing import remove
from featstore.external.id_lists import read_ids
from featstore.storage.location import Location


@click.command("remove")
@click.argument("store")
@click.option("--ids", metavar="FILE", help="Remove the ids in this file, one to a line.")
@click.option("--select", metavar="PATTERN", help="Remove the ids that match.")
@options.as_json
def command(store: str, ids: str | None, select: str | None, as_json: bool) -> None:
    """Hide arrays or samples at once, without rewriting any.

    Their keys still read, until `featstore compact` frees their space.
    """
    report = remove(store, None if ids is None else read_ids(Location(ids)), select=select)
    if as_json:
        printing.print_json(asdict(report))
        return
    click.echo(printing.plain(f"Removed {report.removed:,}, and {report.remaining:,} remain."))
    printing.print_some("Not in the store", report.unknown)
