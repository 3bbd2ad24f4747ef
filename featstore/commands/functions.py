"""The public `verify`, `recover`, `export` and `index`. Each returns what `--json` prints."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from featstore.commands import recover as recovering
from featstore.commands.export import exporting
from featstore.commands.verification import verifying
from featstore.commands.verification.findings import Finding, Findings
from featstore.errors import MissingFileError
from featstore.format.fields import PLAIN_FIELDS
from featstore.jobs.changing import index_anew
from featstore.sources.choices import as_texts
from featstore.sources.references import References
from featstore.storage.access import check_writable, is_folder
from featstore.storage.location import Location, Options, PathLike
from featstore.store.catalog import Catalog
from featstore.store.members import Scope


@dataclass(frozen=True)
class Damage:
    path: str
    offset: int | None  # in bytes
    id: str | None  # None if no item is affected, or if its id is lost too
    field: str | None
    cause: str


@dataclass
class VerifyReport:
    files: int
    intact: int
    damaged: list[Damage]
    torn: list[Damage]  # the tails of writes that never returned, which are no damage
    notes: list[str]

    @classmethod
    def of(cls, found: Findings) -> "VerifyReport":
        return cls(
            found.files,
            found.intact,
            _as_damage(found.damaged),
            _as_damage(found.torn),
            found.notes,
        )


@dataclass
class RecoverReport:
    path: str
    saved: int
    lost: list[Damage]
    torn: list[Damage]

    @classmethod
    def of(cls, new: Location, found: Findings) -> "RecoverReport":
        return cls(str(new), found.intact, _as_damage(found.damaged), _as_damage(found.torn))


@dataclass
class IndexReport:
    store: str
    arrays: int


@dataclass
class SampleIndexReport:
    store: str
    samples: int


def verify(
    paths: PathLike | Iterable[PathLike],
    *,
    map_prefix: Mapping[str, str] | None = None,
    storage_options: Options = None,
) -> VerifyReport:
    """Checks archives, stores, legacy files and manifests. Damage is reported, not raised."""
    each: Any = [paths] if isinstance(paths, str | bytes | os.PathLike) else paths
    locations = [Location(path, storage_options) for path in each]
    return VerifyReport.of(
        verifying.verify(locations, files=References(map_prefix, storage_options))
    )


def recover(archive: PathLike, dest: PathLike, *, storage_options: Options = None) -> RecoverReport:
    """Saves every intact array, sample or row of an archive in a new one, under its old key."""
    new = Location(dest, storage_options).with_suffix(".lca")
    return RecoverReport.of(new, recovering.recover(Location(archive, storage_options), new))


def export(
    store: PathLike,
    dest: PathLike,
    to: str,
    *,
    fields: Iterable[str] = (),
    storage_options: Options = None,
) -> exporting.ExportReport:
    """Writes a store as "hdf5", "npy", "ark", "safetensors" or "parquet". It replaces no file."""
    source = Location(store, storage_options)
    return exporting.export(source, Location(dest), to, fields=as_texts("fields", fields))


def index(
    store: PathLike, *, accept_loss: bool = False, storage_options: Options = None
) -> IndexReport | SampleIndexReport:
    """Writes the store index, so that the store opens at once.

    A store that has lost arrays is refused, unless `accept_loss` says to go on without them.
    """
    root = Location(store, storage_options)
    check_writable(root)
    if not is_folder(root):
        raise MissingFileError(f"{root}: there is no such folder. A store is a folder of archives.")
    count = index_anew(root, accept_loss)
    has_fields = count and Catalog(Scope(root)).index().fields != PLAIN_FIELDS
    return SampleIndexReport(str(root), count) if has_fields else IndexReport(str(root), count)


def _as_damage(findings: list[Finding]) -> list[Damage]:
    return [Damage(one.path, one.offset, one.id, one.field, one.cause) for one in findings]
