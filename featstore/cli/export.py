from dataclasses import asdict

import click

from featstore.cli import options, printing
from featstore.commands.export.destination import TARGETS, export
from featstore.storage.location import Location, Options


@click.command("export")
@click.argument("store")
@click.option(
    "-o",
    "--output",
    required=True,
    metavar="DEST",
    help="A file for hdf5, a folder for npy, and either for ark.",
)
@click.option("--to", required=True, type=click.Choice(list(TARGETS)), help="The format.")
@options.storage_options
@options.as_json
def command(store: str, output: str, to: str, storage_options: Options, as_json: bool) -> None:
    """Write a store's arrays in another format.

    An id that the format cannot hold is percent-encoded, and listed in a renamed.jsonl file.
    """
    with printing.progress_bar(" arrays") as bar:
        report = export(Location(store, storage_options), Location(output), to, bar.update)
    if as_json:
        printing.print_json(asdict(report))
    else:
        click.echo(printing.plain(f"Wrote {report.written:,} arrays to {report.path}."))
        for count, remark in (
            (report.other_time_axis, f"a time axis other than 0, which {to} drops"),
            (
                report.other_dtype,
                f"a dtype that {to} lacks, so their values are in another. Floats are widened "
                "exactly to float32",
            ),
            (report.dropped_attrs, f"attributes, which {to} drops"),
            (report.json_attrs, f"attributes that {to} has no type for, kept as JSON text"),
            (report.renamed_attrs, f"attributes whose names {to} cannot hold, percent-encoded"),
        ):
            if count:
                click.echo(f"{count:,} have {remark}.")
        renamed = [f"{id!r} as {name}" for id, name in report.renamed.items()]
        printing.print_some(printing.plain(f"Renamed (listed in {report.renamed_list})"), renamed)
    printing.end_job(report, as_json)
