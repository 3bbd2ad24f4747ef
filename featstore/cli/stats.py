import json
from dataclasses import asdict

import click
import numpy as np

from featstore.cli import options, printing
from featstore.commands.inspection.arrays import Contents
from featstore.commands.inspection.moments import measure
from featstore.errors import quoted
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
@click.option("--vectors", is_flag=True, help="Take each array as one frame, as for embeddings.")
@options.storage_options
@options.as_json
def command(
    path: str,
    pattern: str | None,
    output: str | None,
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
    with printing.progress_bar(" arrays") as bar:
        moments, found = measure(contents, pattern, vectors, bar.update)
    if found.arrays_left_out:
        named = ", ".join(f"{quoted(m.id)} ({m.dtype}, {m.shape})" for m in found.misfits[:_NAMED])
        log.warning(
            "Warning: left out %s array(s) without real frames of shape %s: %s",
            f"{found.arrays_left_out:,}",
            moments.mean.shape,
            named + " and more; see --json" * (found.arrays_left_out > _NAMED),
        )
    values = {"mean": moments.mean, "variance": moments.variance, "std": np.sqrt(moments.variance)}
    counts = {"arrays": moments.arrays, "frames": moments.frames, "left_out": moments.left_out}
    counts["arrays_left_out"] = found.arrays_left_out
    listed: dict[str, object] = {**counts}
    listed |= {name: array.tolist() for name, array in values.items()}
    listed["misfits"] = list(map(asdict, found.misfits))
    if output:
        with whole_file(Location(output, storage_options)) as file:
            if output.endswith(".json"):
                file.write(json.dumps(listed).encode())
            else:
                np.savez(file, **values, **counts)  # type: ignore[arg-type]
    if as_json:
        printing.print_json(listed)
        return
    left_out = f"; {moments.left_out:,} with NaN or inf left out" * bool(moments.left_out)
    left_out += f"; {found.arrays_left_out:,} other array(s) left out" * bool(found.arrays_left_out)
    click.echo(f"{moments.frames:,} frames of {moments.arrays:,} arrays{left_out}")
    if output:
        click.echo(printing.plain(f"Saved {moments.mean.size:,} bins in {Location(output)}."))
        return
    click.echo("bin\tmean\tvariance")
    for number, (mean, variance) in enumerate(
        zip(moments.mean.flat, moments.variance.flat, strict=True)
    ):
        click.echo(f"{number}\t{mean:.6g}\t{variance:.6g}")
