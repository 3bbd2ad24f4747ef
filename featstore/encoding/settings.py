"""The settings of a writer or a job: a codec, a precision and a time axis for each field."""

from collections.abc import Iterable, Mapping
from numbers import Real
from operator import is_
from typing import Any

from featstore.arguments import as_integer
from featstore.codecs.arrays import CODEC_NAMES, EXACT, Choice
from featstore.errors import UnsupportedError, UsageError, quoted
from featstore.format.fields import PLAIN, PLAIN_FIELDS, Field, Fields, check_known
from featstore.format.limits import MAX_RANK, MAX_TICK_POWER
from featstore.inputs import naming_field

_ROUNDING = ("codec", "tick_power", "relative_error")
_STORAGE = (*_ROUNDING, "chunk_frames")
_NAMES = (*_ROUNDING, "time_axis", "chunk_frames")
_EXACT_SETTINGS = {"codec": "lossless", "time_axis": 0}  # all that a number or text may be given
_RANGES = {
    "tick_power": (-MAX_TICK_POWER, MAX_TICK_POWER),
    "chunk_frames": (1, 2**32 - 1),
    "time_axis": (-MAX_RANK, MAX_RANK),
}


class Settings:
    """What the user chose. The arguments apply to plain arrays, and `fields` to a sample's fields.

    For new values, "auto" rounds feature matrices, and a field without settings is lossless. With
    `is_conversion`, "auto" leaves every value as it is, and all that is written is verified.
    Without `tests_step`, a step that was given is not tested against each array's values.
    """

    def __init__(
        self,
        codec: str = "auto",
        tick_power: int | None = None,
        chunk_frames: int | None = None,
        relative_error: float | None = None,
        *,
        time_axis: int | None = None,
        fields: Mapping[str, Mapping[str, Any]] | None = None,
        is_conversion: bool = False,
        tests_step: bool = True,
    ) -> None:
        self.is_conversion = is_conversion
        plain = Choice(codec, tick_power, chunk_frames, relative_error, time_axis)
        self._plain = _valid(plain._replace(tests_step=tests_step), is_conversion)
        if fields is not None and not isinstance(fields, Mapping):
            raise UnsupportedError(
                "fields is a dict such as {'hidden': {'relative_error': 0.025}}, not "
                f"{type(fields).__name__}."
            )
        self._given: dict[str, dict[str, Any]] = {}  # by field, as in `fields`
        self._choices = {PLAIN.name: self._plain}
        self._unnamed = self._plain if is_conversion else self._field_choice({})
        self._checked: tuple[Fields, list[Choice]] = (), []
        self._changed: tuple[tuple[object, ...], Settings | None] = (), None
        for name, given in (fields or {}).items():
            with naming_field(name):
                self._given[name] = _field_settings(given)
                self._choices[name] = self._field_choice(self._given[name])

    def choice(self, field: Field) -> Choice:
        if not field.is_array:
            return Choice() if self.is_conversion else EXACT
        return self._choices.get(field.name, self._unnamed)

    def changed(
        self,
        codec: str | None = None,
        tick_power: int | None = None,
        chunk_frames: int | None = None,
        relative_error: float | None = None,
        time_axis: int | None = None,
    ) -> "Settings":
        """Returns the settings for one call. An argument clears the settings that it rules out."""
        if codec is None and tick_power is chunk_frames is relative_error is time_axis is None:
            return self
        given = codec, tick_power, chunk_frames, relative_error, time_axis
        latest, settings = self._changed
        if settings and all(map(is_, given, latest)):  # Equal values may differ in type.
            return settings
        plain = self._plain
        if relative_error is not None:
            codec = "grid" if codec is None else codec
        elif tick_power is None:
            tick_power = plain.tick_power
            relative_error = None if codec in ("lilcom", "lossless") else plain.relative_error
        settings = Settings(
            plain.codec if codec is None else codec,
            tick_power,
            plain.chunk_frames if chunk_frames is None else chunk_frames,
            relative_error,
            time_axis=plain.time_axis if time_axis is None else time_axis,
            fields=self._given,
            is_conversion=self.is_conversion,
            tests_step=plain.tests_step,
        )
        self._changed = given, settings
        return settings

    def check(self, fields: Fields, example: str = "name") -> list[Choice]:
        """Returns each field's choice, or refuses settings that do not suit these fields.

        Advice names the field `example`.
        """
        checked, choices = self._checked
        if fields == checked:
            return choices
        if fields == PLAIN_FIELDS and self._given:
            problem = "this is a plain array. Give a dict of fields, or leave out fields=."
            if self.is_conversion:
                problem = "the sources hold plain arrays. Give its settings to the whole job."
            raise UsageError(f"fields= names the field {quoted(min(self._given))}, but {problem}")
        if fields != PLAIN_FIELDS:
            self.check_for_samples(example)
            check_known("fields=", self._given, [field.name for field in fields])
            for field in fields:
                given = self._given.get(field.name, {})
                if not field.is_array and not given.items() <= _EXACT_SETTINGS.items():
                    raise UsageError(
                        f"the field {quoted(field.name)} is {field.kind.phrase}, which is always "
                        "kept exactly. Leave it out of fields=."
                    )
        choices = list(map(self.choice, fields))
        self._checked = fields, choices
        return choices

    def check_for_samples(self, example: str = "name") -> None:
        """Refuses a setting for all of a sample's fields, since it would round labels too."""
        plain = self._plain
        given: dict[str, Any] = {}
        if plain.relative_error:
            given["relative_error"] = plain.relative_error
        elif plain.codec != "lossless":
            given = _given_of(plain, _ROUNDING)
        if plain.time_axis or (self.is_conversion and plain.time_axis is not None):
            given["time_axis"] = plain.time_axis
        if given:
            option = ",".join(f"{name}={value}" for name, value in given.items())
            flag = f", or --field {example}:{option}" if self.is_conversion else ""
            raise UsageError(
                f"{next(iter(given))} would apply to every field of a sample. Give it only to "
                f"those that need it, as in fields={ {example: given} }{flag}."
            )

    def recorded(self) -> dict[str, Any]:
        """Returns the settings as a store records them. A rerun of the job must repeat them."""
        if self.is_conversion:
            recorded = _given_of(self._plain, _STORAGE)
            fields = {name: _given_of(self._choices[name], _NAMES) for name in self._given}
        else:
            recorded = _all_of(self._plain)
            fields = {name: _all_of(self._choices[name]) for name in self._given}
            for name, given in self._given.items():
                if "chunk_frames" not in given:  # An inherited value is not recorded.
                    fields[name]["chunk_frames"] = None
        return recorded | {"fields": fields} if fields else recorded

    def store_attrs(self, inherited: Mapping[str, Any], fields: Fields) -> dict[str, Any]:
        """Returns the attributes of a conversion's sources, updated to describe its result."""
        attrs = _updated(inherited, self._plain, _STORAGE)
        recorded = attrs.get("fields", {})
        is_ours = isinstance(recorded, Mapping) and all(
            isinstance(settings, Mapping) for settings in recorded.values()
        )
        if fields == PLAIN_FIELDS or not is_ours:  # A user may have an attribute of that name.
            return attrs
        updated = {
            name: _updated(recorded.get(name, {}), self._choices.get(name, self._unnamed), _NAMES)
            for name in {**recorded, **self._given}
        }
        return attrs | {"fields": updated} if updated else attrs

    def _field_choice(self, own: dict[str, Any]) -> Choice:
        """A field inherits `chunk_frames`, and in a conversion the codec if it names no other."""
        codec = self._plain.codec if self.is_conversion else "lossless"
        inherited = Choice(
            "auto" if own.keys() & _ROUNDING else codec,
            chunk_frames=self._plain.chunk_frames,
            tests_step=self._plain.tests_step,
        )
        return _valid(inherited._replace(**own), self.is_conversion)


