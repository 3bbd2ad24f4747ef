"""`export`: checks the destination, opens the store, and runs the function of one format."""

import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial, reduce
from typing import IO, cast

from featstore.commands.contents import Contents
from featstore.commands.export.flat_files import (
    ReaderLeft,
    scp_beside,
    stream_ark,
    write_ark,
    write_npy,
)
from featstore.commands.export.lhotse_cuts import write_cuts
from featstore.commands.export.parquet import write_parquet
from featstore.commands.export.safetensors import write_safetensors
from featstore.commands.export.targets import Export, ExportReport, add_to_checksum
from featstore.errors import (
    ExistsError,
    FeatstoreWarning,
    UsageError,
    collecting_warnings,
    storage_error,
    warn,
)
from featstore.jobs.interrupts import raise_if_interrupted
from featstore.jobs.report import Failure
from featstore.progress_bars import progress_bar
from featstore.sources.choices import as_texts
from featstore.storage.changes import ChangedError
from featstore.storage.durability import sweep
from featstore.storage.location import Location, Options, PathLike
from featstore.store.losses import find_losses, refuse_losses
from featstore.store.members import find_scope
from featstore.store.store import Store
from featstore.store.store import open as open_store
from featstore.types import ExportFormat


def _write_hdf5(export: Export) -> None:
    from featstore.commands.export.hdf5 import write_hdf5  # Importing h5py is slow.

    write_hdf5(export)


FORMATS: dict[str, Callable[[Export], None]] = {
    "hdf5": _write_hdf5,
    "npy": write_npy,
    "ark": write_ark,
    "safetensors": write_safetensors,
    "parquet": write_parquet,
    "lhotse": write_cuts,
}


def export(
    store: Store | PathLike,
    dest: PathLike | IO[bytes],
    to: ExportFormat,
    *,
    fields: Iterable[str] = (),
    frame_shift: float | None = None,
    sample_rate: int | None = None,
    progress: bool | None = None,
    storage_options: Options = None,
) -> ExportReport:
    """Writes a store or a view as "hdf5", "npy", "ark", "safetensors", "parquet" or "lhotse".

    It replaces no file, and keeps nothing if it raises. Only an "ark" can go to a binary stream.
    "lhotse" is a cut manifest that points into the store, and needs `frame_shift`, in seconds,
    unless the store records it.
    """
    if to not in FORMATS:
        raise UsageError(f"export writes {', '.join(FORMATS)}, not {to!r}.")
    write, names = FORMATS[to], as_texts("fields", fields)
    if to == "lhotse":
        write = partial(write_cuts, frame_shift=frame_shift, sample_rate=sample_rate)
    elif frame_shift or sample_rate:
        raise UsageError("a frame shift and a sample rate are only for a Lhotse manifest.")
    if isinstance(dest, os.PathLike) or not hasattr(dest, "write"):
        path, listing = _free_paths(Location(dest), to)
    elif to == "ark":
        write = partial(stream_ark, stream=cast(IO[bytes], dest))
        path, listing = Location("standard output"), None
    else:
        raise UsageError("only an ark can be a stream. For a file named -, write ./-")
    source = store if isinstance(store, Store) else Location(store, storage_options)
    losses: list[str] = []
    contents = Contents(source, is_watched=True, open=partial(_open_what_is_left, losses))
    root, watch = contents.location, contents.watch
    assert contents.store is not None
    try:
        with (
            progress_bar(" items", contents.count, progress) as bar,
            Export(contents.store, contents.named_fields(names), path, bar.update) as run,
            suppress(ReaderLeft),
        ):
            run.report.failed += [Failure(str(root), cause) for cause in losses]
            with watch:
                write(run)
            # An archive that was rewritten with the same values, and more, looks appended to.
            if watch.has_grown and reduce(add_to_checksum, run.scan(), 0) != run.attrs_checksum:
                raise ChangedError(
                    f"{root}: attributes changed while it was being read. Wait until nothing "
                    "writes to it, then try again."
                )
            if listing and (run.report.renamed or run.renamed_fields):
                _list_renamed(run, listing)
            raise_if_interrupted()
            run.publish()
    except OSError as error:
        raise storage_error(str(path), "write it", error) from None
    return run.report


def _free_paths(dest: Location, to: str) -> tuple[Location, Location]:
    """Returns where the export and its list of renamed ids go, if both paths are free."""
    if not dest.is_local:
        raise UsageError(f"{dest}: export writes local files only.")
    if to == "ark" and not dest.name.endswith(".ark"):
        dest = dest.join("feats.ark")
    listing = dest.join("renamed.jsonl") if to == "npy" else dest.with_suffix(".renamed.jsonl")
    sweep(dest.path)
    for path in [dest, listing, scp_beside(dest)] if to == "ark" else [dest, listing]:
        is_empty_folder = to == "npy" and os.path.isdir(path.path) and not os.listdir(path.path)
        if os.path.lexists(path.path) and not is_empty_folder:
            raise ExistsError(f"{path} exists, and export replaces nothing. Choose another name.")
    return dest, listing


def _open_what_is_left(losses: list[str], location: Location) -> Store:
    """Opens a store, and lists each loss and any damage that `open` warns of."""
    found = find_losses(find_scope(location.given, location.options))
    refuse_losses(loss for loss in found if not loss.is_damage)  # This only warns of them.
    losses += [loss.message for loss in found if loss.is_damage]
    with collecting_warnings() as caught:
        store = open_store(
            location.given, storage_options=location.options, allow_missing=bool(found)
        )
    for warning in caught:
        if type(warning) is FeatstoreWarning:
            losses.append(str(warning))
        else:
            warn(str(warning), type(warning))
    return store


def _list_renamed(run: Export, listing: Location) -> None:
    run.report.renamed_list, file = str(listing), run.open(listing)
    for kind, renamed in (("field", run.renamed_fields), ("id", run.report.renamed)):
        for own, name in renamed.items():
            file.write(json.dumps({kind: own, "name": name}).encode() + b"\n")
