"""The options that all reads of a store share, and what they mean for each field."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from numbers import Real
from typing import Any

import numpy as np

from featstore.arguments import as_integer
from featstore.errors import UnsupportedError, UsageError, placed, quoted
from featstore.format.fields import PLAIN, Field, FieldKind, check_known, listed
from featstore.format.layout import Array
from featstore.format.limits import MAX_VALUES
from featstore.lazy import load
from featstore.loading.transforms import Transform, as_transform
from featstore.reading.assembly import MASK_SUFFIX, OFFSETS_SUFFIX
from featstore.reading.requests import FieldRead, as_dtype

# Fields that run in time together may differ by this many frames of the coarsest one, since windows
# and convolutions lose a few at the ends.
_SLACK = 3
_MAX_STEP = 100  # frames of the coarsest field, between two moments at which all frames start


@dataclass
class ReadOptions:
    """A user's options, checked. For samples, those that concern a field may be dicts by field."""

    crop: Any = None
    seed: int | None = None
    pad_value: Any = 0.0
    on_error: str = "raise"
    dtype: Any = None
    fields: Iterable[str] | None = None
    ids: bool = True
    transform: Transform | None = None
    padding: Any = "right"
    pad_to_multiple: Any = None
    masks: Any = False
    rates: Any = None

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "ReadOptions":
        """Picks the options from a public function's `locals()`."""
        return cls(
            **{name: arguments[name] for name in cls.__dataclass_fields__.keys() & arguments}
        )

    def __post_init__(self) -> None:
        self.crop = _checked(self.crop, lambda size: as_integer("crop", size, 1, MAX_VALUES))
        self.dtype = _checked(self.dtype, as_dtype)
        self.fields = _as_names(self.fields)
        if self.rates is not None:
            if not isinstance(self.rates, Mapping):
                raise UnsupportedError("rates is a dict of frames a second, as in {'mel': 100}.")
            if self.crop is None:
                raise UsageError(f"rates for {listed(self.rates)} align crops, so give crop too.")
            self.rates = _checked(self.rates, _as_rate)
        if self.on_error not in ("raise", "skip"):
            raise UsageError(f"on_error is 'raise' or 'skip', not {self.on_error!r}.")
        self.transform = as_transform(self.transform)


