"""The work behind `featstore export`."""

import json
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

from featstore.errors import ExistsError, FeatstoreError, UsageError, storage_error
from featstore.jobs import export_formats as formats
from featstore.jobs.pieces import described, open_noting_losses, pieces_of
from featstore.jobs.report import Failure
from featstore.storage.files import whole_file
from featstore.storage.location import Location
from featstore.store.info import ArrayInfo
from featstore.store.store import Store

TARGETS: dict[str, Callable[[Location, Store, ExitStack], formats.Target]] = {
    "hdf5": formats.Hdf5Target,
    "npy": formats.NpyTarget,
    "ark": formats.ArkTarget,
}


@dataclass
class ExportReport:
    path: str
    written: int = 0
    failed: list[Failure] = field(default_factory=list)
    other_time_axis: int = 0  # arrays whose time axis the format cannot record
    renamed: dict[str, str] = field(default_factory=dict)  # ids that the format cannot hold
    renamed_list: str | None = None  # the file that lists them


def export(
    source: Location, dest: Location, to: str, progress: Callable[[int], object] = int
) -> ExportReport:
    """It replaces no file."""
    if dest.is_remote:
        raise UsageError(f"{dest}: export writes local files only.")
    if to == "ark" and not dest.name.endswith(".ark"):
        dest = dest.join("feats.ark")
    listing = dest.join("renamed.jsonl") if to == "npy" else dest.with_suffix(".renamed.jsonl")
    for path in (dest, listing, *[formats.scp_beside(dest)] * (to == "ark")):
        if os.path.lexists(path.path) and not (
            to == "npy" and os.path.isdir(path.path) and not os.listdir(path.path)
        ):
            raise ExistsError(f"{path} exists, and export replaces nothing. Choose another name.")
    store, losses = open_noting_losses(source)
    report = ExportReport(str(dest), failed=[Failure(str(source), cause) for cause in losses])
    try:
        with ExitStack() as stack:
            target = TARGETS[to](dest, store, stack)
            for id, info in described(store):
                _export_one(store, id, info, target, report)
                progress(1)
            if report.renamed:
                report.renamed_list = str(listing)
                with whole_file(listing) as file:
                    for id, name in report.renamed.items():
                        file.write(json.dumps({"id": id, "name": name}).encode() + b"\n")
    except OSError as error:
        raise storage_error(str(dest), "write it", error) from None
    return report


def _export_one(
    store: Store,
    id: str,
    info: ArrayInfo | FeatstoreError,
    target: formats.Target,
    report: ExportReport,
) -> None:
    try:
        if isinstance(info, FeatstoreError):
            raise info
        name = target.add(info, _pieces(store, info))
    except FeatstoreError as error:
        report.failed.append(Failure.of(id, error))
        return
    report.written += 1
    report.other_time_axis += info.time_axis != 0 and not isinstance(target, formats.Hdf5Target)
    if name != id:
        report.renamed[id] = name


def _pieces(store: Store, info: ArrayInfo) -> formats.Pieces:
    """In C order, which an array with another time axis gives only as a whole."""
    if info.time_axis or not info.shape:
        yield (), store[info.id]
    else:
        yield from (((frames,), values) for frames, values in pieces_of(store, info))
