import json
import sys
from collections.abc import Iterator

import click

from featstore.cli import options
from featstore.cli.printing import plain
from featstore.cli.stdout import is_unheard
from featstore.commands.inspection import glimpses
from featstore.commands.inspection.arrays import Contents
from featstore.errors import FeatstoreError
from featstore.storage.location import Location, Options


@click.command("ls")
@click.argument("path")
@click.argument("pattern", required=False)
@options.storage_options
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object on each line.")
def command(path: str, pattern: str | None, storage_options: Options, as_json: bool) -> None:
    """List arrays: id, shape, dtype, key and file, between tabs.

    PATH is a store, an archive, or anything that convert takes. PATTERN, such as 'spk7/*', chooses
    ids. A bare archive has none, so its chunks are listed. A sample has its id, a column for each
    field, and its file. Long text and bytes are shortened.
    """
    contents = Contents(Location(path, storage_options))
    for line in (_sample_lines if contents.fields else _array_lines)(contents, pattern, as_json):
        sys.stdout.write(line + "\n")
        if is_unheard():
            break
    sys.stdout.flush()
    click.get_current_context().exit(1 if contents.failed else 0)


def _array_lines(contents: Contents, pattern: str | None, as_json: bool) -> Iterator[str]:
    for array in contents.arrays(pattern):
        layout = array.layout
        fields: dict[str, object] = {
            "id": array.id,
            "shape": layout.shape,
            "dtype": layout.dtype.name,
        }
        fields |= {"key": array.key, "path": array.path}
        texts = ("-" if value is None else plain(value) for value in fields.values())
        yield json.dumps(fields) if as_json else "\t".join(texts)


def _sample_lines(contents: Contents, pattern: str | None, as_json: bool) -> Iterator[str]:
    show = glimpses.as_json if as_json else glimpses.as_text
    for sample in contents.samples(contents.fields, pattern):
        try:
            fields = {stored.field.name: show(stored) for stored in sample.fields}
        except FeatstoreError as error:
            contents.fail(sample.id, str(error))
            continue
        if as_json:
            yield json.dumps({"id": sample.id, "fields": fields, "path": sample.path})
        else:
            columns = (f"{name}={text}" for name, text in fields.items())
            yield "\t".join(map(plain, (sample.id, *columns, sample.path)))
