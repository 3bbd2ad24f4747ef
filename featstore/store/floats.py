"""Gives a loader one dtype where a store of float64 values holds both float32 and float64 arrays.

A rounded array reads back as float32, and one that had no safe step stays float64. The index has
no dtypes, so the choice comes from the locators of arrays from all over the store.
"""

from collections import Counter
from dataclasses import replace

import numpy as np

from featstore.format.dtypes import FLOAT32, FLOAT64, DType
from featstore.format.fields import FieldKind
from featstore.format.layout import Layout
from featstore.loading.batch import LoadOptions
from featstore.loading.fields import choose_fields
from featstore.reading.fetching import Fetching
from featstore.reading.routing import record_pipeline
from featstore.storage.access import backend_of
from featstore.store.samples import Samples
from featstore.store.view import View

_LOCAL_ARRAYS, _REMOTE_ARRAYS = 512, 32


def float_dtype(view: View) -> DType | None:
    """float64 if any of the arrays that are looked at has it, and float32 if some are rounded.

    None for a store of any other kind, whose batches keep their arrays' common dtype.
    """
    layouts = [layout for layout in _some_layouts(view) if layout.shape and layout.nbytes]
    shapes = Counter(layout.frame_shape for layout in layouts)
    usual = max(shapes, key=shapes.__getitem__, default=None)
    layouts = [layout for layout in layouts if layout.frame_shape == usual]
    dtypes = {layout.dtype for layout in layouts}
    if not dtypes <= {FLOAT32, FLOAT64}:
        return None
    if FLOAT64 in dtypes:
        return FLOAT64
    return FLOAT32 if any(layout.is_rounded for layout in layouts) else None


def _some_layouts(view: View) -> list[Layout]:
    """Those of evenly spaced arrays. Reading a damaged one later will report it."""
    is_local = backend_of(view.catalog.scope.root).has_cheap_requests
    count = min(len(view), _LOCAL_ARRAYS if is_local else _REMOTE_ARRAYS)
    positions, layouts = np.arange(count) * len(view) // max(count, 1), []
    if rows := view.by_position(positions, None).rows:
        columns, column_of = rows.columns[view.field.slot if view.field else 0]
        layouts = [columns[number].layout for number in column_of[rows.order]]
        positions = np.delete(positions, rows.order)
    no_frames = [0] * len(positions)
    requests = view.by_position(positions, None, no_frames, no_frames)
    fetching = Fetching(requests, view.handles, record_pipeline)
    intact = (item for item in range(len(positions)) if item not in fetching.errors)
    return layouts + [fetching.pipeline.slice_of(item).layout for item in intact]


def with_float_dtypes(arrays: View | Samples, options: LoadOptions) -> LoadOptions:
    """Adds the dtype of each array field for which the user gave none."""
    if isinstance(arrays, View):
        is_open = options.dtype is None and (arrays.field is None or arrays.field.is_array)
        return replace(options, floats={None: float_dtype(arrays)}) if is_open else options
    floats: dict[str | None, DType | None] = {
        name: float_dtype(arrays.field(name))
        for name, chosen in choose_fields(arrays.kinds, options)[0].items()
        if chosen.dtype is None and arrays.kinds[name] is FieldKind.ARRAY
    }
    return replace(options, floats=floats)
