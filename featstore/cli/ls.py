import json
import sys

import click

from featstore.cli import options
from featstore.cli.printing import plain
from featstore.cli.stdout import is_unheard
from featstore.commands.inspection.arrays import Contents
from featstore.storage.location import Location, Options


@click.command("ls")
@click.argument("path")
@click.argument("pattern", required=False)
@options.storage_options
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object on each line.")
def command(path: str, pattern: str | None, storage_options: Options, as_json: bool) -> None:
    """List arrays: id, shape, dtype, key and file, between tabs.

    PATH is a store, an archive, or anything that convert takes. PATTERN, such as 'spk7/*', chooses
    ids. A bare archive has none, so its chunks are listed.
    """
    contents = Contents(Location(path, storage_options))
    for array in contents.arrays(pattern):
        layout = array.layout
        fields: dict[str, object] = {
            "id": array.id,
            "shape": layout.shape,
            "dtype": layout.dtype.name,
        }
        fields |= {"key": array.key, "path": array.path}
        texts = ("-" if value is None else plain(value) for value in fields.values())
        sys.stdout.write((json.dumps(fields) if as_json else "\t".join(texts)) + "\n")
        if is_unheard():
            break
    sys.stdout.flush()
    click.get_current_context().exit(1 if contents.failed else 0)
