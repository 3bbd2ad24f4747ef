import json
from dataclasses import asdict
from typing import Any

import click
import numpy as np

from featstore.cli import options, printing
from featstore.commands.inspection.arrays import Contents
from featstore.commands.inspection.moments import Measurement, measure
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
@click.option("--vectors", is_flag=True, help="Take each array as one frame, as for embeddings.")
@options.storage_options
@options.as_json
def command(
    path: str,
    pattern: str | None,
    output: str | None,
    field: str | None,
    vectors: bool,
    storage_options: Options,
    as_json: bool,
) -> None:
    """Compute each bin's mean and variance, for normalisation.

    PATH is a store, an archive, or anything that convert takes. PATTERN chooses ids. Frames with
    NaN or inf are left out, and counted. Arrays whose frames have another shape than most are
    left out, and named.
    """
    contents = Contents(Location(path, storage_options), is_watched=True)
    one = contents.one_field(field)
    takes_one = not one or field is not None or output is not None
    fields = (one,) if one and takes_one else contents.numeric_fields(field)
    with printing.progress_bar(" samples" if fields else " arrays") as bar:
        found = measure(contents, fields, pattern, vectors, bar.update)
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
                np.savez(file, **_figures(*first))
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
    moments = found.result()
    return ({"field": field} if field else {}) | {
        "arrays": moments.arrays,
        "frames": moments.frames,
        "left_out": moments.left_out,
        "arrays_left_out": found.arrays_left_out,
        "mean": moments.mean,
        "variance": moments.variance,
        "std": np.asarray(np.sqrt(moments.variance)),
    }


def _listed(field: str | None, found: Measurement) -> dict[str, Any]:
    listed = {
        name: figure.tolist() if isinstance(figure, np.ndarray) else figure
        for name, figure in _figures(field, found).items()
    }
    return listed | {"misfits": list(map(asdict, found.misfits))}


def _print(field: str | None, found: Measurement, saved: Location | None) -> None:
    moments = found.result()
    left_out = f"; {moments.left_out:,} with NaN or inf left out" * bool(moments.left_out)
    left_out += f"; {found.arrays_left_out:,} other array(s) left out" * bool(found.arrays_left_out)
    unit = "samples" if field else "arrays"
    click.echo(f"{_heading(field)}{moments.frames:,} frames of {moments.arrays:,} {unit}{left_out}")
    if saved:
        click.echo(printing.plain(f"Saved {moments.mean.size:,} bins in {saved}."))
        return
    click.echo("bin\tmean\tvariance")
    for number, (mean, variance) in enumerate(
        zip(moments.mean.flat, moments.variance.flat, strict=True)
    ):
        click.echo(f"{number}\t{mean:.6g}\t{variance:.6g}")


def _heading(field: str | None) -> str:
    return f"field {quoted(field)}: " if field else ""
