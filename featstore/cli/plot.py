import click

from featstore.cli import options, printing
from featstore.commands.inspection.arrays import Contents
from featstore.commands.inspection.picture import MAX_FRAMES, draw
from featstore.errors import quoted
from featstore.storage.folders import whole_file
from featstore.storage.location import Location, Options


@click.command("plot")
@click.argument("path")
@click.argument("id")
@click.option(
    "-o",
    "--output",
    default="plot.png",
    show_default=True,
    metavar="FILE",
    type=options.Suffixed(".png", ".svg", ".pdf"),
    help="A .png, .svg or .pdf file.",
)
@click.option("--start", type=int, metavar="FRAME", help="The first frame to draw.")
@click.option("--stop", type=int, metavar="FRAME", help=f"[default: {MAX_FRAMES:,} frames on]")
@click.option("--field", metavar="NAME", help="Of a sample.  [default: the first array field]")
@options.storage_options
def command(
    path: str,
    id: str,
    output: str,
    start: int | None,
    stop: int | None,
    field: str | None,
    storage_options: Options,
) -> None:
    """Draw one array.

    PATH is a store, an archive, or anything that convert takes. For a bare archive, ID is a key.
    """
    contents, picture = Contents(Location(path, storage_options)), Location(output, storage_options)
    chosen = contents.one_field(field)
    array = contents.find(id, chosen)
    shift = contents.attrs.get("frame_shift") if chosen == contents.timed_field else None
    with whole_file(picture) as file:
        draw(array, start, stop, shift if isinstance(shift, float) else None, file, output[-3:])
    origin = f", from the field {quoted(chosen.name)}" if chosen else ""
    click.echo(printing.plain(f"Wrote {picture}{origin}."))
