"""The implementations that the kernel is held to: the `lilcom` package and the spec's reader."""

import math
import runpy
from pathlib import Path
from types import SimpleNamespace

import lilcom_extension
import numpy as np

import featstore
from featstore.format.dtypes import dtype_named
from featstore.format.layout import Array

_SPEC = Path(__file__).parents[2] / "spec"
spec_reader = SimpleNamespace(**runpy.run_path(_SPEC / "reader.py"))
spec_rows = SimpleNamespace(**runpy.run_path(_SPEC / "rows.py"))
_MOST_VALUES = 3000  # in an array, since the spec's reader is slow


def lilcom_encode(values: Array, tick_power: int, coefficients: tuple[int, ...]) -> bytes | None:
    """The package's chunk of the rounded values. None unless all are under 2**23 steps."""
    with np.errstate(over="ignore", invalid="ignore"):
        ticks = np.rint(values * np.float32(2.0**-tick_power))
    if not np.abs(ticks).max() < 2**23:
        return None
    rounded = ticks * np.float32(2.0**tick_power)
    return bytes(lilcom_extension.compress_float(rounded, [tick_power, *coefficients]))


def lilcom_decode(chunk: bytes, shape: tuple[int, ...]) -> Array | None:
    """The package's values, or None if it refuses the chunk. `shape` is the one in the header."""
    values = np.empty(shape, np.float32)
    try:
        return values if lilcom_extension.decompress_float(chunk, values) == 0 else None
    except ValueError:
        return None


def check_key_against_spec(path: Path, key: str) -> None:
    """A small array that the spec's reader accepts must read the same, whatever was forged.

    The reverse does not hold: that reader also tests checksums that a read has no need of.
    """
    data = path.read_bytes()
    try:
        at, *rest = spec_reader.parse_key(key)
        if spec_reader.ROW_KEY.fullmatch(key):
            shapes = [column.shape for column in spec_reader.read_head(data, at).columns]
        else:
            shapes = [spec_reader.read_locator(data, at).shape]
        if max(map(math.prod, shapes)) > _MOST_VALUES or max(rest) > 8 * _MOST_VALUES:
            return
        array = spec_reader.read_key(data, key)
    except (spec_reader.Damaged, spec_reader.NeedsNewer):
        return
    dtype = dtype_named(array["dtype"]) or np.dtype(array["dtype"])
    expected = np.frombuffer(bytes.fromhex(array["values"]), dtype).reshape(array["shape"])
    try:
        got = featstore.Reader(path).read(key)
    except featstore.CorruptError as error:
        assert "grow without bound" in str(error), error  # The spec leaves that test to readers.
        return
    assert (got.dtype, got.shape) == (dtype, expected.shape), key
    assert got.tobytes() == expected.tobytes() or np.array_equal(got, expected, equal_nan=True), key
