"""The commands that look inside data: `info`, `ls`, `stats` and `plot`."""

import json
import math
import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import click
import numpy as np

from featstore.cli import options, printing
from featstore.cli.options import ending_in, flag, with_value
from featstore.cli.printing import aligned, fail_if, plain, print_report
from featstore.commands.contents import Contents, FieldValue, read_frames, read_items
from featstore.commands.info import bits_per_value, dtype_name, summarise
from featstore.commands.plot import MAX_FRAMES, plot
from featstore.commands.stats import Stats, measure
from featstore.errors import FeatstoreError, quoted, warn
from featstore.format.fields import PLAIN, FieldKind, field_label
from featstore.format.limits import MAX_CELL_BYTES, MAX_FIELD_NAME_BYTES
from featstore.reading.read import without_errors
from featstore.storage.access import whole_file
from featstore.storage.location import Location, Options

_MOMENTS = ("arrays", "frames", "left_out", "mean", "variance", "std")
# How much of a long text or of bytes `ls` shows.
_JSON_BYTES = 512
_SHOWN_CHARACTERS = 40
_SHOWN_BYTES = 16


@click.command("info")
@click.argument("path")
@options.storage_options
@options.as_json
def info_command(path: str, storage_options: Options, as_json: bool) -> None:
    """Show counts, size, codecs and settings.

    PATH is a store, an archive, or anything that convert takes. For samples, each field is shown.
    """
    contents = Contents(Location(path, storage_options))
    count, fields = summarise(contents)
    timed = contents.timed_field
    report: dict[str, Any] = {
        "kind": contents.kind,
        "files": contents.files,
        "bytes": contents.size,
    }
    report |= {contents.noun: count, "frames": fields[timed.name].frames if timed else 0}
    if arrays := fields.get(PLAIN.name):
        report["values"] = arrays.values
        report["bits_per_value"] = bits_per_value(contents.size, arrays.values)
        report |= {name: vars(arrays)[name] for name in ("codecs", "dtypes", "frame_shapes")}
    else:
        report["fields"] = {name: vars(field) for name, field in fields.items()}
    report |= {"attrs": contents.attrs, "failed": list(map(asdict, contents.failed))}
    print_report(report, as_json, _info_lines(report, contents.noun))
    fail_if(contents.failed)


def _info_lines(report: dict[str, Any], noun: str) -> Iterator[str]:
    lines = {"kind": report["kind"], "files": f"{report['files']:,}"}
    lines["chunks" if report["kind"] == "bare archive" else noun] = f"{report[noun]:,}"
    if report["frames"]:
        lines["frames"] = f"{report['frames']:,}"
        if isinstance(shift := report["attrs"].get("frame_shift"), float):
            lines["frames"] += f" ({report['frames'] * shift / 3600:,.2f} hours)"
    yield from aligned(lines | _storage_lines(report, "frame_shapes"))
    for name, field in report.get("fields", {}).items():
        lines = {"kind": field["kind"], **_storage_lines(field, "shapes")}
        if field["kind"] != "number" and field["longest"] is not None:
            each = " to ".join(f"{n:,}" for n in sorted({field["shortest"], field["longest"]}))
            unit = "frames" if field["kind"] == "array" else "bytes"
            lines[unit] = f"{field['frames']:,}; {each} a sample"
        yield f"field {quoted(name, MAX_FIELD_NAME_BYTES)}:"
        yield from aligned(lines, "  ")
    # Where fields have their own codecs, the default one that a job records would only mislead.
    hidden = ("codec", "fields") if "fields" in report and "fields" in report["attrs"] else ()
    if attrs := {
        n: one for n, one in report["attrs"].items() if one is not None and n not in hidden
    }:
        yield "settings:"
        yield from aligned(attrs, "  ")


def _storage_lines(figures: dict[str, Any], shapes: str) -> dict[str, str]:
    """Describes the size, codecs, dtypes and shapes of a store or a field."""
    lines = {"size": printing.size(figures["bytes"])}
    if figures.get(shapes) and figures["bits_per_value"]:
        lines["size"] += f", {figures['bits_per_value']:.2f} bits a value"
    for name in ("codecs", "dtypes", shapes):
        if counts := figures.get(name):
            lines[name.replace("_", " ")] = "; ".join(f"{k}: {n:,}" for k, n in counts.items())
    return lines


