"""The shape of every array of a view, from descriptors alone."""

import numpy as np

from featstore.format.layout import Array
from featstore.store.view import View

_PAGE = 2**16
_RECORDS_AT_ONCE = 256  # Each may have large attributes.


def shapes_of(view: View) -> Array:
    """A row for each array. One with fewer axes than another has -1 for those that it lacks."""
    shapes, contents = np.empty((len(view), 0), np.int64), view.contents

    def place(positions: Array, known: list[tuple[int, ...]], which: Array | slice) -> None:
        nonlocal shapes
        if (more := max(map(len, known)) - shapes.shape[1]) > 0:
            shapes = np.pad(shapes, ((0, 0), (0, more)), constant_values=-1)
        padded = [(*shape, *[-1] * (shapes.shape[1] - len(shape))) for shape in known]
        shapes[positions] = np.array(padded, np.int64)[which]

    for start in range(0, len(view), _PAGE):
        page = np.arange(start, min(start + _PAGE, len(view)))
        if rows := view.by_position(page, contents).rows:
            columns, column_of = rows.columns[view.field.slot if view.field else 0]
            place(page[rows.order], [one.layout.shape for one in columns], column_of[rows.order])
            page = np.delete(page, rows.order)
        for first in range(0, len(page), _RECORDS_AT_ONCE):
            some = page[first : first + _RECORDS_AT_ONCE]
            records = view.describe_all(view.ids_at(some, contents))
            place(some, [record.locator.layout.shape for _, record in records], slice(None))
    shapes.flags.writeable = False
    return shapes
