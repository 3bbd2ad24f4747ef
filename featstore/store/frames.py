"""A store as one table of frames, with a column for each field, for `store.frame_batches`."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from featstore.errors import UsageError, quoted
from featstore.format.dtypes import DType
from featstore.format.fields import PLAIN, FieldKind
from featstore.format.layout import Array
from featstore.lazy import cached_property
from featstore.loading.frame_order import Columns, Runs
from featstore.loading.lengths import BLOCK, blocks, common_length
from featstore.reading.assembly import as_joined
from featstore.reading.requests import DTypeLike, FieldRead, Form
from featstore.store.options import ReadOptions, choose_fields
from featstore.store.samples import Samples
from featstore.store.survey import survey

_SURVEYED_ITEMS = 32


class _Survey(NamedTuple):
    """What some items from all over the store tell about its fields."""

    fields: dict[str, FieldRead]  # with their usual forms
    forms: dict[str, Form]
    chunk_frames: int  # of the widest field


class StoreFrames:
    """The `Frames` of a store. Threads may share one, and it pickles small."""

    def __init__(self, samples: Samples, fields: Iterable[str] | None, dtype: DTypeLike) -> None:
        self._samples, self.is_local = samples, samples.is_local
        self._fields = _choose(samples, ReadOptions(dtype=dtype, fields=fields))
        self._arrays = {name: read for name, read in self._fields.items() if read.field.is_array}
        self._leading = samples.leading(self._fields)
        for part in samples.parts:
            own = {name: field for name, field in part.fields.items() if name in self._arrays}
            are_equal = part.view.have_equal_lengths(list(own.values()))
            for name in list(own)[:1] if are_equal else own:
                if name != self._leading:
                    self._check_lengths(name)

    @property
    def lengths(self) -> Array:
        return self._samples.lengths_of(self._leading)

    @cached_property
    def frame_bytes(self) -> int:
        return max(sum(map(_frame_bytes, self._survey.forms.values())), 1)

    @property
    def chunk_frames(self) -> int:
        return self._survey.chunk_frames

    @property
    def ids_checksum(self) -> int:
        return self._samples.first.ids_checksum

    @cached_property
    def dtypes(self) -> dict[str, DType]:
        return {
            name: self._survey.forms[name].dtype if read.dtype is None else read.dtype
            for name, read in self._fields.items()
        }

    def read(self, runs: Runs) -> Columns:
        fields = dict(self._survey.fields)
        is_whole = runs.lengths == self.lengths[runs.positions]
        if not is_whole.all():  # A whole array may be 0-d, so it gets no stop.
            starts = runs.starts.tolist()
            stops = np.where(is_whole, np.array(None), runs.starts + runs.lengths).tolist()
            for name in self._arrays:
                fields[name] = fields[name]._replace(starts=starts, stops=stops)
        locate = self._samples.by_position(runs.positions, is_cropped=True)
        return {
            name: values if name in self._arrays else values.repeat(runs.lengths)
            for name, values in self._samples.read(locate, fields, as_joined)[0].items()
        }

    def as_batch(self, columns: Columns) -> Any:
        return columns[PLAIN.name] if self._samples.is_plain else columns

    @cached_property
    def _survey(self) -> _Survey:
        """Only a store that has some frames can be surveyed."""
        found, forms = survey(self._samples, self._fields, _spread(self.lengths)), {}
        for name, own in found.items():
            forms[name] = Form(own.dtype, _commonest(form.frame_shape for form in own.forms))
        fields = {
            name: read._replace(usual_form=forms[name]) for name, read in self._fields.items()
        }
        if not self._arrays:
            return _Survey(fields, forms, 1)
        widest = found[max(self._arrays, key=lambda name: _frame_bytes(forms[name]))]
        return _Survey(fields, forms, _commonest(one.chunk_frames for one in widest.layouts))

    def _check_lengths(self, name: str) -> None:
        view, wanted, lengths = self._samples.first, self.lengths, self._samples.lengths_of(name)
        if (length := common_length(wanted)) is not None and length == common_length(lengths):
            return
        for number, pair in enumerate(zip(blocks(wanted), blocks(lengths), strict=True)):
            if len(unequal := np.flatnonzero(pair[0] != pair[1])):
                at = number * BLOCK + int(unequal[0])
                raise UsageError(
                    f"{view.catalog.scope.root}: in the sample {quoted(view.ids_at([at])[0])}, the "
                    f"field {quoted(self._leading)} has {wanted[at]:,} frames and {quoted(name)} "
                    f"has {lengths[at]:,}, so their frames do not pair up. Choose fields of equal "
                    "length with fields=."
                )


def _choose(samples: Samples, options: ReadOptions) -> dict[str, FieldRead]:
    """Returns the chosen fields, which are by default all the arrays and numbers."""
    chosen = choose_fields(samples.fields, options)[0]
    kinds = FieldKind.ARRAY, FieldKind.NUMBER
    usable = {name: read for name, read in chosen.items() if read.kind in kinds}
    if not usable or (options.fields is not None and len(usable) < len(chosen)):
        name = next(name for name in chosen if name not in usable)
        raise UsageError(
            f"the field {quoted(name)} is {chosen[name].kind.phrase}, which has no frames. "
            "Choose arrays and numbers with fields=."
        )
    return usable


def _spread(lengths: Array) -> Array:
    """Cuts the store into equal parts, and returns the first item with frames in each."""
    size = -(-len(lengths) // _SURVEYED_ITEMS)
    found = []
    for start in range(0, len(lengths), size):
        for number, block in enumerate(blocks(lengths[start : start + size])):
            if block.any():
                found.append(start + number * BLOCK + int((block > 0).argmax()))
                break
    return np.array(found, np.int64)


def _frame_bytes(form: Form) -> int:
    return math.prod(form.frame_shape) * form.dtype.itemsize


def _commonest(values: Iterable[Any]) -> Any:
    return Counter(values).most_common(1)[0][0]
