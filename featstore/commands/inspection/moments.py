"""The work behind `featstore stats`, in bounded memory."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from featstore.commands.inspection.arrays import Contents, Listed
from featstore.commands.stored_rows import RowBlock
from featstore.errors import FeatstoreError, UsageError, placed, quoted
from featstore.format.fields import Field, Fields
from featstore.format.layout import Array, Layout
from featstore.jobs.interrupts import raise_if_interrupted
from featstore.reading.read import decode_slice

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
    """Each bin's mean and variance. Pieces are centred before they are merged, to stay accurate."""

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
        with np.errstate(over="ignore", invalid="ignore"):  # `result` looks for it.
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
    """One pass, over the arrays whose frames have `shape`, by default that of the first frame.

    A table is measured by column, so each of its vectors is one frame. It is a table if all its
    arrays are vectors of one length, and some are packed rows. With `as_vectors=None`, the pass
    guesses that from the first array, and `another_pass` tells if the guess was wrong.
    """

    def __init__(self, as_vectors: bool | None, shape: Shape | None = None) -> None:
        self._as_vectors, self._is_guess = as_vectors, as_vectors is None
        self._first_shapes: set[Shape] = set()  # of whole arrays; two are enough to tell
        self._has_rows = False
        self.moments = None if shape is None else Moments(shape)
        self.groups: dict[str, Moments] = {}
        self.arrays_left_out = 0
        self.misfits: list[Misfit] = []  # the first MAX_NAMED of those
        self.needs_another_pass = False
        self._arrays: Counter[Shape] = Counter()  # of each shape of frame
        self._values: Counter[Shape] = Counter()
        self._examples: dict[Shape, str] = {}

    def add(self, array: Listed) -> None:
        if not (moments := self._moments_for(array.layout, 1, lambda _: [array.id])):
            return
        own = moments if array.group is None else Moments(moments.mean.shape)
        if self._as_vectors:
            own.add(decode_slice(array.fetch(None, None))[None])
        for frames in () if self._as_vectors else array.frames():
            own.add(frames)
        own.arrays += 1
        if array.group is not None:
            moments.merge(own)
            if (known := self.groups.setdefault(array.group, own)) is not own:
                known.merge(own)

    def add_rows(self, block: RowBlock, field: Field | None) -> None:
        layout = block.layout(field)
        self._has_rows = True
        if moments := self._moments_for(layout, len(block), lambda n: block.ids_of(slice(n))):
            frames = len(block) * (1 if self._as_vectors else layout.frames)
            moments.add(block.matrix(field).reshape(frames, *moments.mean.shape))
            moments.arrays += len(block)

    def _moments_for(
        self, layout: Layout, count: int, first_ids: Callable[[int], Sequence[str]]
    ) -> Moments | None:
        """Notes `count` arrays of one layout. None if they are left out."""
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
        return self._has_rows and list(map(len, self._first_shapes)) == [1]

    def usual_shape(self) -> Shape | None:
        """That of most arrays. Where no kind has most, only the user knows which one is meant."""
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
        """None if this one has measured the arrays of the usual shape."""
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
) -> dict[str | None, Measurement | FeatstoreError]:
    """By field, or under None for plain arrays. With `as_vectors`, each whole array is one frame.

    With `by`, each value of that field also gets figures of its own, as a group.
    A field that has no figures, as a complex one, gets its cause. It raises if all are so.
    """

    def run(measurements: dict[str | None, Measurement]) -> None:
        chosen = tuple(field for field in fields if field.name in measurements)
        for arrays in (
            _grouped(contents, chosen, pattern, by) if by else _by_id(contents, chosen, pattern)
        ):
            raise_if_interrupted()
            if isinstance(arrays, RowBlock):
                for field in chosen or [None]:
                    try:
                        measurements[field.name if field else None].add_rows(arrays, field)
                    except FeatstoreError as error:
                        contents.fail_rows(arrays, field, error)
                progress(len(arrays))
                continue
            try:
                for array in arrays:
                    measurements[array.field].add(array)
            except FeatstoreError as error:
                contents.fail(arrays[0].id, str(error))
            progress(1)
        if contents.failed:
            raise FeatstoreError(
                f"{len({failure.id for failure in contents.failed}):,} "
                f"{'samples' if fields else 'arrays'} failed, so there are no statistics."
            )

    names: list[str | None] = [field.name for field in fields] or [None]
    pending = {name: Measurement(as_vectors or None) for name in names}
    found: dict[str | None, Measurement | FeatstoreError] = {**pending}
    with contents.watch:
        for is_last in (False, False, True):
            if pending:
                run(pending)
            measured, pending = pending, {}
            for name, measurement in measured.items():
                try:
                    if not is_last and (again := measurement.another_pass()):
                        found[name] = pending[name] = again
                    else:
                        measurement.result()
                except FeatstoreError as error:
                    found[name] = placed(error, f"field {quoted(name)}") if name else error
        errors = [one for one in found.values() if isinstance(one, FeatstoreError)]
        if len(errors) == len(found):
            raise errors[0]
    return found


def _grouped(
    contents: Contents, fields: Fields, pattern: str | None, by: Field
) -> Iterable[list[Listed]]:
    for sample in contents.samples(tuple(dict.fromkeys((*fields, by))), pattern):
        own = {stored.field: stored for stored in sample.fields}
        try:
            value = own[by].read()
        except FeatstoreError as error:
            contents.fail(sample.id, str(error))
            continue
        group = value.tobytes().decode(errors="backslashreplace") if by.is_string else str(value)
        yield [Listed.of(sample, own[field])._replace(group=group) for field in fields]


def _by_id(
    contents: Contents, fields: Fields, pattern: str | None
) -> Iterable[list[Listed] | RowBlock]:
    if not fields:
        arrays = contents.arrays_and_rows(pattern)
        return (one if isinstance(one, RowBlock) else [one] for one in arrays)
    return (
        one if isinstance(one, RowBlock) else [Listed.of(one, stored) for stored in one.fields]
        for one in contents.samples_and_rows(fields, pattern)
    )
