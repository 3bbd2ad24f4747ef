"""What removing and replacing a few arrays writes, in a store of many."""

import tempfile
from functools import partial
from pathlib import Path

import click
import numpy as np

import featstore
from benchmarks.measure import print_machine, print_table, timed


@click.command()
@click.option("--arrays", default=1_000_000, show_default=True)
def main(arrays: int) -> None:
    """Ten of that many small records, each from another archive where there are ten."""
    print_machine()
    with tempfile.TemporaryDirectory() as name:
        store, values = Path(name), np.arange(64)
        featstore.extract(((f"id{n}", n) for n in range(arrays)), values.__add__, store, 2)
        removed, replaced = ([f"id{n}" for n in range(k, arrays, arrays // 10)] for k in (0, 1))
        new = dict.fromkeys(replaced, 0)
        changes = {
            "Removing 10": partial(featstore.remove, store, removed),
            "Replacing 10": partial(featstore.extract, new, values.__add__, store, replace=True),
            "Compacting": partial(featstore.compact, store),
        }
        rows = []
        for what, change in changes.items():
            before, seconds, after = sizes(store), timed(change), sizes(store)
            written = sum(size - before.get(name, 0) for name, size in after.items())
            rows.append(
                (what, f"{written:,}", f"{written / sum(before.values()):.4%}", f"{seconds:.1f}")
            )
        found = featstore.open(store)
        assert len(found) == arrays - 10 and all(np.array_equal(found[id], values) for id in new)
        print_table(("What", "Bytes added to archives", "Share of the store", "Seconds"), rows)


def sizes(store: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in store.glob("*.lca")}
