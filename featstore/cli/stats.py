import json

import click
import numpy as np

from featstore.cli import options, printing
from featstore.errors import FeatstoreError
from featstore.jobs.contents import Contents
from featstore.jobs.summary import measure
from featstore.storage.files import whole_file
from featstore.storage.location import Location, Options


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
    NaN or inf are left out, and counted.
    """
    contents = Contents(Location(path, storage_options))
    with printing.progress_bar(" arrays") as bar:
        moments = measure(contents, pattern, vectors, bar.update)
    if contents.failed:
        raise FeatstoreError(f"{len(contents.failed):,} arrays failed, so there are no statistics.")
    values = {"mean": moments.mean, "variance": moments.variance, "std": np.sqrt(moments.variance)}
    counts = {"arrays": moments.arrays, "frames": moments.frames, "left_out": moments.left_out}
    listed = counts | {name: array.tolist() for name, array in values.items()}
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
    click.echo(f"{moments.frames:,} frames of {moments.arrays:,} arrays{left_out}")
    if output:
        click.echo(printing.plain(f"Saved {moments.mean.size:,} bins in {Location(output)}."))
        return
    click.echo("bin\tmean\tvariance")
    for number, (mean, variance) in enumerate(
        zip(moments.mean.flat, moments.variance.flat, strict=True)
    ):
        click.echo(f"{number}\t{mean:.6g}\t{variance:.6g}")
