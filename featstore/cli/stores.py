"""The commands that read all of a store: `export`, `verify` and `recover`."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, redirect_stdout
from typing import Any

import click

from featstore.cli import options
from featstore.cli.options import with_value
from featstore.cli.printing import end_job, fail_if, print_report, some
from featstore.commands.export.exporting import FORMATS, export
from featstore.commands.export.targets import ExportReport, SampleExportReport
from featstore.commands.recover import recover
from featstore.commands.verify import verify
from featstore.format.fields import listed
from featstore.storage.location import Options

_ALTERATIONS = {
    "text_as_bytes": "text that {to} cannot hold as such, kept as its UTF-8 bytes",
    "other_time_axis": "a time axis other than 0, which {to} drops",
    "other_dtype": "a dtype that {to} lacks, so their values are in another. Floats are widened "
    "exactly to float32",
    "dropped_attrs": "attributes, which {to} drops",
    "json_attrs": "attributes that {to} has no type for, kept as JSON text",
    "renamed_attrs": "attributes whose names {to} cannot hold, percent-encoded",
    "need_featstore": "arrays that Lhotse reads only after `import featstore.lhotse`",
}


@click.command("export")
@click.argument("store")
@with_value(
    "-o --output",
    "DEST",
    "A folder for npy; a file, a folder or - (standard output) for ark; otherwise a file.",
    required=True,
    type=lambda path: path if path == "-" else options.plain_path(path),
)
@click.option("--to", required=True, type=click.Choice(list(FORMATS)), help="The format.")
@with_value("--field fields", "NAME", "Take only these fields of samples.", multiple=True)
@with_value(
    "--frame-shift",
    "SECONDS",
    "For lhotse: the time between frames.  [default: the store's]",
    type=click.FloatRange(0, min_open=True),
)
@with_value(
    "--sample-rate", "HZ", "For lhotse.  [default: the store's, or 16000]", type=click.IntRange(1)
)
@options.storage_options
@options.as_json
def export_command(output: str, as_json: bool, **settings: Any) -> None:
    """Write a store's arrays or samples in another format.

    A sample becomes an HDF5 group, a folder of .npy files, a parquet row, or a Lhotse cut that
    points into the store. An id or a field's name that the format cannot hold is percent-encoded,
    and listed in a renamed.jsonl file.
    """
    stream = sys.stdout.buffer if output == "-" else None
    try:
        report = export(dest=stream or output, **settings)
    finally:
        sys.stdout.flush()  # This drops what a reader that left early did not take.
    with redirect_stdout(sys.stderr) if stream else nullcontext():
        end_job(report, as_json, _export_lines(report, settings["to"]))


def _export_lines(report: ExportReport, to: str) -> Iterator[str]:
    noun = "samples" if isinstance(report, SampleExportReport) else "arrays"
    yield f"Wrote {report.written:,} {noun} to {report.path}."
    renamed = []
    if isinstance(report, SampleExportReport):
        renamed = [f"field {own!r} as {new}" for own, new in report.renamed_fields.items()]
        yield f"Fields: {listed(report.fields)}."
        if report.left_out_fields:
            yield f"Fields left out: {listed(report.left_out_fields)}."
    for alteration, remark in _ALTERATIONS.items():
        if count := getattr(report, alteration, 0):
            yield f"{count:,} have {remark.format(to=to)}."
        if alteration in report.store_attrs:
            yield f"The store itself has {remark.format(to=to)}."
    renamed += [f"{id!r} as {name}" for id, name in report.renamed.items()]
    title = f"Renamed (listed in {report.renamed_list})" if report.renamed_list else "Renamed"
    yield from some(title, renamed)


@click.command("verify")
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@options.map_prefix
@options.storage_options
@options.as_json
def verify_command(as_json: bool, **arguments: Any) -> None:
    """Check files and name every damaged array, sample and field.

    PATH is an archive, a store, a bare archive, an HDF5 file or a Lhotse manifest. The exit status
    is 1 if anything is damaged. A torn tail, as a killed writer leaves, is not damage.
    """
    found = verify(**arguments)
    verdict = f"{len(found.damaged):,} problem(s)" if found.damaged else "no damage found"
    lines = _titled(damaged=found.damaged, torn=found.torn, note=found.notes)
    lines.append(f"{found.files:,} file(s) checked: {found.intact_phrase} intact, {verdict}.")
    print_report(found, as_json, lines)
    fail_if(found.damaged)


def _titled(**by_title: Iterable[object]) -> list[str]:
    return [f"{title}: {finding}" for title, findings in by_title.items() for finding in findings]


@click.command("recover")
@click.argument("archive")
@with_value("-o --output", "NEW", "The archive to create.", required=True, type=options.plain_path)
@options.storage_options
@options.as_json
def recover_command(archive: str, output: str, storage_options: Options, as_json: bool) -> None:
    """Save every intact array, sample or row under its old key.

    ARCHIVE is left as it is. The exit status is 0 once NEW is written, whatever was lost.
    """
    report = recover(archive, output, storage_options=storage_options)
    lines = _titled(lost=report.lost, torn=report.torn)
    lines.append(f"Saved {report.saved_phrase} in {report.path}, under their old keys.")
    lines.append("Move it over the damaged archive: a store must not hold both.")
    if report.lost:
        lines.append("Then run its job again, or `featstore index STORE --accept-loss`.")
    print_report(report, as_json, lines)
