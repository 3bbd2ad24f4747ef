"""Follows the steps in docs/architecture.md for a new command that reads a store."""

import click
import numpy as np
import pytest

import featstore
from featstore.cli import COMMANDS
from featstore.commands.contents import Contents, read_pieces
from featstore.errors import FeatstoreError
from featstore.storage.location import Location
from samples import flip, run_cli


@click.command("peaks")
@click.argument("path")
def peaks_command(path):
    """Print the largest value of each item."""
    contents = Contents(Location(path))
    field = contents.one_field(None)
    for group in contents.groups(fields=(field,)):
        for item, pieces in enumerate(read_pieces(group.column(field))):
            try:
                peaks = [values.max() for _, values in pieces if values.size]
                click.echo(f"{group.id(item)} {max(peaks, default=None)}")
            except FeatstoreError as error:
                contents.fail(group.id(item), error)
    click.get_current_context().exit(1 if contents.failed else 0)


VALUES = np.arange(24).reshape(3, 2, 4)
EXPECTED = "a 7\nb 15\nc 23\n"


@pytest.fixture(autouse=True)
def _add_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(COMMANDS, "peaks", __name__)


@pytest.mark.parametrize("as_samples", [False, True])
def test_it_reads_records_and_rows_of_arrays_and_of_samples(as_samples):
    with featstore.Writer("s/a") as writer:
        writer.write("a", {"x": VALUES[0], "n": 0} if as_samples else VALUES[0])
        writer.write_many(["b", "c"], {"x": VALUES[1:], "n": [1, 2]} if as_samples else VALUES[1:])
    result = run_cli("peaks", "s")
    assert (result.exit_code, result.stdout) == (0, EXPECTED)
    assert "peaks" in run_cli("--help").stdout


def test_it_reads_other_formats():
    np.savez("x.npz", **dict(zip("abc", VALUES, strict=True)))
    assert run_cli("peaks", "x.npz").stdout == EXPECTED


def test_a_damaged_array_costs_only_itself():
    with featstore.Writer("s/a") as writer:
        keys = [writer.write(id, values) for id, values in zip("abc", VALUES, strict=True)]
    flip("s/a.lca", int(keys[1].split(",")[0]) + 1)
    result = run_cli("peaks", "s")
    assert (result.exit_code, result.stdout) == (1, "a 7\nc 23\n")
    assert "'b'" in result.stderr and "damaged" in result.stderr
