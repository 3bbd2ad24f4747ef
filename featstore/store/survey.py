"""Learns the dtypes and shapes of a store's fields from some of its items. The index has none."""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import NamedTuple

import numpy as np

from featstore.format.dtypes import FLOAT32, FLOAT64, DType, common_dtype
from featstore.format.layout import Array, Layout
from featstore.reading.assembly import as_forms
from featstore.reading.read import read_layouts
from featstore.reading.requests import FieldRead, Form
from featstore.runs import PAGE_IDS, PAGE_ROWS
from featstore.storage.handles import HandleCache
from featstore.store.samples import Samples

# How many evenly spaced items `float64_fields` examines. Several fields share the most.
_MOST_LOCAL_ITEMS, _LEAST_LOCAL_ITEMS, _REMOTE_ITEMS = 2048, 512, 32
_OPEN_FILES = 4


class Survey(NamedTuple):
    """What the surveyed items have in one field."""

    dtype: DType  # It holds the values of them all.
    forms: list[Form]
    layouts: list[Layout]  # empty for a field of numbers


def survey(
    samples: Samples, fields: Mapping[str, FieldRead], positions: Array
) -> dict[str, Survey]:
    """Surveys the fields that hold arrays or numbers. It raises the error of a damaged item."""
    arrays = [name for name, read in fields.items() if read.field.is_array]
    layouts: dict[str, list[Layout]] = {}
    for name, found in _layouts(samples, positions, arrays).items():
        view, field = samples.source_of(name)
        pairs = zip(positions.tolist(), found, strict=True)
        layouts[name] = [layout or view.layout(position, field) for position, layout in pairs]
    forms = {name: list(map(Form.of, own)) for name, own in layouts.items()}
    numbers = {n: read for n, read in fields.items() if not (n in layouts or read.field.is_string)}
    forms |= {name: [] for name in numbers}
    if numbers and len(positions):
        forms |= samples.read(samples.by_position(positions), numbers, as_forms)[0]
    wide, surveys = float64_fields(samples, arrays), {}
    for name, own in forms.items():
        # Arrays without values do not count, since `[]` is float64 by accident.
        dtypes = [form.dtype for form in own if form.has_values] or [form.dtype for form in own]
        dtype = common_dtype([*dtypes, FLOAT64] if name in wide else dtypes or [FLOAT32])
        surveys[name] = Survey(dtype, own, layouts.get(name, []))
    return surveys


def float64_fields(samples: Samples, names: Iterable[str]) -> set[str]:
    """Returns the fields that hold float64 arrays, so that a loader can widen their float32 ones.

    A float64 array reads back as float32 if it was rounded, and stays float64 if it had no safe
    step. Even one such array among millions is found, by its unusual size.
    """
    arrays = tuple(name for name in names if samples.fields[name].field.is_array)
    if arrays in samples.known_float64:  # A loader is often made anew for each epoch.
        return samples.known_float64[arrays]
    most = max(_MOST_LOCAL_ITEMS // max(len(arrays), 1), _LEAST_LOCAL_ITEMS)
    count = min(len(samples), most if samples.is_local else _REMOTE_ITEMS)
    found = _layouts(samples, np.arange(count) * len(samples) // max(count, 1), arrays)
    rounded = [
        name
        for name, layouts in found.items()
        if any(one and one.is_rounded for one in layouts) and not _has_float64(layouts)
    ]
    if rounded and count < len(samples):
        outliers = _outliers(samples, rounded, count // 4)
        for name, more in _layouts(samples, outliers, rounded).items():
            found[name] += more
    wide = {name for name, layouts in found.items() if _has_float64(layouts)}
    if all(map(all, found.values())):  # Otherwise a read has failed, and may succeed later.
        samples.known_float64[arrays] = wide
    return wide


def _outliers(samples: Samples, names: list[str], count: int) -> Array:
    """Returns the `count` items with the most stored bytes for each frame, and with the fewest.

    An exact float64 array takes several times the bytes of a rounded one, or almost none if it is
    constant, as the logarithm of silence is.
    """
    lengths = samples.lengths_of(names[0])
    positions, rates = np.empty(0, np.int64), np.empty(0)
    for start in range(0, len(lengths), PAGE_ROWS):
        page = start + np.flatnonzero(lengths[start : start + PAGE_ROWS])
        positions = np.append(positions, page)
        rates = np.append(rates, samples.stored_sizes(page, names) / lengths[page])
        if len(rates) > 2 * count:
            kept = np.argpartition(rates, [count, -count])[np.r_[:count, -count:0]]
            positions, rates = positions[kept], rates[kept]
    return np.sort(positions)


def _has_float64(found: list[Layout | None]) -> bool:
    """Only arrays with the usual shape of frame count, since no other can share their batches."""
    layouts = {one: n for one, n in Counter(found).items() if one and one.shape and one.nbytes}
    shapes = Counter[tuple[int, ...]]()
    for layout, count in layouts.items():
        shapes[layout.frame_shape] += count
    usual = max(shapes, key=shapes.__getitem__, default=None)
    return any(layout.dtype == FLOAT64 and layout.frame_shape == usual for layout in layouts)


def _layouts(
    samples: Samples, positions: Array, names: Iterable[str]
) -> dict[str, list[Layout | None]]:
    """Returns the layouts of some items in some array fields, as `read_layouts` does."""
    found: dict[str, list[Layout | None]] = {name: [] for name in names}
    for view, fields in samples.parts:
        if not (own := {name: field for name, field in fields.items() if name in found}):
            continue
        step = max(PAGE_IDS // len(own), 1)
        # A cache of its own, so that the user's holds only the files that batches need.
        with closing(HandleCache(min(view.handles.max_open, _OPEN_FILES))) as handles:
            for start in range(0, len(positions), step):
                requests = view.by_position(positions[start : start + step])
                page = read_layouts(requests, list(own.values()), handles)
                for name, layouts in zip(own, page, strict=True):
                    found[name] += layouts
    return found
