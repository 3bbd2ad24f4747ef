"""`stats`: the mean and variance of each bin, in bounded memory."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from featstore.arguments import as_integer
from featstore.codecs.arrays import time_first
from featstore.commands.contents import Contents, Pieces, join_pieces, read_pieces
from featstore.commands.info import dtype_name
from featstore.errors import FeatstoreError, UsageError, quoted, warn
from featstore.format.dtypes import FLOAT32, FLOAT64, code_of
from featstore.format.fields import Field, Fields, field_label, listed
from featstore.format.layout import Array, Layout
from featstore.format.row_ids import RowIds, part_of, texts_of
from featstore.groups import Column, layout_of
from featstore.inputs import in_field
from featstore.jobs.interrupts import raise_if_interrupted
from featstore.native import kernel
from featstore.progress_bars import Advance, progress_bar
from featstore.storage.location import Location, Options, PathLike
from featstore.store.scan import in_stored_order
from featstore.store.store import Store

Shape = tuple[int, ...]
MAX_NAMED = 1000
_MISFITS_IN_WARNING = 20
_CAST_VALUES = 2**16  # that NumPy casts at once, for dtypes that the kernel does not take
_KERNEL_DTYPES = {"float16", "bfloat16", "float32", "float64", "uint8", "int16", "uint16"}


@dataclass(frozen=True)
class Misfit:
    """An array that is left out, since it is complex or its frames have another shape."""

    id: str
    shape: Shape
    dtype: str


@dataclass(frozen=True, eq=False)
class Stats:
    """What `stats` found. `mean`, `variance` and `std` have the shape of a frame."""

    arrays: int
    frames: int
    left_out: int  # frames with NaN or inf
    mean: NDArray[np.float64]  # NaN if there was no frame, as can be in one of the `groups`
    variance: NDArray[np.float64]  # divided by `frames`, as `np.var` does
    std: NDArray[np.float64]
    arrays_left_out: int = 0
    misfits: list[Misfit] = field(default_factory=list)  # the first MAX_NAMED of those arrays
    groups: dict[Any, "Stats"] = field(default_factory=dict)  # for each value of the field `by`


class _Form(NamedTuple):
    """What counts as a frame."""

    is_whole: bool  # whether each whole array is one frame
    shape: Shape


class Moments:
    """The running mean and variance of each bin."""

    def __init__(self, frame_shape: Shape) -> None:
        self.arrays = self.frames = self.left_out = 0
        self.mean, self._squares = np.zeros(frame_shape), np.zeros(frame_shape)

    def add(self, frames: Array) -> None:
        if not frames.size:
            self.frames += len(frames)
        elif dtype_name(frames.dtype) in _KERNEL_DTYPES and frames.flags.aligned:
            values, before = np.ascontiguousarray(frames), self.frames
            self.frames = kernel.native.add_moments(
                values, code_of(values.dtype), before, self.mean, self._squares
            )
            self.left_out += len(frames) - (self.frames - before)
        else:
            wider = FLOAT32 if frames.itemsize == 1 else FLOAT64
            step = max(_CAST_VALUES // self.mean.size, 1)
            for start in range(0, len(frames), step):
                self.add(frames[start : start + step].astype(wider))

    def result(self) -> Stats:
        unknown = 0 if self.frames else np.nan
        mean = np.asarray(self.mean + unknown)
        variance = np.asarray(self._squares / max(self.frames, 1) + unknown)
        std = np.asarray(np.sqrt(variance))
        return Stats(self.arrays, self.frames, self.left_out, mean, variance, std)


class Measurement:
    """One pass over a field. It measures the arrays of one form, and counts those of every form.

    Which form is the right one shows only at the end, so a first pass takes that of the first
    array. If that was wrong, a second pass is needed.
    """

    def __init__(self, vectors: bool, skip: int, form: _Form | None = None) -> None:
        self._vectors, self._skip, self._form = vectors, skip, form
        self._is_first = form is None
        self._has_missed = False  # whether an empty array came before the form was known
        self._moments: dict[object, Moments] = {}  # by label, and under None of all the arrays
        self._arrays_left_out = 0
        self._misfits: list[Misfit] = []
        self._first_shapes: set[Shape] = set()  # of whole arrays; two are enough to tell a table
        self._has_matrix = False
        self._arrays: Counter[Shape] = Counter()  # for each shape of frame
        self._values: Counter[Shape] = Counter()
        self._examples: dict[Shape, str] = {}

    def add(self, id: str, layout: Layout, pieces: Pieces, label: object) -> None:
        """Adds one array. Unless `label` is None, it also counts toward the label's figures."""
        if not (form := self._fit(layout, 1, lambda _: [id])):
            return
        sums = [self._moments_of(one, form) for one in dict.fromkeys([None, label])]
        if form.is_whole:
            pieces = [(slice(None), join_pieces(pieces, layout.time_axis)[None])]
        for part, values in pieces:
            frames = values if form.is_whole else time_first(values, layout.time_axis)
            for one in sums:
                one.add(frames[max(self._skip - (part.start or 0), 0) :])
        for one in sums:
            one.arrays += 1

    def add_matrix(self, ids: RowIds, column: Column, layout: Layout, labels: list[object]) -> None:
        """Adds a column whose values all have this layout. `labels` may be empty."""
        self._has_matrix = True
        if not (form := self._fit(layout, len(column), lambda n: texts_of(part_of(ids, 0, n)))):
            return
        frames = 1 if form.is_whole else layout.frames
        matrix = np.asarray(column.matrix()).reshape(len(column), frames, *form.shape)
        rows_of = defaultdict(list)
        for row, label in enumerate(labels):
            rows_of[label].append(row)
        for label, arrays in [(None, matrix), *((one, matrix[at]) for one, at in rows_of.items())]:
            arrays, moments = arrays[:, self._skip :], self._moments_of(label, form)
            moments.add(arrays.reshape(len(arrays) * arrays.shape[1], *form.shape))
            moments.arrays += len(arrays)

    def _moments_of(self, label: object, form: _Form) -> Moments:
        if label not in self._moments:
            self._moments[label] = Moments(form.shape)
        return self._moments[label]

    def _fit(self, layout: Layout, count: int, ids: Callable[[int], Sequence[str]]) -> _Form | None:
        """Counts arrays of one layout. Returns the form if they fit it. `ids(n)` names n."""
        if len(self._first_shapes) < 2:
            self._first_shapes.add(layout.shape)
        is_real = layout.dtype.kind != "c"
        if is_real and (values := math.prod(layout.shape)):
            shape = layout.shape if self._vectors else layout.frame_shape
            self._arrays[shape] += count
            self._values[shape] += values * count
            if shape not in self._examples:
                self._examples[shape] = ids(1)[0]
            if self._form is None:
                self._form, self._has_missed = self._best_form(), self._arrays_left_out > 0
        form = self._form
        if (
            form
            and is_real
            and form.shape == (layout.shape if form.is_whole else layout.frame_shape)
        ):
            return form
        self._arrays_left_out += count
        if room := MAX_NAMED - len(self._misfits):
            self._misfits += [Misfit(id, layout.shape, layout.dtype.name) for id in ids(room)]
        return None

    def _best_form(self) -> _Form | None:
        """Returns the form of most arrays so far. If there is none, only the user can choose.

        A table is measured by column, so each of its vectors is one frame. A field is a table if
        all its arrays are vectors of one length, and some come as a matrix.
        """
        if not self._arrays:
            return None
        if self._has_matrix and not self._skip and list(map(len, self._first_shapes)) == [1]:
            return _Form(True, *self._first_shapes)
        ranked = sorted(self._arrays, key=lambda s: (-self._arrays[s], -self._values[s]))
        most = self._arrays[ranked[0]]
        if self._arrays.total() - most >= max(most, 2):
            kinds = (f"{quoted(self._examples[s])} has bins of shape {s}" for s in ranked[:2])
            raise UsageError(
                f"{', but '.join(kinds)}, and no shape is that of most arrays. Select arrays of "
                "one kind with a pattern."
            )
        return _Form(self._vectors, ranked[0])

    def next_pass(self) -> "Measurement | None":
        """Returns the pass to make next, or None if this one has measured the right arrays."""
        if self._is_first and ((form := self._best_form()) != self._form or self._has_missed):
            return Measurement(self._vectors, self._skip, form)
        return None

    def result(self, name: str) -> Stats:
        """Returns the figures, and warns of the arrays that were left out."""
        odd = [one for one in self._misfits if one.dtype.startswith("complex")]
        if odd and not self._form:
            raise UsageError(f"{quoted(odd[0].id)} is complex. Select real arrays with a pattern.")
        groups = {label: one.result() for label, one in self._moments.items()}
        if not (found := groups.pop(None, None)) or not found.frames:
            raise FeatstoreError("there are no frames to measure.")
        if not (is_finite := np.isfinite(found.mean) & np.isfinite(found.variance)).all():
            raise FeatstoreError(
                f"the values of bin {np.argmin(is_finite):,} are so large that their sums do not "
                "fit in float64. Scale them down, or select other arrays."
            )
        if count := self._arrays_left_out:
            first = self._misfits[:_MISFITS_IN_WARNING]
            named = ", ".join(f"{quoted(one.id)} ({one.dtype}, {one.shape})" for one in first)
            warn(
                f"{field_label(name, after=': ')}left out {count:,} array(s) without real frames "
                f"of shape {found.mean.shape}, such as {named}"
            )
        return replace(found, arrays_left_out=count, misfits=self._misfits, groups=groups)