@click.command("ls")
@click.argument("path")
@click.argument("pattern", required=False)
@options.storage_options
@flag("--json as_json", "Print a JSON object on each line.")
def ls_command(path: str, pattern: str | None, storage_options: Options, as_json: bool) -> None:
    """List arrays: id, shape, dtype, key and file, between tabs.

    PATH is a store, an archive, or anything that convert takes. PATTERN, such as 'spk7/*', chooses
    ids. A bare archive has none, so its chunks are listed. A sample has its id, a column for each
    field, and its file. Long text and bytes are shortened.
    """
    contents = Contents(Location(path, storage_options))
    for group in contents.groups(pattern):
        lines = []
        for id, values in read_items(group):
            try:
                lines.append(_listing(id, without_errors(values), group.path, as_json))
            except FeatstoreError as error:
                contents.fail(id, error)
        sys.stdout.write("".join(lines))
        if printing.is_stdout_closed():
            break
    sys.stdout.flush()
    fail_if(contents.failed)


def _listing(id: str, values: list[FieldValue], path: str, as_json: bool) -> str:
    if values[0].field == PLAIN:
        described = _array_as_json(values[0])
        parts = ["-" if part is None else part for part in described.values()]
    elif as_json:
        described = {"fields": {value.field.name: _value_as_json(value) for value in values}}
    else:
        parts = [f"{value.field.name}={_value_as_text(value)}" for value in values]
    if as_json:
        return json.dumps({"id": id, **described, "path": path}) + "\n"
    return "\t".join(map(plain, (id, *parts, path))) + "\n"


def _array_as_json(value: FieldValue) -> dict[str, Any]:
    key = value.column.key(value.item)
    return {"shape": value.shape, "dtype": dtype_name(value.dtype), "key": key}


def _value_as_json(value: FieldValue) -> dict[str, Any]:
    entry: dict[str, Any] = {"kind": value.field.kind.value}
    if value.field.is_array:
        return entry | _array_as_json(value)
    if value.field.is_string:
        start, size = _start_of(value), value.shape[0]
        shown = start if isinstance(start, str) else start.hex()
        return entry | {"bytes": size, "value": shown, "shortened": size > _JSON_BYTES}
    number = value.whole().item()
    fits = not isinstance(number, complex) and math.isfinite(number)  # JSON has no others.
    return entry | {"dtype": dtype_name(value.dtype), "value": number if fits else str(number)}


def _value_as_text(value: FieldValue) -> str:
    if value.field.is_array:
        return f"{value.shape} {dtype_name(value.dtype)}"
    if not value.field.is_string:
        return str(value.whole()[()])
    if isinstance(start := _start_of(value), str):
        return quoted(start, _SHOWN_CHARACTERS)
    return repr(start[:_SHOWN_BYTES] + b"..." if len(start) > _SHOWN_BYTES else start)


def _start_of(value: FieldValue) -> str | bytes:
    """Returns the start of text or bytes. Short ones are read together with their neighbours."""
    is_short = value.shape[0] <= MAX_CELL_BYTES
    start = value.whole() if is_short else read_frames(value.column, value.item, 0, _JSON_BYTES)
    data = start[:_JSON_BYTES].tobytes()
    # The cut may fall inside a character.
    return data.decode(errors="ignore") if value.field.kind is FieldKind.TEXT else data


@click.command("stats")
@click.argument("path")
@click.argument("pattern", required=False)
@with_value(
    "-o --output", "FILE", "Save the figures as .npz or .json.", type=ending_in(".npz", ".json")
)
@with_value("--field", "NAME", "Of samples.  [default: all; with -o, the first array field]")
@with_value("--by", "FIELD", "Give figures for each value of this, such as speaker.")
@with_value("--skip", "N", "Leave out each array's first N frames.", default=0)
@flag("--vectors", "Take each array as one frame, as for embeddings.")
@options.storage_options
@options.as_json
def stats_command(
    path: str, output: str | None, storage_options: Options, as_json: bool, **settings: Any
) -> None:
    """Compute each bin's mean and variance, for normalisation.

    PATH is a store, an archive, or anything that convert takes. PATTERN chooses ids. Frames with
    NaN or inf are left out, and counted. Arrays whose frames have another shape than most are
    left out, and named. A table of packed vectors is measured by column.
    """
    contents = Contents(Location(path, storage_options), is_watched=True)
    one = contents.one_field(field := settings.pop("field"))
    takes_one = one == PLAIN or (field, output, settings["by"]) != (None, None, None)
    found = measure(contents, (one,) if takes_one else contents.numeric_fields(None), **settings)
    measured = {name: it for name, it in found.items() if isinstance(it, Stats)}
    causes = {name: str(it) for name, it in found.items() if name not in measured}
    for cause in causes.values():
        warn(f"no figures for the {cause}")
    saved = Location(output, storage_options) if output else None
    if output and saved:
        with whole_file(saved) as file:
            if output.endswith(".json"):
                file.write(json.dumps(_figures_as_json(one.name, measured[one.name])).encode())
            else:
                np.savez(file, **_figures_as_arrays(one.name, measured[one.name]))
    if as_json:
        each = {name: _figures_as_json(name, stats) for name, stats in measured.items()}
        report = each[one.name] if takes_one else {"fields": each, "not_measured": causes}
        print_report(report, as_json, ())
    else:
        for name, stats in measured.items():
            _print_figures(name, stats, saved)


