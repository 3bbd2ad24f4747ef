from dataclasses import asdict

import click

from featstore.cli import options, printing
from featstore.commands.functions import RecoverReport
from featstore.commands.recover import recover
from featstore.storage.location import Location, Options


@click.command("recover")
@click.argument("archive")
@click.option("-o", "--output", required=True, metavar="NEW", help="The archive to create.")
@options.storage_options
@options.as_json
def command(archive: str, output: str, storage_options: Options, as_json: bool) -> None:
    """Save every intact array, sample or row under its old key.

    ARCHIVE is left as it is. The exit status is 0 once NEW is written, whatever was lost.
    """
    new = Location(output, storage_options).with_suffix(".lca")
    with printing.progress_bar("B") as bar:
        findings = recover(Location(archive, storage_options), new, bar.update)
    if as_json:
        printing.print_json(asdict(RecoverReport.of(new, findings)))
        return
    findings.notes.clear()
    printing.print_findings(findings, "lost")
    click.echo(printing.plain(f"Saved {findings.intact_phrase} in {new}, under their old keys."))
    click.echo("Move it over the damaged archive: a store must not hold both.")
    if findings.damaged:
        click.echo("Then run its job again, or `featstore index STORE --accept-loss`.")