def stats(
    store: Store | PathLike,
    field: str | None = None,
    *,
    by: str | None = None,
    skip: int = 0,
    vectors: bool = False,
    progress: bool | None = None,
    storage_options: Options = None,
) -> Stats:
    """Computes each bin's mean, variance and standard deviation over all frames, for normalising.

    `store` is a store, a view, or any path that `convert` reads. `field` is by default the first
    array field. With `by`, the result's `groups` has figures for each value of that field. `skip`
    leaves out each array's first frames, and frames with NaN or inf are always left out. With
    `vectors`, each array is one frame, as the rows of a table are anyway.
    """
    store = in_stored_order(store) if isinstance(store, Store) else store
    source = store if isinstance(store, Store) else Location(store, storage_options)
    contents = Contents(source, is_watched=True)
    chosen = contents.one_field(field)
    found = measure(contents, (chosen,), None, by, skip, vectors, progress)[chosen.name]
    assert isinstance(found, Stats)  # The error of the only field is raised.
    return found


def measure(
    contents: Contents,
    fields: Fields,
    pattern: str | None = None,
    by: str | None = None,
    skip: int = 0,
    vectors: bool = False,
    progress: bool | None = None,
) -> dict[str, Stats | FeatstoreError]:
    """Measures several fields as `stats` does one, and returns the results by their names.

    A field that has no figures, such as a complex one, gets an error, which is raised if no field
    has any.
    """
    if (skip := as_integer("skip", skip, 0)) and vectors:
        raise UsageError("with `vectors` an array is one frame, so `skip` would leave nothing.")
    labels = {one.name: one for one in contents.fields if not one.is_array}
    if by is not None and by not in labels:
        raise UsageError(
            f"{contents.location}: `by` takes a field of text or numbers, not {quoted(by)}. "
            f"It has {listed(labels) or 'none'}."
        )
    pending = {one: Measurement(vectors, skip if one.is_array else 0) for one in fields}
    found: dict[str, Stats | FeatstoreError] = {}
    total = None if pattern else contents.count
    with progress_bar(f" {contents.noun}", total, progress) as bar, contents.watch:
        while pending:
            _run_pass(contents, pattern, pending, labels[by] if by else None, bar.update)
            measured, pending = pending, {}
            for one, done in measured.items():
                try:
                    if again := done.next_pass():
                        pending[one] = again
                    else:
                        found[one.name] = done.result(one.name)
                except FeatstoreError as error:
                    found[one.name] = in_field(error, one.name)
        errors = [one for one in found.values() if isinstance(one, FeatstoreError)]
        if len(errors) == len(found):
            raise errors[0]
    return {one.name: found[one.name] for one in fields}


