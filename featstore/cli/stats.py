import json
from dataclasses import asdict
from typing import Any

import click
import numpy as np

from featstore.cli import options, printing
from featstore.commands.inspection.arrays import Contents
from featstore.commands.inspection.moments import Measurement, Moments, measure
from featstore.errors import FeatstoreError, quoted
from featstore.jobs.report import log
from featstore.storage.folders import whole_file
from featstore.storage.location import Location, Options

_NAMED = 20


@click.command("stats")
@click.argument("path")
@click.argument("pattern", required=False)
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    type=options.Suffixed(".npz", ".json"),
    help="Save mean, variance, std and frames in this .npz or .json file.",
)
@click.option(
    "--field",
    metavar="NAME",
    help="Of samples.  [default: every array and number; with -o, the first array field]",
)
@click.option("--by", metavar="FIELD", help="Give figures for each value of this, such as speaker.")
@click.option("--vectors", is_flag=True, help="Take each array as one frame, as for embeddings.")
@options.storage_options
@options.as_json
def command(
    path: str,
    pattern: str | None,
    output: str | None,
    field: str | None,
    by: str | None,
    vectors: bool,
    storage_options: Options,
    as_json: bool,
) -> None:
    """Compute each bin's mean and variance, for normalisation.

    PATH is a store, an archive, or anything that convert takes. PATTERN chooses ids. Frames with
    NaN or inf are left out, and counted. Arrays whose frames have another shape than most are
    left out, and named. A table of packed vectors is measured by column.
    """
    contents = Contents(Location(path, storage_options), is_watched=True)
    one = contents.one_field(field)
    takes_one = not one or field is not None or output is not None or by is not None
    label = None if by is None else contents.label_field(by)
    fields = (one,) if one and takes_one else contents.numeric_fields(field)
    with printing.progress_bar(" samples" if fields else " arrays") as bar:
        found = measure(contents, fields, pattern, vectors, bar.update, label)
    measured = {name: it for name, it in found.items() if isinstance(it, Measurement)}
    causes = {name: str(it) for name, it in found.items() if isinstance(it, FeatstoreError)}
    for cause in causes.values():
        log.warning("Warning: no figures for the %s", cause)
    for name, measurement in measured.items():
        _warn_of_misfits(name, measurement)
    first = next(iter(measured.items()))
    if output:
        with whole_file(Location(output, storage_options)) as file:
            if output.endswith(".json"):
                file.write(json.dumps(_listed(*first)).encode())
            else:
                np.savez(file, **_figures(*first) | _stacked(first[1].groups))
    if not as_json:
        for name, measurement in measured.items():
            _print(name, measurement, Location(output) if output else None)
    elif takes_one:
        printing.print_json(_listed(*first))
    else:
        each = {name: _listed(name, measurement) for name, measurement in measured.items()}
        printing.print_json({"fields": each, "not_measured": causes})


def _warn_of_misfits(field: str | None, found: Measurement) -> None:
    if found.arrays_left_out:
        named = ", ".join(f"{quoted(m.id)} ({m.dtype}, {m.shape})" for m in found.misfits[:_NAMED])
        log.warning(
            "Warning: %sleft out %s array(s) without real frames of shape %s: %s",
            _heading(field),
            f"{found.arrays_left_out:,}",
            found.result().mean.shape,
            named + " and more; see --json" * (found.arrays_left_out > _NAMED),
        )


def _figures(field: str | None, found: Measurement) -> dict[str, Any]:
    named = {"field": field} if field else {}
    return named | _of(found.result()) | {"arrays_left_out": found.arrays_left_out}


def _of(moments: Moments) -> dict[str, Any]:
    """A group with no finite frame has no mean."""
    unknown = 0 if moments.frames else np.nan
    return {
        "arrays": moments.arrays,
        "frames": moments.frames,
        "left_out": moments.left_out,
        "mean": np.asarray(moments.mean + unknown),
        "variance": np.asarray(moments.variance + unknown),
        "std": np.asarray(np.sqrt(moments.variance) + unknown),
    }


def _stacked(groups: dict[str, Moments]) -> dict[str, Any]:
    """With a row for each group, in place of the figures of all."""
    if not groups:
        return {}
    each = list(map(_of, groups.values()))
    return {name: np.stack([one[name] for one in each]) for name in each[0]} | {"groups": [*groups]}


def _listed(field: str | None, found: Measurement) -> dict[str, Any]:
    def as_lists(figures: dict[str, Any]) -> dict[str, Any]:
        return {
            name: (one.tolist() if figures["frames"] else None)
            if isinstance(one, np.ndarray)
            else one
            for name, one in figures.items()
        }

    groups = {name: as_lists(_of(moments)) for name, moments in found.groups.items()}
    listed = as_lists(_figures(field, found)) | {"misfits": list(map(asdict, found.misfits))}
    return listed | ({"groups": groups} if groups else {})


def _print(field: str | None, found: Measurement, saved: Location | None) -> None:
    moments = found.result()
    left_out = f"; {moments.left_out:,} with NaN or inf left out" * bool(moments.left_out)
    left_out += f"; {found.arrays_left_out:,} other array(s) left out" * bool(found.arrays_left_out)
    unit = "samples" if field else "arrays"
    click.echo(f"{_heading(field)}{moments.frames:,} frames of {moments.arrays:,} {unit}{left_out}")
    if saved:
        groups = f" for each of {len(found.groups):,} groups" * bool(found.groups)
        click.echo(printing.plain(f"Saved {moments.mean.size:,} bins{groups} in {saved}."))
        return
    click.echo("group\t" * bool(found.groups) + "bin\tmean\tvariance")
    rows = {f"{printing.plain(name)}\t": one for name, one in found.groups.items()} or {"": moments}
    for start, figures in zip(rows, map(_of, rows.values()), strict=True):
        pairs = zip(figures["mean"].flat, figures["variance"].flat, strict=True)
        for number, (mean, variance) in enumerate(pairs):
            click.echo(f"{start}{number}\t{mean:.6g}\t{variance:.6g}")


def _heading(field: str | None) -> str:
    return f"field {quoted(field)}: " if field else ""
