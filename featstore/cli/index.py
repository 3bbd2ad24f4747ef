from dataclasses import asdict

import click

from featstore.cli import options, printing
from featstore.commands.functions import index
from featstore.storage.location import Options


@click.command("index")
@click.argument("store")
@click.option(
    "--accept-loss",
    is_flag=True,
    help="Go on without the arrays that the store has lost.",
)
@options.storage_options
@options.as_json
def command(store: str, accept_loss: bool, storage_options: Options, as_json: bool) -> None:
    """Write the store index, so that the store opens at once."""
    report = asdict(index(store, accept_loss=accept_loss, storage_options=storage_options))
    if as_json:
        printing.print_json(report)
    else:
        (_, root), (unit, count) = report.items()
        click.echo(printing.plain(f"Indexed {count:,} {unit} in {root}."))