def _run_pass(
    contents: Contents,
    pattern: str | None,
    measurements: Mapping[Field, Measurement],
    by: Field | None,
    progress: Advance,
) -> None:
    fields = tuple(dict.fromkeys([*measurements, by] if by else measurements))
    for group in contents.groups(pattern, fields):
        raise_if_interrupted()
        labels: list[object] = []
        if by:
            with contents.blaming_items(group, by):
                labels = _labels(by, group.column(by))
        for one, measurement in measurements.items():
            if layout := (column := group.column(one)).common_layout:
                with contents.blaming_items(group, one):
                    measurement.add_matrix(group.ids, column, layout, labels)
                continue
            ids = texts_of(group.ids)
            for item, pieces in enumerate(read_pieces(column)):
                try:
                    label = labels[item] if labels else None
                    measurement.add(ids[item], layout_of(column, item), pieces, label)
                except FeatstoreError as error:
                    contents.fail(ids[item], error)
        progress(len(group))
    if contents.failed:
        count = len({failure.id for failure in contents.failed})
        raise FeatstoreError(f"{count:,} {contents.noun} failed, so there are no statistics.")


def _labels(field: Field, column: Column) -> list[object]:
    values = (join_pieces(pieces, 0) for pieces in read_pieces(column))
    if field.is_string:
        return [value.tobytes().decode(errors="backslashreplace") for value in values]
    numbers = (value[()] for value in values)
    return [number if number == number else "nan" for number in numbers]
