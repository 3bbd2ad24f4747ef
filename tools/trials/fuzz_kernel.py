"""One round of the kernel's fuzzer: its verdicts, values and bytes against the lilcom package's."""

import math

import numpy as np

from featstore.codecs.lilcom import Outcome, local_arithmetic
from featstore.format.layout import Arithmetic, Array
from featstore.native import kernel
from trials.chunks import mutate, random_chunk, random_frame_shape, random_values
from trials.references import lilcom_decode, lilcom_encode, spec_reader

_MOST_FOR_SPEC = 300  # values; that reader is slow


def fuzz_kernel(seed: int) -> int:
    """Gives the number of chunks tried."""
    rng = np.random.default_rng(seed)
    frame_shape, tick_power = random_frame_shape(rng), int(rng.integers(-20, 21))
    values = random_values(rng, frame_shape, tick_power)
    if rng.random() < 0.3:
        values = np.frombuffer(mutate(rng, values.tobytes(), True), np.float32).reshape(
            values.shape
        )
    encoded_as_by_lilcom(values, tick_power)

    originals = [random_chunk(rng, frame_shape, stock=rng.random() < 0.6) for _ in range(4)]
    is_fused = local_arithmetic() == Arithmetic.FUSED
    tasks, expected = [], []
    for _ in range(rng.choice([1, 3, 20, 70])):
        chunk = originals[rng.integers(4)]
        chunk = mutate(rng, chunk) if rng.random() < 0.7 else chunk
        header = kernel.native.header(chunk)
        shape = header and header[0]
        if shape is None or math.prod(shape) <= _MOST_FOR_SPEC:
            _check_against_spec(chunk, header, not is_fused)
        if shape is None or math.prod(shape) > 10**6:
            tasks.append((chunk, 0, 1, is_fused, np.empty(frame_shape or 1, np.float32)))
            expected.append(None if shape is None else "unknown")
            continue
        whole = lilcom_decode(chunk, shape)
        first = int(rng.integers(shape[0])) * (rng.random() < 0.5)
        last = shape[0] if rng.random() < 0.6 else int(rng.integers(first, shape[0])) + 1
        tasks.append(
            (chunk, first, last, is_fused, np.empty((last - first, *shape[1:]), np.float32))
        )
        # A slice may end before the damage.
        verdict = None if last == shape[0] else "unknown"
        expected.append(verdict if whole is None else whole[first:last])
    for task, outcome, wanted in zip(tasks, kernel.native.decode(tasks), expected, strict=True):
        if not isinstance(wanted, str) and not (
            outcome == Outcome.MALFORMED and _may_overflow(task[0])
        ):
            assert (outcome == Outcome.MALFORMED) == (wanted is None), task[0].hex()
            assert wanted is None or np.array_equal(task[4], wanted, equal_nan=True), task[0].hex()
    return len(tasks)


def encoded_as_by_lilcom(values: Array, tick_power: int) -> bytes | None:
    """Given the predictor that the kernel chose, the package must write the same bytes."""
    chunk = kernel.native.encode(values, tick_power)
    coefficients = kernel.native.header(chunk)[2] if chunk else (0,) * values.ndim
    assert set(coefficients) <= {0, 256} and sum(coefficients) <= 256  # so every sum is exact
    assert chunk == lilcom_encode(values, tick_power, coefficients)
    return chunk


def _check_against_spec(chunk: bytes, header: tuple | None, is_fused: bool) -> None:
    """This also covers the other processor's arithmetic, which the package lacks here."""
    try:
        shape, tick_power, values = spec_reader.decode_lilcom(chunk, is_fused)
    except spec_reader.Damaged:
        values = None
    if header is None:
        assert values is None, chunk.hex()
        return
    out = np.empty(header[0], np.float32)
    (outcome,) = kernel.native.decode([(chunk, 0, len(out), is_fused, out)])
    assert (outcome == Outcome.MALFORMED) == (values is None), chunk.hex()
    if outcome == Outcome.DECODED:
        assert (header[:2], out.tobytes()) == ((tuple(shape), tick_power), values), chunk.hex()


def _may_overflow(chunk: bytes) -> bool:
    """Whether it may hold a zero run of over 2**31, which the package miscounts and we refuse."""
    return "1" + "0" * 31 in f"{int.from_bytes(chunk, 'little'):b}"
