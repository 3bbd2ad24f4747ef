"""The work behind `featstore export`."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import reduce

from featstore.commands.export import formats
from featstore.commands.pieces import (
    described,
    open_noting_losses,
    pieces_of,
    watch_before_opening,
    watch_opened,
)
from featstore.commands.watch import Watch
from featstore.errors import ExistsError, FeatstoreError, UsageError, storage_error
from featstore.format.checksum import crc32c
from featstore.format.dtypes import FLOAT32, is_ml_dtype
from featstore.jobs.interrupts import noting_interrupts, raise_if_interrupted
from featstore.jobs.report import Failure
from featstore.storage.access import backend_of
from featstore.storage.changes import ChangedError
from featstore.storage.drafts import sweep
from featstore.storage.location import Location
from featstore.store.info import ArrayInfo
from featstore.store.store import Store

TARGETS: dict[str, Callable[[Location, Store, formats.Outputs], formats.Target]] = {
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
    other_dtype: int = 0  # arrays whose values are kept in the nearest type that the format has
    # Arrays, and the store itself, with attributes that the format
    dropped_attrs: int = 0  # has no place for,
    json_attrs: int = 0  # has no type for, and so holds as JSON text,
    renamed_attrs: int = 0  # or holds under another name.
    renamed: dict[str, str] = field(default_factory=dict)  # ids that the format cannot hold
    renamed_list: str | None = None  # the file that lists them


def export(
    source: Location, dest: Location, to: str, progress: Callable[[int], object] = int
) -> ExportReport:
    """It replaces no file, and keeps nothing if it raises."""
    if not backend_of(dest).has_paths:
        raise UsageError(f"{dest}: export writes local files only.")
    if to == "ark" and not dest.name.endswith(".ark"):
        dest = dest.join("feats.ark")
    listing = dest.join("renamed.jsonl") if to == "npy" else dest.with_suffix(".renamed.jsonl")
    sweep(dest.path)
    for path in (dest, listing, *[formats.scp_beside(dest)] * (to == "ark")):
        if os.path.lexists(path.path) and not (
            to == "npy" and os.path.isdir(path.path) and not os.listdir(path.path)
        ):
            raise ExistsError(f"{path} exists, and export replaces nothing. Choose another name.")
    with noting_interrupts():
        watch = Watch()
        watch_before_opening(source, watch)
        store, losses = open_noting_losses(source)
        watch_opened(store, watch)
        report = ExportReport(str(dest), failed=[Failure(str(source), cause) for cause in losses])
        try:
            with formats.Outputs() as outputs:
                with watch:
                    target = TARGETS[to](dest, store, outputs)
                    _count(target.altered, report)
                    attrs = _export_all(store, target, report, progress)
                if watch.has_grown:
                    _check_attrs(store, attrs, source)
                if report.renamed:
                    report.renamed_list, file = str(listing), outputs.open(listing)
                    for id, name in report.renamed.items():
                        file.write(json.dumps({"id": id, "name": name}).encode() + b"\n")
                raise_if_interrupted()
                target.finish()
                outputs.publish()
        except OSError as error:
            raise storage_error(str(dest), "write it", error) from None
    return report


def _export_all(
    store: Store, target: formats.Target, report: ExportReport, progress: Callable[[int], object]
) -> int:
    """Gives a checksum of the arrays' attributes."""
    checksum = 0
    for id, info in described(store):
        raise_if_interrupted()
        checksum = _with_attrs(checksum, info)
        try:
            if isinstance(info, FeatstoreError):
                raise info
            name, altered = _add(store, info, target)
        except FeatstoreError as error:
            report.failed.append(Failure.of(id, error))
        else:
            report.written += 1
            _count(altered, report)
            if name != id:
                report.renamed[id] = name
        progress(1)
    return checksum


def _add(store: Store, info: ArrayInfo, target: formats.Target) -> tuple[str, set[str]]:
    pieces = pieces_of(store, info)
    if not is_ml_dtype(info.dtype):
        return target.add(info, pieces)
    # The formats would hold it as nameless bytes, and float32 has every one of its values.
    widened = ((place, values.astype(FLOAT32)) for place, values in pieces)
    name, altered = target.add(replace(info, dtype=FLOAT32), widened)
    return name, altered | {"other_dtype"}


def _check_attrs(store: Store, checksum: int, source: Location) -> None:
    """An archive that was written anew, with the same values and more, looks as if appended to."""
    if reduce(_with_attrs, (info for _, info in described(store)), 0) != checksum:
        raise ChangedError(
            f"{source}: attributes changed while it was being read. Wait until nothing writes to "
            "it, then try again."
        )


def _with_attrs(checksum: int, info: ArrayInfo | FeatstoreError) -> int:
    if isinstance(info, FeatstoreError) or not info.attrs:
        return checksum
    return crc32c(json.dumps([info.id, info.attrs]).encode(), checksum)


def _count(altered: set[str], report: ExportReport) -> None:
    for way in altered:
        setattr(report, way, getattr(report, way) + 1)
