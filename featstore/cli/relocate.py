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
    """Point a Lhotse manifest at the places where its arrays are now.

    It follows arrays that were replaced or compacted, and drops the cuts whose arrays were removed.
    If folders have moved, add --map-prefix. If any array is not found, the manifest stays as it is.
    """
    report = relocate(manifest, map_prefix, storage_options=storage_options)
    if as_json:
        printing.print_json(asdict(report))
    else:
        click.echo(printing.plain(f"Changed {report.changed:,} path(s) in {report.manifest}."))
        printing.print_some("Entries dropped", [f"{one.id}: {one.cause}" for one in report.dropped])
    printing.end_job(report, as_json)
