"""Takes some rows out of many, by their ascending numbers."""

from collections.abc import Sequence

import numpy as np

from featstore.format.layout import Array
from featstore.format.row_ids import RowIds, Strings, part_of


def gathered(data: bytes, starts: Array, sizes: Array) -> Strings:
    spans = map(slice, starts.tolist(), (starts + sizes).tolist())
    return Strings.sized(b"".join(map(data.__getitem__, spans)), sizes)


def chosen_strings(strings: Strings, rows: Array) -> Strings:
    if is_run(rows):
        return strings.part(int(rows[0]), int(rows[-1]) + 1)
    return gathered(strings.data, strings.bounds[rows], strings.sizes[rows])


def chosen_ids(ids: RowIds, rows: Array) -> RowIds:
    if is_run(rows):
        return part_of(ids, int(rows[0]), int(rows[-1]) + 1)
    if isinstance(ids, range):
        return spelled((ids.start + rows).tolist())
    return chosen_strings(ids, rows)


def spelled(numbers: Sequence[int]) -> Strings:
    return Strings.of(list(map(b"%d".__mod__, numbers)))


def joined(parts: Sequence[Strings]) -> Strings:
    sizes = np.concatenate([part.sizes for part in parts])
    return Strings.sized(b"".join(part.data for part in parts), sizes)


def is_run(rows: Array) -> bool:
    return bool(len(rows) and rows[-1] - rows[0] == len(rows) - 1)
