"""`stats`: the mean and variance of each bin, in bounded memory."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from featstore.codecs.arrays import time_first
from featstore.commands.contents import Contents, Pieces, join_pieces, read_pieces
from featstore.errors import FeatstoreError, UsageError, quoted
from featstore.format.fields import Field, Fields
from featstore.format.layout import Array, Layout
from featstore.format.row_ids import RowIds, part_of, texts_of
from featstore.groups import Column, Group, layout_of
from featstore.inputs import in_field
from featstore.jobs.interrupts import raise_if_interrupted

Shape = tuple[int, ...]
MAX_NAMED = 1000
_STEP_VALUES, _CACHED_VALUES = 2**21, 2**16


@dataclass(frozen=True)
class Misfit:
    """An array that is left out, since it is complex or its frames have another shape."""

    id: str
    shape: Shape
    dtype: str


class Moments:
    """The mean and variance of each bin. Pieces are centred before merging, for accuracy."""

    def __init__(self, frame_shape: Shape) -> None:
        self.arrays = self.frames = 0
        self.left_out = 0  # frames with NaN or inf
        self.mean, self._squares = np.zeros(frame_shape), np.zeros(frame_shape)

    @property
    def variance(self) -> Array:
        return np.asarray(self._squares / max(self.frames, 1))

    def add(self, frames: Array) -> None:
        # Narrow values take up to eight times their size as float64.
        bins = max(self.mean.size, 1)
        step = max(_CACHED_VALUES // bins, min(_STEP_VALUES // bins, 32), 1)
        with np.errstate(over="ignore", invalid="ignore"):  # `result` reports an overflow.
            for start in range(0, len(frames), step):
                self._add(frames[start : start + step])

    def _add(self, frames: Array) -> None:
        values = frames.astype(np.float64)
        if not np.isfinite(sums := values.sum(axis=0)).all():
            values = values[np.isfinite(values).all(axis=tuple(range(1, values.ndim)))]
            sums = values.sum(axis=0)
        self.left_out += len(frames) - len(values)
        if len(values):
            values -= (mean := sums / len(values))
            self._merge(len(values), mean, np.einsum("i...,i...->...", values, values))

    def merge(self, other: "Moments") -> None:
        self.arrays, self.left_out = self.arrays + other.arrays, self.left_out + other.left_out
        if other.frames:
            with np.errstate(over="ignore", invalid="ignore"):
                self._merge(other.frames, other.mean, other._squares)

    def _merge(self, frames: int, mean: Array, squares: Array) -> None:
        shift, total = mean - self.mean, self.frames + frames
        self._squares += squares + shift * (shift * (self.frames * frames / total))
        self.mean += shift * (frames / total)
        self.frames = total


class Measurement:
    """One pass over a field's arrays whose frames have `shape`, by default the first frame's.

    A table is measured by column, so each of its vectors is one frame. A field is a table if all
    its arrays are vectors of one length, and some come as a matrix. With `as_vectors=None`, the
    pass guesses that from the first array, and `another_pass` tells if the guess was wrong.
    """

    def __init__(self, as_vectors: bool | None, shape: Shape | None = None) -> None:
        self._as_vectors, self._is_guess = as_vectors, as_vectors is None
        self._first_shapes: set[Shape] = set()  # of whole arrays; two are enough to tell
        self._has_matrix = False
        self.moments = None if shape is None else Moments(shape)
        self.groups: dict[str, Moments] = {}
        self.arrays_left_out = 0
        self.misfits: list[Misfit] = []  # the first MAX_NAMED arrays that were left out
        self.needs_another_pass = False
        self._arrays: Counter[Shape] = Counter()  # of each shape of frame
        self._values: Counter[Shape] = Counter()
        self._examples: dict[Shape, str] = {}

    def add(self, id: str, layout: Layout, pieces: Pieces, label: str | None) -> None:
        """Adds one array. With a label, it also counts toward the figures of that label."""
        if not (moments := self._moments_for(layout, 1, lambda _: [id])):
            return
        own = moments if label is None else Moments(moments.mean.shape)
        if self._as_vectors:
            own.add(join_pieces(pieces, layout.time_axis)[None])
        else:
            for _, values in pieces:
                own.add(time_first(values, layout.time_axis))
        own.arrays += 1
        if label is not None:
            moments.merge(own)
            if (known := self.groups.setdefault(label, own)) is not own:
                known.merge(own)

    def add_matrix(self, ids: RowIds, column: Column) -> None:
        """Adds a column whose values all have one layout, with no Python for each value."""
        layout, count = column.common_layout, len(column)
        assert layout
        self._has_matrix = True
        if moments := self._moments_for(layout, count, lambda n: texts_of(part_of(ids, 0, n))):
            matrix = column.matrix()
            assert isinstance(matrix, np.ndarray)
            frames = count * (1 if self._as_vectors else layout.frames)
            moments.add(matrix.reshape(frames, *moments.mean.shape))
            moments.arrays += count

    def _moments_for(
        self, layout: Layout, count: int, first_ids: Callable[[int], Sequence[str]]
    ) -> Moments | None:
        """Notes `count` arrays of one layout. Returns where to add them, or None if they misfit."""
        if len(self._first_shapes) < 2:
            self._first_shapes.add(layout.shape)
        if self._as_vectors is None:
            self._as_vectors = self._is_table
        shape = layout.shape if self._as_vectors else layout.frame_shape
        is_real = layout.dtype.kind != "c"
        if is_real and layout.nbytes:
            self._arrays[shape] += count
            self._values[shape] += layout.nbytes // layout.dtype.itemsize * count
            if shape not in self._examples:
                self._examples[shape] = first_ids(1)[0]
            if self.moments is None:
                # An empty array that came before may have fitted.
                self.moments, self.needs_another_pass = Moments(shape), self.arrays_left_out > 0
        if self.moments and is_real and shape == self.moments.mean.shape:
            return self.moments
        self.arrays_left_out += count
        if room := MAX_NAMED - len(self.misfits):
            self.misfits += [Misfit(id, layout.shape, layout.dtype.name) for id in first_ids(room)]
        return None

    @property
    def _is_table(self) -> bool:
        return self._has_matrix and list(map(len, self._first_shapes)) == [1]

    def usual_shape(self) -> Shape | None:
        """Returns the shape of most arrays. If there is none, only the user can choose."""
        ranked = sorted(self._arrays, key=lambda s: (-self._arrays[s], -self._values[s]))
        most = max(self._arrays.values(), default=0)
        if self._arrays.total() - most >= max(most, 2):
            first, second = (
                f"{quoted(self._examples[s])} has bins of shape {s}" for s in ranked[:2]
            )
            raise UsageError(
                f"{first}, but {second}, and no shape is that of most arrays. Choose arrays of "
                "one kind with a pattern."
            )
        return ranked[0] if ranked else None

    def another_pass(self) -> "Measurement | None":
        """Returns the pass to make next, or None if this one measured the right arrays."""
        if self._is_guess and bool(self._as_vectors) != self._is_table:
            return Measurement(self._is_table)
        shape = self.usual_shape()
        if self.moments and (self.needs_another_pass or self.moments.mean.shape != shape):
            return Measurement(bool(self._as_vectors), shape)
        return None

    def result(self) -> Moments:
        moments = self.moments
        if moments is None and (odd := [m for m in self.misfits if m.dtype.startswith("complex")]):
            raise UsageError(f"{quoted(odd[0].id)} is complex. Choose real arrays with a pattern.")
        if moments is None or not moments.frames:
            raise FeatstoreError("there are no frames to measure. See `featstore ls`.")
        if not (is_finite := np.isfinite(moments.mean) & np.isfinite(moments.variance)).all():
            raise FeatstoreError(
                f"the values of bin {np.argmin(is_finite):,} are so large that their sums do not "
                "fit in float64. Scale them down, or leave their arrays out with a pattern."
            )
        return moments


def measure(
    contents: Contents,
    fields: Fields,
    pattern: str | None,
    as_vectors: bool,
    progress: Callable[[int], object] = int,
    by: Field | None = None,
) -> dict[str, Measurement | FeatstoreError]:
    """Measures each field, and returns the results by its name.

    With `as_vectors`, each whole array is one frame. With `by`, each value of that field also gets
    figures of its own. A field that has no figures, such as a complex one, gets an error, which is
    raised if no field has any.
    """
    pending = {field: Measurement(as_vectors or None) for field in fields}
    found: dict[str, Measurement | FeatstoreError] = {}
    with contents.watch:
        for is_last in (False, False, True):
            if pending:
                _run_pass(contents, pattern, pending, by, progress)
            measured, pending = pending, {}
            for field, measurement in measured.items():
                found[field.name] = measurement
                try:
                    if not is_last and (again := measurement.another_pass()):
                        pending[field] = again
                    else:
                        measurement.result()
                except FeatstoreError as error:
                    found[field.name] = in_field(error, field.name)
        errors = [one for one in found.values() if isinstance(one, FeatstoreError)]
        if len(errors) == len(found):
            raise errors[0]
    return found


def _run_pass(
    contents: Contents,
    pattern: str | None,
    measurements: Mapping[Field, Measurement],
    by: Field | None,
    progress: Callable[[int], object],
) -> None:
    fields = tuple(dict.fromkeys([*measurements, by] if by else measurements))
    for group in contents.groups(pattern, fields):
        if by or not all(group.column(field).common_layout for field in fields):
            _add_items(contents, group, measurements, by, progress)
            continue
        raise_if_interrupted()
        for field, measurement in measurements.items():
            try:
                measurement.add_matrix(group.ids, group.column(field))
            except FeatstoreError as error:
                contents.fail_column(group, field, error)
        progress(len(group))
    if contents.failed:
        count = len({failure.id for failure in contents.failed})
        raise FeatstoreError(f"{count:,} {contents.noun} failed, so there are no statistics.")


def _add_items(
    contents: Contents,
    group: Group,
    measurements: Mapping[Field, Measurement],
    by: Field | None,
    progress: Callable[[int], object],
) -> None:
    values = zip(*(read_pieces(group.column(field)) for field in measurements), strict=True)
    labels = read_pieces(group.column(by)) if by else None
    for item, (id, pieces) in enumerate(zip(texts_of(group.ids), values, strict=True)):
        raise_if_interrupted()
        try:
            label = _as_label(by, next(labels)) if by and labels else None
            for (field, measurement), own in zip(measurements.items(), pieces, strict=True):
                measurement.add(id, layout_of(group.column(field), item), own, label)
        except FeatstoreError as error:
            contents.fail(id, error)
        progress(1)


def _as_label(field: Field, pieces: Pieces) -> str:
    value = join_pieces(pieces, 0)
    return value.tobytes().decode(errors="backslashreplace") if field.is_string else str(value)
