from dataclasses import asdict

import click

from featstore.cli import options, printing
from featstore.commands.upkeep.relocating import relocate
from featstore.storage.location import Options


@click.command("relocate")
@click.argument("manifest")
@options.map_prefix
@options.storage_options
@options.as_json
def command(
    manifest: str, map_prefix: dict[str, str], storage_options: Options, as_json: bool
) -> None:
    """Rewrite a Lhotse manifest's paths after its files have moved.

    Every new path is checked first. If one fails, the manifest stays as it is.
    """
    report = relocate(manifest, map_prefix, storage_options=storage_options)
    if as_json:
        printing.print_json(asdict(report))
    else:
        click.echo(printing.plain(f"Changed {report.changed:,} path(s) in {report.manifest}."))
    printing.end_job(report, as_json)
