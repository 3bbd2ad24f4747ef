"""Files that hold arrays by name, as npz, safetensors and PyTorch files do."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from featstore.errors import UsageError, placed
from featstore.format.fields import FieldKind, Fields, make_fields
from featstore.format.layout import Array
from featstore.sources.choices import Choices
from featstore.sources.items import (
    LeftOut,
    Listed,
    SourceItem,
    SourceRows,
    SourceSample,
    slice_of_array,
)
from featstore.sources.parts import Dense, part_item, whole_or_rows

Members = Iterable[tuple[str | None, Dense | LeftOut]]  # What lies outside them has no name.
Value = SourceItem | Array | bytes | str


def bundle_items(
    place: str, stem: str, rule: str, facts: Mapping[str, Any], members: Members, choices: Choices
) -> Iterator[Listed | LeftOut]:
    """`facts` are the file's own numbers and text. `rule` makes ids, unless the user chose one."""
    choices.allow_only(
        "NumPy, Kaldi, safetensors and PyTorch files",
        *("datasets", "id_from", "rows", "time_axis", "transpose"),
        *["samples"] * (choices.samples == "/"),
    )
    values: dict[str, Value] = {}
    for name, found in members:
        if name and not choices.takes(name):
            continue
        if isinstance(found, LeftOut):
            yield found
            if choices.samples and found.is_failure:
                return
        elif choices.samples:
            values[name or "value"] = field_value(
                found.transposed() if choices.transpose else found
            )
        else:
            for item in whole_or_rows(choices.id_of(stem, name or "", rule), found, choices):
                yield _with_attrs(item, dict(facts)) if facts else item
    if values:
        attrs = {
            name: fact for name, fact in facts.items() if name in values or not _is_field(fact)
        }
        for name in sorted(facts.keys() - attrs.keys()):
            values[name] = fact if isinstance(fact := facts[name], str) else np.array(fact)
        yield sample_of(stem, place, values, attrs)


def field_value(dense: Dense) -> Value:
    return part_item("", dense, Choices()) if dense.shape else dense.box(())


def sample_of(
    id: str,
    place: str,
    values: Mapping[str, Value],
    attrs: Mapping[str, Any] | None,
    fields: Fields = (),
) -> SourceSample:
    """An array may be given as its values, and text as such."""
    try:
        fields = fields or make_fields({name: kind_of_value(one) for name, one in values.items()})
    except UsageError as error:
        raise placed(
            error, place, "Leave it out, by choosing the others with --datasets."
        ) from None
    taken: dict[str, SourceItem | Array | bytes] = {}
    for name, value in values.items():
        if isinstance(value, np.ndarray) and value.ndim:
            value = SourceItem(
                id, place, partial(slice_of_array, place, value), value.shape, value.dtype
            )
        elif isinstance(value, SourceItem):
            value = value._replace(id=id)
        taken[name] = value.encode() if isinstance(value, str) else value
    return SourceSample(id, place, fields, taken, attrs)


def kind_of_value(value: Value) -> FieldKind:
    if isinstance(value, str | bytes):
        return FieldKind.TEXT if isinstance(value, str) else FieldKind.BYTES
    return FieldKind.ARRAY if isinstance(value, SourceItem) or value.ndim else FieldKind.NUMBER


def _is_field(fact: Any) -> bool:
    return isinstance(fact, str | float) or (isinstance(fact, int) and abs(fact) < 2**63)


def _with_attrs(item: Listed | LeftOut, attrs: dict[str, Any]) -> Listed | LeftOut:
    if isinstance(item, SourceRows):
        return replace(item, attrs=attrs)
    return item if isinstance(item, LeftOut) else item._replace(attrs=attrs)
