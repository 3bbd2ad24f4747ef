"""The commands that change a store or a manifest: `index`, `remove`, `compact` and `relocate`."""

from typing import Any

import click

from featstore.cli import options
from featstore.cli.options import flag, with_value
from featstore.cli.printing import end_job, print_report, size, some
from featstore.commands.upkeep import compact, index, relocate, remove
from featstore.errors import quoted, warn
from featstore.sources.choices import read_ids
from featstore.storage.location import Location


@click.command("index")
@click.argument("store")
@flag("--accept-loss", "Go on without the arrays that the store has lost.")
@options.storage_options
@options.as_json
def index_command(as_json: bool, **arguments: Any) -> None:
    """Write the store index, so that the store opens at once."""
    report = index(**arguments)
    _, (noun, count) = vars(report).items()
    print_report(report, as_json, [f"Indexed {count:,} {noun} in {report.store}."])


@click.command("remove")
@click.argument("store")
@with_value("--ids", "FILE", "Remove these ids. Each line is one whole id, but in a Kaldi table.")
@with_value("--select", "PATTERN", "Remove the ids that match.")
@flag("--dry-run", "List the ids that would be removed.")
@options.as_json
def remove_command(ids: str | None, dry_run: bool, as_json: bool, **arguments: Any) -> None:
    """Hide arrays or samples at once, without rewriting any.

    Their keys still read, until `featstore compact` frees their space.
    """
    listed = None if ids is None else read_ids(Location(ids))
    report = remove(ids=listed, dry_run=dry_run, **arguments)
    done = f"Removed {report.removed:,}, and {report.remaining:,} remain."
    unknown = some("Not in the store", list(map(quoted, report.unknown)))
    print_report(report, as_json, (report.ids if dry_run else [done]) + unknown)
    if dry_run and not as_json:
        summary = f"Would remove {len(report.ids):,} of {report.remaining:,}. Nothing was changed."
        click.echo(summary, err=True)
    if arguments["select"] is not None and not (report.removed or report.ids):
        warn(f"no id matches {quoted(arguments['select'])}. A pattern must match the whole id.")
    if padded := next((quoted(id) for id in report.unknown if id != id.strip()), None):
        warn(f"each line is one whole id, so the blanks around {padded} count.")


@click.command("compact")
@click.argument("store")
@click.option(
    "--keep",
    type=click.Choice(["first", "last"]),
    help="Which value of an id to keep, by the archives' names, if they hold different ones.",
)
@options.as_json
def compact_command(as_json: bool, **arguments: Any) -> None:
    """Free the space of removed and replaced arrays, and mend ids that are stored twice.

    Archives that hold any are copied under new names, so their keys change. Manifests inside the
    store are rewritten, and `featstore relocate MANIFEST` mends any other.
    """
    report = compact(**arguments)
    freed = size(max(report.freed_bytes, 0))
    lines = [f"Compacted {len(report.archives):,} archive(s), which freed {freed}."]
    if report.duplicates:
        lines.append(f"Kept one copy each of {report.duplicates:,} id(s) that had several.")
    end_job(report, as_json, lines + some("Manifests rewritten", report.manifests))


@click.command("relocate")
@click.argument("manifest")
@options.map_prefix
@options.storage_options
@options.as_json
def relocate_command(as_json: bool, **arguments: Any) -> None:
    """Point a Lhotse manifest at the places where its arrays are now.

    It follows arrays that were replaced or compacted, and drops the cuts whose arrays were removed.
    If folders have moved, add --map-prefix. If any array is not found, the manifest stays as it is.
    """
    report = relocate(**arguments)
    end_job(report, as_json, [f"Changed {report.changed:,} path(s) in {report.manifest}."])