class Crops:
    """Windows that start at the same moment, in fields of different rates.

    A window starts after a whole number of *steps*. A step is the shortest stretch of time that is
    a whole number of frames in every field. With one field, it is one frame. Without `rates`, the
    windows are taken to last equally long, so their sizes stand for the rates.
    """

    def __init__(self, sizes: Mapping[str, int], rates: Mapping[str, float] | None = None) -> None:
        self.sizes, self._rates = sizes, rates
        frames = sizes if rates is None else _in_whole_numbers(sizes, rates)
        self._steps_in_window = math.gcd(*frames.values())
        self._steps = {name: count // self._steps_in_window for name, count in frames.items()}

    def choices(self, lengths: Mapping[str, Array]) -> Array:
        """Returns how many starts each sample's windows can have: 0 if its fields do not align."""
        last = [(lengths[name] - size) // self._steps[name] for name, size in self.sizes.items()]
        choices: Array = np.maximum(reduce(np.minimum, last), 0) + 1
        if len(self.sizes) > 1:
            spans = np.array([lengths[name] / step for name, step in self._steps.items()])
            choices[np.ptp(spans, axis=0) * min(self._steps.values()) > _SLACK + 1e-6] = 0
        return choices

    def advice(self) -> str | None:
        """Returns a warning if the sizes are nearly, but not quite, in a simple ratio."""
        if self._rates or self._steps_in_window > 1 or min(self.sizes.values()) <= _SLACK:
            return None
        return (
            f"the sizes in crop={dict(self.sizes)} have no common factor, so windows start only at "
            "multiples of their own size. Give them in the exact ratio of the fields' rates, or "
            "give rates."
        )

    def ends(self, name: str, steps: Array) -> tuple[list[int], list[int]]:
        starts = steps * self._steps[name]
        return starts.tolist(), (starts + self.sizes[name]).tolist()

    def misalignment(self, lengths: Mapping[str, int]) -> str:
        names = sorted(self.sizes, key=lambda name: lengths[name] / self._steps[name])
        short, long = names[0], names[-1]
        found = (
            f"the field {quoted(long)} has {lengths[long]:,} frames and {quoted(short)} has "
            f"{lengths[short]:,}"
        )
        if rates := self._rates:
            return (
                f"{found}. At the rates {rates[long]:g} and {rates[short]:g} they do not last "
                "equally long, so their crops cannot align. Check the rates."
            )
        return (
            f"{found}, so crops of {self.sizes[long]:,} and {self.sizes[short]:,} cannot align. "
            "Crop only fields that run in time together, in the ratio of their rates, as in "
            "crop={'mel': 200, 'codes': 50}. For windows of other sizes, give rates too."
        )


def _in_whole_numbers(names: Iterable[str], rates: Mapping[str, float]) -> dict[str, int]:
    """Returns whole numbers in the ratio of these fields' rates."""
    for name in names:
        if rates.get(name) is None:
            raise UsageError(f"the field {quoted(name)} is cropped, and rates lacks it.")
    coarsest = min(names, key=rates.__getitem__)
    ratios, step = {}, 1
    for name in names:
        ratio = rates[name] / rates[coarsest]
        ratios[name] = load("fractions").Fraction(ratio).limit_denominator(_MAX_STEP)
        step = math.lcm(step, ratios[name].denominator)
        if step > _MAX_STEP or not math.isclose(ratios[name], ratio):
            raise UsageError(
                f"the field {quoted(name)} at the rate {rates[name]:g} cannot align with "
                f"{quoted(coarsest)} at {rates[coarsest]:g}: within {_MAX_STEP} frames, they never "
                "again start a frame at the same moment. Give exact rates, such as 22050 / 256."
            )
    return {name: int(ratio * step) for name, ratio in ratios.items()}


def _as_rate(rate: Any) -> float:
    if not (isinstance(rate, Real) and 1e-9 < float(rate) < 1e9):
        raise UsageError(f"a rate is a positive number of frames a second, not {quoted(rate)}.")
    return float(rate)


def choose_fields(
    available: Mapping[str, FieldRead], options: ReadOptions
) -> tuple[dict[str, FieldRead], Crops | None]:
    """Returns how to read each chosen field, and the crops if there are any.

    The options may also name fields that are not chosen, so that one set serves any `fields=`.
    """
    skips = options.on_error == "skip"
    if PLAIN.name in available:
        field = available[PLAIN.name].field
        check_plain(field, **vars(options))
        read = FieldRead(field, dtype=options.dtype, pad_value=options.pad_value, skips=skips)
        read = read.padded_as(options.padding, options.pad_to_multiple, options.masks)
        return {PLAIN.name: read}, Crops({PLAIN.name: options.crop}) if options.crop else None
    names = list(available if options.fields is None else dict.fromkeys(options.fields))
    check_known("fields", names, available)
    if not names:
        raise UsageError(f"fields is empty. Choose some of {listed(available)}.")
    arrays = [name for name in names if available[name].kind is FieldKind.ARRAY]
    if len(arrays) != 1 and not isinstance(options.dtype, dict | None):
        raise UsageError(
            f"one dtype would apply to all of {listed(arrays or names)}. Name the fields that it "
            f"is for, as in dtype={{{quoted((arrays or names)[0])}: '{options.dtype}'}}."
        )
    if not arrays and not isinstance(options.crop, dict | None):
        raise UsageError(f"crop is for array fields, and none of {listed(names)} is one.")
    sizes = _by_field("crop", options.crop, arrays, available)
    pads = _by_field("pad_value", options.pad_value, arrays, available)
    dtypes = _by_field("dtype", options.dtype, arrays, available)
    chosen = {
        name: available[name]._replace(
            dtype=dtypes.get(name), pad_value=pads.get(name, 0), skips=skips
        )
        for name in names
    }
    if options.padding != "right" or options.pad_to_multiple is not None or options.masks:
        _add_padding(chosen, options, arrays, available)
    rates = options.rates and _by_field("rates", options.rates, arrays, available)
    return chosen, Crops(sizes, rates) if sizes else None


def _add_padding(
    chosen: dict[str, FieldRead],
    options: ReadOptions,
    arrays: list[str],
    available: Mapping[str, FieldRead],
) -> None:
    sides = _by_field("padding", options.padding, arrays, available)
    multiples = _by_field("pad_to_multiple", options.pad_to_multiple, arrays, available)
    masks = _by_field("masks", options.masks, arrays, available)
    for name in arrays:
        given = sides.get(name, "right"), multiples.get(name), masks.get(name, False)
        try:
            read = chosen[name] = chosen[name].padded_as(*given)
        except UsageError as error:
            raise placed(error, f"field {quoted(name)}") from None
        extra = name + (MASK_SUFFIX if read.has_mask else OFFSETS_SUFFIX)
        if (read.has_mask or read.padding == "none") and extra in chosen:
            raise UsageError(
                f"the batch would have the name {quoted(extra)} twice: for that field, and for the "
                f"padding of {quoted(name)}. Leave that field out with fields=."
            )


def check_plain(field: Field, fields: object, **options: Any) -> None:
    """For a field that is read as plain arrays, refuses the options that only samples take."""
    if fields is not None:
        raise UnsupportedError("fields is for samples, but the store holds plain arrays.")
    for option, given in options.items():
        if hasattr(given, "keys") and not callable(given):
            raise UnsupportedError(
                f"{option} names fields ({listed(given)}), but the store holds plain arrays. For "
                f"those, {option} takes no dict."
            )
    if field.is_string:
        raise UsageError(
            f"the field {quoted(field.name)} is {field.kind.phrase}, which cannot be padded. "
            f"Read it from the store of samples, with fields=[{quoted(field.name)}]."
        )


def _by_field(
    option: str, given: Any, arrays: list[str], available: Mapping[str, FieldRead]
) -> dict[str, Any]:
    """Returns an option's value for each field. A single value is for all of `arrays`."""
    if given is None and option not in ("pad_value", "padding"):
        return {}
    if not isinstance(given, Mapping):
        return dict.fromkeys(arrays, given)
    check_known(option, given, available)
    for name in given:
        kind = available[name].kind
        if kind is not FieldKind.ARRAY and (option, kind) != ("dtype", FieldKind.NUMBER):
            raise UsageError(
                f"{option} names the field {quoted(name)}, which is {kind.phrase} and so "
                f"takes no {option}."
            )
    return {name: value for name, value in given.items() if value is not None}


def _checked(given: Any, check: Callable[[Any], Any]) -> Any:
    """Checks one value, or each value in a dict by field."""
    if given is None:
        return None
    if not isinstance(given, Mapping):
        return check(given)
    checked = {}
    for name, value in given.items():
        try:
            checked[name] = None if value is None else check(value)
        except UsageError as error:
            raise placed(error, f"field {quoted(name)}") from None
    return checked


def _as_names(fields: Iterable[str] | None) -> tuple[str, ...] | None:
    if fields is None:
        return None
    if isinstance(fields, str):
        return (fields,)
    if not isinstance(fields, Iterable):
        raise UnsupportedError(f"fields is a list of names, not {type(fields).__name__}.")
    return tuple(fields)
