"""Finds stores that are read as one, although their attributes describe different features."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from featstore.errors import FeatstoreError, quoted
from featstore.storage.access import backend_of
from featstore.storage.settings import read_settings
from featstore.store.members import Scope

# Arrays that differ in one of these cannot be trained on together. Lhotse's names are here too.
_OF_FEATURES = {
    "features", "bins", "coefficients", "sample_rate", "frame_length", "frame_shift", "window",
    "preemphasis", "lifter", "low_hz", "high_hz", "layer", "layers", "sampling_rate",
    "num_features", "num_mel_bins", "checkpoint", "revision", "encoder", "tokenizer", "vae",
}  # fmt: skip


def describes_features(attribute: str) -> bool:
    return attribute in _OF_FEATURES or "model" in attribute.split("_")


def disagreement(name: str, values: dict[str, Any]) -> str | None:
    """Describes the first difference among the values, which are given by store."""
    pairs = iter(values.items())
    for first, value in pairs:
        for second, other in pairs:
            if other != value and quoted(other) != "nan":
                return f"{name} is {quoted(value)} in {first} and {quoted(other)} in {second}"
    return None


def mixture_warning(scope: Scope, archives: Iterable[str]) -> str | None:
    folders = {str(folder): folder for folder in scope.folders}
    if scope.files is None or backend_of(scope.root).has_cheap_requests:
        one_in_each = {name.rpartition("/")[0]: name for name in archives}
        folders |= {str(at.parent): at.parent for at in map(scope.locate, one_in_each.values())}
    values: dict[str, dict[str, Any]] = {}
    for place, folder in folders.items() if len(folders) > 1 else ():
        with suppress(FeatstoreError):  # Reading arrays does not need the settings.
            for name, value in read_settings(folder).get("attrs", {}).items():
                if describes_features(name):
                    values.setdefault(name, {})[place] = value
    if causes := list(filter(None, map(disagreement, values, values.values()))):
        return (
            f"{scope.root}: these stores hold different features, and are opened as one: "
            f"{'; '.join(causes[:3])}. If that is not meant, open them separately."
        )
    return None
