"""The options of a read, for each field of a sample, and crops that align across fields."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from featstore.errors import UnsupportedError, UsageError, quoted
from featstore.format.dtypes import DType
from featstore.format.fields import FieldKind, check_known, listed
from featstore.format.layout import Array
from featstore.loading.batch import LoadOptions

_SLACK = 3  # frames of the coarsest field. Windows and convolutions lose a few at the ends.
_FOR_PLAIN_ARRAYS = {
    "fields": "left out",
    "crop": "a number of frames",
    "pad_value": "a number",
    "dtype": "a bool, integer, float or complex type",
}


class FieldOptions(NamedTuple):
    pad_value: Any
    dtype: DType | None


class Crops:
    """Windows that cover the same stretch of time, in fields of different rates.

    They start at a common *place*: the shortest stretch that is whole frames in every field.
    """

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self.sizes = sizes
        self._places = math.gcd(*sizes.values())  # in one window

    def choices(self, lengths: Mapping[str, Array]) -> Array:
        """At how many places each sample's windows can start: none if its fields do not align."""
        spans = np.array([lengths[name] / size for name, size in self.sizes.items()])
        is_aligned = np.ptp(spans, axis=0) * min(self.sizes.values()) <= _SLACK + 1e-6
        last = [(lengths[name] - size) // self._step(name) for name, size in self.sizes.items()]
        choices: Array = (np.maximum(np.min(last, axis=0), 0) + 1) * is_aligned
        return choices

    def advice(self) -> str | None:
        """For sizes that are nearly, but not quite, in a simple ratio."""
        if self._places > 1 or min(self.sizes.values()) <= _SLACK:
            return None
        return (
            f"the sizes in crop={dict(self.sizes)} have no common factor, so windows start only at "
            "multiples of their own size. Give them in the exact ratio of the fields' rates."
        )

    def ends(self, name: str, places: Array) -> tuple[list[int], list[int]]:
        starts = places * self._step(name)
        return starts.tolist(), (starts + self.sizes[name]).tolist()

    def misalignment(self, lengths: Mapping[str, int]) -> str:
        names = sorted(self.sizes, key=lambda name: lengths[name] / self.sizes[name])
        short, long = names[0], names[-1]
        return (
            f"the field {quoted(long)} has {lengths[long]:,} frames and {quoted(short)} has "
            f"{lengths[short]:,}, so crops of {self.sizes[long]:,} and {self.sizes[short]:,} "
            "cannot align. Crop only fields that run in time together, in the ratio of their "
            "rates, as in crop={'mel': 200, 'codes': 50}."
        )

    def _step(self, name: str) -> int:
        return self.sizes[name] // self._places


def choose_fields(
    kinds: Mapping[str, FieldKind], options: LoadOptions
) -> tuple[dict[str, FieldOptions], Crops | None]:
    """The fields to read. Options may name others too, so that one set serves any `fields=`."""
    names = list(kinds) if options.fields is None else list(dict.fromkeys(options.fields))
    check_known("fields", names, kinds)
    if not names:
        raise UsageError(f"fields is empty. Choose some of {listed(kinds)}.")
    arrays = [name for name in names if kinds[name] is FieldKind.ARRAY]
    if not isinstance(options.dtype, Mapping | None) and len(arrays) != 1:
        raise UsageError(
            f"one dtype would apply to all of {listed(arrays or names)}. Name the fields that it "
            f"is for, as in dtype={{{quoted((arrays or names)[0])}: '{options.dtype}'}}."
        )
    if not isinstance(options.crop, Mapping | None) and not arrays:
        raise UsageError(f"crop is for array fields, and none of {listed(names)} is one.")
    sizes = _by_field("crop", options.crop, arrays, kinds, [FieldKind.ARRAY])
    pads = _by_field("pad_value", options.pad_value, arrays, kinds, [FieldKind.ARRAY])
    dtypes = _by_field("dtype", options.dtype, arrays, kinds, [FieldKind.ARRAY, FieldKind.NUMBER])
    chosen = {name: FieldOptions(pads.get(name, 0), dtypes.get(name)) for name in names}
    return chosen, Crops(sizes) if sizes else None


def check_plain(options: LoadOptions) -> None:
    """For a store that has no fields."""
    for option, advice in _FOR_PLAIN_ARRAYS.items():
        given = getattr(options, option)
        if given is not None and (option == "fields" or isinstance(given, Mapping)):
            raise UnsupportedError(
                f"{option} names fields ({listed(given)}), but the store holds plain arrays. "
                f"For those, {option} is {advice}."
            )


def _by_field(
    option: str,
    given: Any,
    arrays: list[str],
    kinds: Mapping[str, FieldKind],
    allowed: list[FieldKind],
) -> dict[str, Any]:
    """A single value is for all of `arrays`."""
    if not isinstance(given, Mapping):
        return {} if given is None and option != "pad_value" else dict.fromkeys(arrays, given)
    check_known(option, given, kinds)
    for name in given:
        if kinds[name] not in allowed:
            raise UsageError(
                f"{option} names the field {quoted(name)}, which is {kinds[name].phrase} and so "
                f"takes no {option}."
            )
    return {name: value for name, value in given.items() if value is not None}
