"""The public `verify` and `recover`."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from featstore.archive.findings import Finding, Findings
from featstore.commands import recover as recovering
from featstore.commands.verification import verifying
from featstore.progress_bars import progress_bar
from featstore.sources.references import References
from featstore.storage.location import Location, Options, PathLike


@dataclass
class RecoverReport:
    path: str
    saved: int
    lost: list[Finding]
    torn: list[Finding]

    @classmethod
    def of(cls, new: Location, found: Findings) -> "RecoverReport":
        return cls(str(new), found.intact, found.damaged, found.torn)


def verify(
    paths: PathLike | Iterable[PathLike],
    *,
    map_prefix: Mapping[str, str] | None = None,
    progress: bool | None = None,
    storage_options: Options = None,
) -> Findings:
    """Checks archives, stores, legacy files and manifests. Damage is reported, not raised."""
    each: Any = [paths] if isinstance(paths, str | bytes | os.PathLike) else paths
    locations = [Location(path, storage_options) for path in each]
    with progress_bar("B", is_shown=progress) as bar:
        return verifying.verify(locations, bar.update, References(map_prefix, storage_options))


def recover(
    archive: PathLike,
    dest: PathLike,
    *,
    progress: bool | None = None,
    storage_options: Options = None,
) -> RecoverReport:
    """Saves every intact array, sample or row of an archive in a new one, under its old key."""
    new = Location(dest, storage_options).with_suffix(".lca")
    with progress_bar("B", is_shown=progress) as bar:
        found = recovering.recover(Location(archive, storage_options), new, bar.update)
    return RecoverReport.of(new, found)
