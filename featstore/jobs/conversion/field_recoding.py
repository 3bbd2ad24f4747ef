"""Decides how a conversion stores each field of a sample."""

from collections.abc import Mapping
from typing import Any

from featstore.codecs.samples import FieldSettings, SampleEncoding, naming_field
from featstore.errors import UsageError, quoted
from featstore.format.fields import Field, Fields, check_known
from featstore.jobs.conversion.recoding import Recoding

_AS_IT_IS = Recoding()


class FieldRecoding:
    """Of the whole job's settings, only those that round nothing apply to samples."""

    def __init__(self, whole: Recoding, settings: FieldSettings | None) -> None:
        SampleEncoding(settings)  # It refuses what a writer would.
        self._whole = whole
        self._given = {
            name: {setting: value for setting, value in given.items() if value is not None}
            for name, given in (settings or {}).items()
        }
        self._chosen: dict[str, Recoding] = {}
        for name, given in self._given.items():
            own = {setting: value for setting, value in given.items() if setting != "time_axis"}
            # A field's own codec, step or error sets the job's codec aside.
            shared = {"chunk_frames"} | (set() if own.keys() - {"chunk_frames"} else {"codec"})
            inherited = {k: v for k, v in whole.settings().items() if k in shared}
            with naming_field(name):
                self._chosen[name] = Recoding(**inherited | own)

    def of(self, field: Field) -> Recoding:
        return self._chosen.get(field.name, self._whole) if field.is_array else _AS_IT_IS

    def time_axis(self, name: str) -> int | None:
        """None for the one that the field has."""
        axis = self._given.get(name, {}).get("time_axis")
        return None if axis is None else int(axis)

    def settings(self) -> dict[str, Any]:
        """Those that were given, which a rerun must repeat."""
        chosen = {
            name: recoding.settings() | self._axis_setting(name)
            for name, recoding in self._chosen.items()
        }
        return {"fields": chosen} if chosen else {}

    def store_attrs(self, attrs: dict[str, Any]) -> dict[str, Any]:
        """Brings up to date the fields' settings, where the sources' job recorded them."""
        recorded = attrs.get("fields", {})
        if not isinstance(recorded, Mapping) or not all(
            isinstance(settings, Mapping) for settings in recorded.values()
        ):
            return attrs  # The name is the user's own.
        updated = {
            name: self._chosen.get(name, self._whole).store_attrs(recorded.get(name, {}))
            | self._axis_setting(name)
            for name in {**recorded, **self._chosen}
        }
        return attrs | {"fields": updated} if updated else attrs

    def check(self, fields: Fields, time_axis: int | None) -> None:
        """`fields` are the sources', and `time_axis` is the whole job's."""
        if not fields:
            if self._given:
                raise UsageError(
                    f"fields= names the field {quoted(next(iter(self._given)))}, but the sources "
                    "hold plain arrays. Give its settings to the whole job."
                )
            return
        self._refuse_for_all(fields, time_axis)
        check_known("fields=", self._given, [field.name for field in fields])
        for field in fields:
            given = self._given.get(field.name, {})
            if not field.is_array and given not in ({}, {"codec": "lossless"}):
                raise UsageError(
                    f"the field {quoted(field.name)} is {field.kind.phrase}, which is always kept "
                    "exactly. Leave it out of fields=."
                )

    def _axis_setting(self, name: str) -> dict[str, int]:
        return {} if (axis := self.time_axis(name)) is None else {"time_axis": axis}

    def _refuse_for_all(self, fields: Fields, time_axis: int | None) -> None:
        """A setting for all fields would round labels and times too."""
        given = self._whole.settings() | {"time_axis": time_axis}
        for setting in ("relative_error", "tick_power", "codec", "time_axis"):
            if (value := given.get(setting)) not in (None, "lossless"):
                name = next((field.name for field in fields if field.is_array), "NAME")
                raise UsageError(
                    f"the sources hold samples, and {setting} would apply to every field. Give it "
                    f"only to those that need it, as in fields={ {name: {setting: value}} }, or "
                    f"--field {name}:{setting}={value}."
                )
