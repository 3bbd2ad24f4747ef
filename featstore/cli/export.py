from dataclasses import asdict

import click

from featstore.cli import options, printing
from featstore.commands.export.exporting import TARGETS, SampleExportReport, export
from featstore.format.fields import listed
from featstore.storage.location import Location, Options

_ALTERATIONS = {
    "other_time_axis": "a time axis other than 0, which {to} drops",
    "other_dtype": "a dtype that {to} lacks, so their values are in another. Floats are widened "
    "exactly to float32",
    "dropped_attrs": "attributes, which {to} drops",
    "json_attrs": "attributes that {to} has no type for, kept as JSON text",
    "renamed_attrs": "attributes whose names {to} cannot hold, percent-encoded",
}


@click.command("export")
@click.argument("store")
@click.option(
    "-o",
    "--output",
    required=True,
    metavar="DEST",
    help="A folder for npy, a file or a folder for ark, and otherwise a file.",
)
@click.option("--to", required=True, type=click.Choice(list(TARGETS)), help="The format.")
@click.option(
    "--field",
    "fields",
    multiple=True,
    metavar="NAME",
    help="Take only this field of samples. Repeat it for several; ark holds one.",
)
@options.storage_options
@options.as_json
def command(
    store: str,
    output: str,
    to: str,
    fields: tuple[str, ...],
    storage_options: Options,
    as_json: bool,
) -> None:
    """Write a store's arrays or samples in another format.

    A sample becomes an HDF5 group, a folder of .npy files, or a parquet row. An id or a field's
    name that the format cannot hold is percent-encoded, and listed in a renamed.jsonl file.
    """
    with printing.progress_bar(" arrays") as bar:
        report = export(Location(store, storage_options), Location(output), to, bar.update, fields)
    if as_json:
        printing.print_json(asdict(report))
    else:
        renamed = [f"{id!r} as {name}" for id, name in report.renamed.items()]
        if isinstance(report, SampleExportReport):
            _print_samples(report)
            renamed[:0] = (f"field {own!r} as {new}" for own, new in report.renamed_fields.items())
        else:
            click.echo(printing.plain(f"Wrote {report.written:,} arrays to {report.path}."))
        for way, remark in _ALTERATIONS.items():
            remark = remark.format(to=to)
            if count := getattr(report, way):
                click.echo(f"{count:,} have {remark}.")
            if way in report.store_attrs:
                click.echo(f"The store itself has {remark}.")
        printing.print_some(printing.plain(f"Renamed (listed in {report.renamed_list})"), renamed)
    printing.end_job(report, as_json)


def _print_samples(report: SampleExportReport) -> None:
    click.echo(printing.plain(f"Wrote {report.written:,} samples to {report.path}."))
    click.echo(f"Fields: {listed(report.fields)}.")
    if report.left_out_fields:
        click.echo(f"Fields left out: {listed(report.left_out_fields)}.")
    if report.text_as_bytes:
        click.echo(
            f"{report.text_as_bytes:,} have text that the format cannot hold as such, "
            "kept as its UTF-8 bytes."
        )
