from dataclasses import asdict

import click

from featstore.cli import options, printing
from featstore.commands.functions import VerifyReport
from featstore.commands.verification.verifying import verify
from featstore.sources.references import References
from featstore.storage.location import Location, Options


@click.command("verify")
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@options.map_prefix
@options.storage_options
@options.as_json
def command(
    paths: tuple[str, ...], map_prefix: dict[str, str], storage_options: Options, as_json: bool
) -> None:
    """Check files and name every damaged array, sample and field.

    PATH is an archive, a store, a bare archive, an HDF5 file or a Lhotse manifest. The exit status
    is 1 if anything is damaged. A torn tail, as a killed writer leaves, is not damage.
    """
    with printing.progress_bar("B") as bar:
        findings = verify(
            [Location(path, storage_options) for path in paths],
            bar.update,
            References(map_prefix, storage_options),
        )
    if as_json:
        printing.print_json(asdict(VerifyReport.of(findings)))
    else:
        printing.print_findings(findings, "damaged")
        verdict = f"{len(findings.damaged):,} problem(s)" if findings.damaged else "no damage found"
        click.echo(
            f"{findings.files:,} file(s) checked: {findings.intact_phrase} intact, {verdict}."
        )
    click.get_current_context().exit(1 if findings.damaged else 0)
