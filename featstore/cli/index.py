import click

from featstore.cli import options, printing
from featstore.errors import MissingFileError
from featstore.storage.folders import check_writable, is_folder
from featstore.storage.location import Location, Options
from featstore.store.catalog import save_index
from featstore.store.store import open as open_store


@click.command("index")
@click.argument("store")
@options.storage_options
@options.as_json
def command(store: str, storage_options: Options, as_json: bool) -> None:
    """Write the store index, so that the store opens at once."""
    root = Location(store, storage_options)
    check_writable(root)
    if not is_folder(root):
        raise MissingFileError(f"{root}: there is no such folder. A store is a folder of archives.")
    count = save_index(root)
    has_fields = count and open_store(root.given, storage_options=root.options).fields
    unit = "samples" if has_fields else "arrays"
    if as_json:
        printing.print_json({"store": str(root), unit: count})
    else:
        click.echo(printing.plain(f"Indexed {count:,} {unit} in {root}."))
