"""The work behind `featstore export`."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import TypeVar

from featstore.archive.watch import Watch
from featstore.commands.export import flat_formats, formats, grouped_hdf5, sample_formats
from featstore.commands.pieces import (
    StoredArray,
    described,
    open_noting_losses,
    read_in_pieces,
    watch_before_opening,
    watch_opened,
)
from featstore.commands.stored_samples import StoredSample, named_fields, stored_samples
from featstore.errors import ExistsError, FeatstoreError, UsageError, storage_error
from featstore.format.blocks import crc32c
from featstore.format.fields import Fields
from featstore.jobs.interrupts import noting_interrupts, raise_if_interrupted
from featstore.jobs.report import Failure
from featstore.storage.access import backend_of
from featstore.storage.changes import ChangedError
from featstore.storage.drafts import sweep
from featstore.storage.location import Location
from featstore.store.store import Store, view_of

TARGETS: dict[str, Callable[[Location, Store, formats.Outputs], formats.Target]] = {
    "hdf5": formats.Hdf5Target,
    "npy": formats.NpyTarget,
    "ark": formats.ArkTarget,
    "safetensors": flat_formats.SafetensorsTarget,
    "parquet": flat_formats.ParquetTarget,
}
_SAMPLE_TARGETS: dict[
    str, Callable[[Location, Store, formats.Outputs], sample_formats.SampleTarget]
] = {
    "hdf5": sample_formats.Hdf5Samples,
    "npy": sample_formats.NpySamples,
    "ark": sample_formats.ArkSamples,
    "safetensors": flat_formats.SafetensorsTarget,
    "parquet": flat_formats.ParquetTarget,
}
_Item = TypeVar("_Item", StoredArray, StoredSample)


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


@dataclass
class SampleExportReport(ExportReport):
    """Its counts are of samples."""

    fields: list[str] = field(default_factory=list)
    left_out_fields: list[str] = field(default_factory=list)
    renamed_fields: dict[str, str] = field(default_factory=dict)
    text_as_bytes: int = 0  # samples with text that has a NUL or is very long, kept as its UTF-8


def export(
    source: Location,
    dest: Location,
    to: str,
    progress: Callable[[int], object] = int,
    fields: Sequence[str] = (),
) -> ExportReport:
    """It replaces no file, and keeps nothing if it raises. With no `fields`, it takes them all."""
    if to not in TARGETS:
        raise UsageError(f"export writes {', '.join(TARGETS)}, not {to!r}.")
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
        held = view_of(store).catalog.index().fields
        chosen = named_fields(held, fields, source)
        is_grouped = to == "hdf5" and grouped_hdf5.has_layout(store)
        report = (
            _sample_report(dest, to, chosen, held, is_grouped) if held else ExportReport(str(dest))
        )
        report.failed += [Failure(str(source), cause) for cause in losses]
        try:
            with formats.Outputs() as outputs:
                with watch:
                    target: formats.Target
                    if held:
                        make = grouped_hdf5.target_for if is_grouped else _SAMPLE_TARGETS[to]
                        target = make(dest, store, outputs)
                        samples = stored_samples(store, chosen)
                        attrs = _export_all(samples, target.add_sample, report, progress)
                    else:
                        target = TARGETS[to](dest, store, outputs)
                        add = partial(_add, target, to != "safetensors")
                        attrs = _export_all(described(store), add, report, progress)
                    _count(target.altered, report)
                if watch.has_grown:
                    _check_attrs(store, chosen, attrs, source)
                _list_renamed(report, listing, outputs)
                raise_if_interrupted()
                target.finish()
                outputs.publish()
        except OSError as error:
            raise storage_error(str(dest), "write it", error) from None
    return report


def _sample_report(
    dest: Location, to: str, chosen: Fields, held: Fields, is_grouped: bool
) -> SampleExportReport:
    report = SampleExportReport(str(dest), fields=[one.name for one in chosen])
    report.left_out_fields = [one.name for one in held if one not in chosen]
    if to == "ark":
        sample_formats.check_fits_ark(chosen, held)
    elif to in ("hdf5", "npy") and not is_grouped:
        report.renamed_fields = sample_formats.renamed_fields(report.fields)
    return report


def _list_renamed(report: ExportReport, listing: Location, outputs: formats.Outputs) -> None:
    fields = report.renamed_fields if isinstance(report, SampleExportReport) else {}
    if report.renamed or fields:
        report.renamed_list, file = str(listing), outputs.open(listing)
        for kind, renamed in (("field", fields), ("id", report.renamed)):
            for own, name in renamed.items():
                file.write(json.dumps({kind: own, "name": name}).encode() + b"\n")


def _export_all(
    items: Iterator[tuple[str, _Item | FeatstoreError]],
    add: Callable[[_Item], tuple[str, set[str]]],
    report: ExportReport,
    progress: Callable[[int], object],
) -> int:
    """Gives a checksum of their attributes."""
    checksum = 0
    for id, info in items:
        raise_if_interrupted()
        checksum = _with_attrs(checksum, info)
        try:
            if isinstance(info, FeatstoreError):
                raise info
            name, altered = add(info)
        except FeatstoreError as error:
            report.failed.append(Failure.of(id, error))
        else:
            report.written += 1
            _count(altered, report)
            if name != id:
                report.renamed[id] = name
        progress(1)
    return checksum


def _add(target: formats.Target, widens: bool, array: StoredArray) -> tuple[str, set[str]]:
    if not widens:
        return target.add(array.info, read_in_pieces(*array))
    info, pieces, retyped = formats.widened(array.info, read_in_pieces(*array))
    name, altered = target.add(info, pieces)
    return name, altered | retyped


def _check_attrs(store: Store, fields: Fields, checksum: int, source: Location) -> None:
    """An archive that was written anew, with the same values and more, looks as if appended to."""
    items = stored_samples(store, fields) if fields else described(store)
    if reduce(_with_attrs, (info for _, info in items), 0) != checksum:
        raise ChangedError(
            f"{source}: attributes changed while it was being read. Wait until nothing writes to "
            "it, then try again."
        )


def _with_attrs(checksum: int, info: StoredArray | StoredSample | FeatstoreError) -> int:
    if isinstance(info, FeatstoreError) or not info.attrs:
        return checksum
    return crc32c(json.dumps([info.id, info.attrs]).encode(), checksum)


def _count(altered: set[str], report: ExportReport) -> None:
    for way in altered:
        setattr(report, way, getattr(report, way) + 1)
