from dataclasses import asdict

import click

from featstore.cli import options, printing
from featstore.commands.inspection.arrays import Contents
from featstore.commands.inspection.totals import summarise
from featstore.storage.location import Location, Options


@click.command("info")
@click.argument("path")
@options.storage_options
@options.as_json
def command(path: str, storage_options: Options, as_json: bool) -> None:
    """Show counts, size, codecs and settings.

    PATH is a store, an archive, or anything that convert takes.
    """
    contents = Contents(Location(path, storage_options))
    with printing.progress_bar(" arrays") as bar:
        summary = summarise(contents, bar.update)
    counted = {
        "codecs": dict(summary.codecs),
        "dtypes": dict(summary.dtypes),
        "frame_shapes": dict(summary.frame_shapes),
    }
    if as_json:
        printing.print_json(vars(summary) | {"failed": list(map(asdict, contents.failed))})
    else:
        shift, bits = summary.attrs.get("frame_shift"), summary.bits_per_value
        hours = f" ({summary.frames * shift / 3600:,.2f} hours)" if isinstance(shift, float) else ""
        fields = {
            "kind": summary.kind,
            "files": f"{summary.files:,}",
            "chunks" if summary.kind == "bare archive" else "arrays": f"{summary.arrays:,}",
            "frames": f"{summary.frames:,}{hours}",
            "size": printing.size(summary.bytes) + (f", {bits:.2f} bits a value" if bits else ""),
        }
        for title, counts in counted.items():
            listed = (f"{name}: {count:,}" for name, count in counts.items())
            fields[title.replace("_", " ")] = "; ".join(listed) or "none"
        printing.print_fields(fields)
        if summary.attrs:
            click.echo("settings:")
            printing.print_fields({f"  {name}": value for name, value in summary.attrs.items()})
    click.get_current_context().exit(1 if contents.failed else 0)
