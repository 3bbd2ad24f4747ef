"""Reads a dataset's values through h5py's low level, which has less Python to each read."""

from typing import Any

import h5py
import numpy as np

from featstore.errors import MissingExtraError, WrongKindError, placed, quoted
from featstore.extras import require
from featstore.format.layout import Array
from featstore.once import cached_property

# the sign's bit; the first bit and size of exponent and mantissa
_FLOAT8_E4M3_FIELDS = 7, 3, 4, 0, 3


class ValueType:
    """A dataset's type, with what h5py's high level would work out again for each read."""

    def __init__(self, stored: Any) -> None:
        self.hdf5_class: int = stored.get_class()
        if self.hdf5_class == h5py.h5t.FLOAT and stored.get_fields() == _FLOAT8_E4M3_FIELDS:
            raise TypeError("it would take the largest values of float8_e4m3fn for inf and NaN")
        self.dtype: np.dtype[Any] = stored.dtype

    @cached_property
    def _in_memory(self) -> Any:
        return h5py.h5t.py_create(self.dtype)

    def read(self, dataset: Any, start: int | None, shape: tuple[int, ...]) -> Array:
        """Reads whole rows from `start` on or, for None, the whole dataset."""
        values = np.zeros(shape, self.dtype)  # HDF5 may leave unwritten parts as they are.
        if values.size and start is None:
            dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, values, self._in_memory)
        elif values.size:
            space = dataset.get_space()
            space.select_hyperslab((start, *[0] * (len(shape) - 1)), shape)
            dataset.read(h5py.h5s.create_simple(shape), space, values, self._in_memory)
        return values


def is_self_contained(place: str, dataset: Any) -> bool:
    """Returns whether a low-level dataset's values are in its own file. Loads its filters too."""
    settings = dataset.get_create_plist()
    load_filters(place, settings)
    return settings.get_layout() != h5py.h5d.VIRTUAL and not settings.get_external_count()


def load_filters(place: str, settings: Any) -> None:
    """Loads any plugin that a dataset needs. HDF5 would report only a folder it cannot open."""
    for code, _, _, name in map(settings.get_filter, range(settings.get_nfilters())):
        if h5py.h5z.filter_avail(code):
            continue
        needs = f"{place}: it is compressed with the HDF5 filter {code} ({quoted(name.decode())})"
        try:
            require("hdf5plugin", "hdf5-plugins")
        except MissingExtraError as error:
            raise placed(error, needs) from None
        if not h5py.h5z.filter_avail(code):
            raise WrongKindError(f"{needs}, which hdf5plugin lacks. Set HDF5_PLUGIN_PATH.")