def _figures_as_arrays(field: str, found: Stats) -> dict[str, Any]:
    """If there are groups, each figure has a row for each group, and none for all together."""
    figures = {name: getattr(found, name) for name in (*_MOMENTS, "arrays_left_out")}
    if groups := found.groups:
        figures |= {name: [getattr(one, name) for one in groups.values()] for name in _MOMENTS}
        figures["groups"] = list(map(str, groups))
    return {"field": field, **figures} if field else figures


def _figures_as_json(field: str, found: Stats) -> dict[str, Any]:
    def moments(one: Stats) -> dict[str, Any]:
        figures = {name: np.asarray(getattr(one, name)).tolist() for name in _MOMENTS}
        return figures if one.frames else figures | dict.fromkeys(("mean", "variance", "std"))

    figures = moments(found) | {"arrays_left_out": found.arrays_left_out}
    figures["misfits"] = list(map(asdict, found.misfits))
    if found.groups:
        figures["groups"] = {str(label): moments(one) for label, one in found.groups.items()}
    return {"field": field, **figures} if field else figures


def _print_figures(field: str, found: Stats, saved: Location | None) -> None:
    unit = "samples" if field else "arrays"
    counts = [f"{found.frames:,} frames of {found.arrays:,} {unit}"]
    if found.left_out:
        counts.append(f"{found.left_out:,} with NaN or inf left out")
    if found.arrays_left_out:
        counts.append(f"{found.arrays_left_out:,} other array(s) left out")
    click.echo(field_label(field, after=": ") + "; ".join(counts))
    if saved:
        groups = f" for each of {len(found.groups):,} groups" if found.groups else ""
        click.echo(plain(f"Saved {found.mean.size:,} bins{groups} in {saved}."))
        return
    click.echo("group\tbin\tmean\tvariance" if found.groups else "bin\tmean\tvariance")
    rows = {f"{plain(label)}\t": one for label, one in found.groups.items()}
    for start, one in (rows or {"": found}).items():
        pairs = zip(one.mean.flat, one.variance.flat, strict=True)
        for number, (mean, variance) in enumerate(pairs):
            sys.stdout.write(f"{start}{number}\t{mean:.6g}\t{variance:.6g}\n")
    sys.stdout.flush()


@click.command("plot")
@click.argument("path")
@click.argument("id")
@with_value(
    "-o --output",
    "FILE",
    "A .png, .svg or .pdf file.",
    default="plot.png",
    type=ending_in(".png", ".svg", ".pdf"),
)
@with_value("--start", "FRAME", "The first frame to draw.", type=int)
@with_value("--stop", "FRAME", f"[default: {MAX_FRAMES:,} frames on]", type=int)
@with_value("--field", "NAME", "Of a sample.  [default: the first array field]")
@options.storage_options
def plot_command(
    path: str, output: str, field: str | None, storage_options: Options, **settings: Any
) -> None:
    """Draw one array.

    PATH is a store, an archive, or anything that convert takes. For a bare archive, ID is a key.
    """
    contents, picture = Contents(Location(path, storage_options)), Location(output, storage_options)
    chosen = contents.one_field(field)
    with whole_file(picture) as file:
        plot(contents, chosen, file, output[-3:], **settings)
    click.echo(plain(f"Wrote {picture}{field_label(chosen.name, ', from the ')}."))
