from dataclasses import asdict
from typing import Any

import click

from featstore.cli import options, printing
from featstore.commands.inspection.arrays import Contents
from featstore.commands.inspection.totals import (
    FieldSummary,
    SampleSummary,
    Summary,
    summarise,
    summarise_samples,
)
from featstore.errors import quoted
from featstore.format.limits import MAX_FIELD_NAME_BYTES
from featstore.storage.location import Location, Options


@click.command("info")
@click.argument("path")
@options.storage_options
@options.as_json
def command(path: str, storage_options: Options, as_json: bool) -> None:
    """Show counts, size, codecs and settings.

    PATH is a store, an archive, or anything that convert takes. For samples, each field is shown.
    """
    contents = Contents(Location(path, storage_options))
    with printing.progress_bar(" samples" if contents.fields else " arrays") as bar:
        summary = (summarise_samples if contents.fields else summarise)(contents, bar.update)
    if as_json:
        report = vars(summary) | {"failed": list(map(asdict, contents.failed))}
        if isinstance(summary, SampleSummary):
            report["fields"] = {name: vars(one) for name, one in summary.fields.items()}
        printing.print_json(report)
    else:
        if isinstance(summary, SampleSummary):
            _print_samples(summary)
        else:
            _print_arrays(summary)
        _print_section("settings", summary.attrs)
    click.get_current_context().exit(1 if contents.failed else 0)


def _print_arrays(summary: Summary) -> None:
    printing.print_fields(
        {
            "kind": summary.kind,
            "files": f"{summary.files:,}",
            "chunks" if summary.kind == "bare archive" else "arrays": f"{summary.arrays:,}",
            "frames": _frames(summary),
            "size": _size(summary.bytes, summary.bits_per_value),
            "codecs": _counts(summary.codecs),
            "dtypes": _counts(summary.dtypes),
            "frame shapes": _counts(summary.frame_shapes),
        }
    )


def _print_samples(summary: SampleSummary) -> None:
    lines = {"kind": summary.kind, "files": f"{summary.files:,}", "samples": f"{summary.samples:,}"}
    if summary.frames:
        lines["frames"] = _frames(summary)
    printing.print_fields(lines | {"size": printing.size(summary.bytes)})
    for name, field in summary.fields.items():
        _print_section(f"field {quoted(name, MAX_FIELD_NAME_BYTES)}", _field_lines(field))


def _field_lines(field: FieldSummary) -> dict[str, str]:
    is_array = field.kind == "array"
    lines = {
        "kind": field.kind,
        "size": _size(field.bytes, field.bits_per_value if is_array else None),
        "codecs": _counts(field.codecs),
    }
    for title, counts in (("dtypes", field.dtypes), ("shapes", field.shapes)):
        if counts:
            lines[title] = _counts(counts)
    if field.kind != "number" and field.longest is not None:
        each = f"{field.shortest:,} to " * (field.shortest != field.longest) + f"{field.longest:,}"
        lines["frames" if is_array else "bytes"] = f"{field.frames:,}; {each} a sample"
    return lines


def _print_section(title: str, lines: dict[str, Any]) -> None:
    if lines:
        click.echo(f"{title}:")
        printing.print_fields({f"  {name}": value for name, value in lines.items()})


def _frames(summary: Summary | SampleSummary) -> str:
    shift = summary.attrs.get("frame_shift")
    hours = f" ({summary.frames * shift / 3600:,.2f} hours)" if isinstance(shift, float) else ""
    return f"{summary.frames:,}{hours}"


def _size(count: int, bits: float | None) -> str:
    return printing.size(count) + (f", {bits:.2f} bits a value" if bits else "")


def _counts(counts: dict[str, int]) -> str:
    return "; ".join(f"{name}: {count:,}" for name, count in counts.items()) or "none"
