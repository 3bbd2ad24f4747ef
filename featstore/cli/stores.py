"""The commands that read all of a store: `export`, `verify`, `recover` and `index`."""

import sys
from collections.abc import Iterable
from contextlib import nullcontext, redirect_stdout
from dataclasses import asdict
from typing import Any

import click

from featstore.cli import options, printing
from featstore.commands.export.exporting import FORMATS, export
from featstore.commands.export.targets import ExportReport, SampleExportReport
from featstore.commands.functions import RecoverReport, index
from featstore.commands.recover import recover
from featstore.commands.verification.verifying import verify
from featstore.format.fields import listed
from featstore.sources.references import References
from featstore.storage.location import Location, Options

_ALTERATIONS = {
    "other_time_axis": "a time axis other than 0, which {to} drops",
    "other_dtype": "a dtype that {to} lacks, so their values are in another. Floats are widened "
    "exactly to float32",
    "dropped_attrs": "attributes, which {to} drops",
    "json_attrs": "attributes that {to} has no type for, kept as JSON text",
    "renamed_attrs": "attributes whose names {to} cannot hold, percent-encoded",
    "need_featstore": "arrays that Lhotse reads only after `import featstore.lhotse`",
}


def _check_output(ctx: click.Context, param: click.Parameter, path: str) -> str | None:
    return path if path == "-" else options.refuse_stream(ctx, param, path)


@click.command("export")
@click.argument("store")
@click.option(
    "-o",
    "--output",
    required=True,
    metavar="DEST",
    callback=_check_output,
    help="A folder for npy; a file, a folder or - (standard output) for ark; otherwise a file.",
)
@click.option("--to", required=True, type=click.Choice(list(FORMATS)), help="The format.")
@click.option(
    "--field",
    "fields",
    multiple=True,
    metavar="NAME",
    help="Take only this field of samples. Repeat it for several; ark holds one.",
)
@click.option(
    "--frame-shift",
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    help="For lhotse: the time between frames.  [default: the store's]",
)
@click.option(
    "--sample-rate",
    type=click.IntRange(1),
    metavar="HZ",
    help="For lhotse: the audio's rate.  [default: the store's, or 16000]",
)
@options.storage_options
@options.as_json
def export_command(
    store: str,
    output: str,
    to: Any,
    storage_options: Options,
    as_json: bool,
    **settings: Any,
) -> None:
    """Write a store's arrays or samples in another format.

    A sample becomes an HDF5 group, a folder of .npy files, a parquet row, or a Lhotse cut that
    points into the store. An id or a field's name that the format cannot hold is percent-encoded,
    and listed in a renamed.jsonl file.
    """
    stream = sys.stdout.buffer if output == "-" else None
    try:
        report = export(store, stream or output, to, storage_options=storage_options, **settings)
    finally:
        sys.stdout.flush()  # This drops what a reader that left early did not take.
    with redirect_stdout(sys.stderr) if stream else nullcontext():
        if not as_json:
            _print_export(report, to)
        printing.end_job(report, as_json)


def _print_export(report: ExportReport, to: str) -> None:
    noun = "samples" if isinstance(report, SampleExportReport) else "arrays"
    click.echo(printing.plain(f"Wrote {report.written:,} {noun} to {report.path}."))
    renamed = []
    if isinstance(report, SampleExportReport):
        renamed = [f"field {own!r} as {new}" for own, new in report.renamed_fields.items()]
        click.echo(f"Fields: {listed(report.fields)}.")
        if report.left_out_fields:
            click.echo(f"Fields left out: {listed(report.left_out_fields)}.")
        if report.text_as_bytes:
            click.echo(
                f"{report.text_as_bytes:,} have text that the format cannot hold as such, "
                "kept as its UTF-8 bytes."
            )
    for alteration, remark in _ALTERATIONS.items():
        if count := getattr(report, alteration):
            click.echo(f"{count:,} have {remark.format(to=to)}.")
        if alteration in report.store_attrs:
            click.echo(f"The store itself has {remark.format(to=to)}.")
    renamed += [f"{id!r} as {name}" for id, name in report.renamed.items()]
    title = f"Renamed (listed in {report.renamed_list})" if report.renamed_list else "Renamed"
    printing.print_some(printing.plain(title), renamed)


@click.command("verify")
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@options.map_prefix
@options.storage_options
@options.as_json
def verify_command(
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
        printing.print_json(findings)
    else:
        _print_findings(damaged=findings.damaged, torn=findings.torn, note=findings.notes)
        verdict = f"{len(findings.damaged):,} problem(s)" if findings.damaged else "no damage found"
        click.echo(
            f"{findings.files:,} file(s) checked: {findings.intact_phrase} intact, {verdict}."
        )
    click.get_current_context().exit(1 if findings.damaged else 0)


def _print_findings(**by_title: Iterable[object]) -> None:
    for title, findings in by_title.items():
        for finding in findings:
            click.echo(printing.plain(f"{title}: {finding}"))


@click.command("recover")
@click.argument("archive")
@click.option(
    "-o",
    "--output",
    required=True,
    metavar="NEW",
    callback=options.refuse_stream,
    help="The archive to create.",
)
@options.storage_options
@options.as_json
def recover_command(archive: str, output: str, storage_options: Options, as_json: bool) -> None:
    """Save every intact array, sample or row under its old key.

    ARCHIVE is left as it is. The exit status is 0 once NEW is written, whatever was lost.
    """
    new = Location(output, storage_options).with_suffix(".lca")
    with printing.progress_bar("B") as bar:
        findings = recover(Location(archive, storage_options), new, bar.update)
    if as_json:
        printing.print_json(RecoverReport.of(new, findings))
        return
    _print_findings(lost=findings.damaged, torn=findings.torn)
    click.echo(printing.plain(f"Saved {findings.intact_phrase} in {new}, under their old keys."))
    click.echo("Move it over the damaged archive: a store must not hold both.")
    if findings.damaged:
        click.echo("Then run its job again, or `featstore index STORE --accept-loss`.")


@click.command("index")
@click.argument("store")
@click.option(
    "--accept-loss",
    is_flag=True,
    help="Go on without the arrays that the store has lost.",
)
@options.storage_options
@options.as_json
def index_command(store: str, accept_loss: bool, storage_options: Options, as_json: bool) -> None:
    """Write the store index, so that the store opens at once."""
    report = asdict(index(store, accept_loss=accept_loss, storage_options=storage_options))
    if as_json:
        printing.print_json(report)
    else:
        (_, root), (unit, count) = report.items()
        click.echo(printing.plain(f"Indexed {count:,} {unit} in {root}."))