def _valid(choice: Choice, is_conversion: bool) -> Choice:
    """Checks a user's settings, and returns them with Python's own numbers."""
    codec, error = choice.codec, choice.relative_error
    if codec not in CODEC_NAMES:
        raise UsageError(f"codec is one of {CODEC_NAMES}, not {codec!r}.")
    changes: dict[str, Any] = {
        name: as_integer(name, value, *bounds)
        for name, bounds in _RANGES.items()
        if (value := getattr(choice, name)) is not None
    }
    if error is not None:
        if isinstance(error, bool) or not isinstance(error, Real):
            raise UnsupportedError(f"relative_error is a number such as 0.025, not {error!r}.")
        if not 2.0**-100 < float(error) < 1 - 2**-24:
            raise UsageError(f"relative_error must be above 0 and below 1, not {error}.")
        if codec in ("lilcom", "lossless"):
            raise UsageError(f"relative_error needs the grid codec, so leave out codec={codec!r}.")
        if choice.tick_power is not None:
            raise UsageError("relative_error chooses each frame's step, so leave out tick_power.")
        changes |= {"relative_error": float(error), "codec": "grid" if is_conversion else codec}
    if is_conversion and codec == "lossless" and choice.tick_power is not None:
        raise UsageError("codec='lossless' rounds nothing, so leave out tick_power.")
    return choice._replace(**changes)


def _field_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise UnsupportedError(
            f"its settings are a dict such as {{'codec': 'grid'}}, not {quoted(given)}."
        )
    if unknown := [name for name in given if name not in _NAMES]:
        raise UsageError(f"it has no setting {quoted(unknown[0])}, only {', '.join(_NAMES)}.")
    return {name: value for name, value in given.items() if value is not None}


def _all_of(choice: Choice) -> dict[str, Any]:
    """Returns a choice as `extract` records it."""
    settings = {name: getattr(choice, name) for name in ("codec", "tick_power", "chunk_frames")}
    if choice.relative_error:
        settings |= {"codec": "grid", "relative_error": choice.relative_error}
    return settings | {"time_axis": choice.time_axis or 0}


def _given_of(choice: Choice, names: Iterable[str]) -> dict[str, Any]:
    """Returns a choice as `convert` records it, which is without the defaults."""
    settings = {name: getattr(choice, name) for name in names}
    return {name: value for name, value in settings.items() if value not in (None, "auto")}


def _updated(recorded: Mapping[str, Any], choice: Choice, names: Iterable[str]) -> dict[str, Any]:
    """Returns recorded settings without what a conversion makes untrue, and with its own."""
    outdated = set()
    if choice.tick_power is not None or choice.codec in ("lilcom", "lossless"):
        outdated.add("relative_error")
    if choice.relative_error or choice.codec == "lossless":
        outdated.add("tick_power")
    if choice.codec != "auto":
        outdated.add("chunk_frames")
    kept = {name: value for name, value in recorded.items() if name not in outdated}
    return kept | _given_of(choice, names)
