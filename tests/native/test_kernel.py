"""The kernel against the lilcom package, bit for bit, on each instruction set."""

import itertools
import platform
import sys
from pathlib import Path

import lilcom
import lilcom_extension
import numpy as np
import pytest

import other_processor
from featstore.codecs.lilcom import local_arithmetic, read_header
from featstore.format.layout import Arithmetic
from featstore.native import kernel
from samples import assert_same, fbank, on_grid, run_python
from trials.chunks import random_chunk, random_frame_shape, random_values
from trials.fuzz_kernel import encoded_as_by_lilcom, fuzz_kernel
from trials.references import lilcom_decode, lilcom_encode

DECODED, MALFORMED, DIVERGED = range(3)
FUSED_HERE = local_arithmetic() == Arithmetic.FUSED


@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.parametrize("seed", range(40))
def test_decoder_equals_the_lilcom_package(native, seed, stock):
    rng = np.random.default_rng(seed)
    shapes = [random_frame_shape(rng) for _ in range(2)]
    tasks, expected = [], []
    for _ in range(rng.choice([1, 5, 40, 90])):
        chunk = random_chunk(rng, shapes[rng.random() < 0.2], stock)
        values = lilcom.decompress(chunk)
        first, last = sorted(rng.choice(len(values) + 1, 2, replace=False).tolist())
        if rng.random() < 0.5:
            first, last = 0, len(values)
        expected.append(values[first:last])
        tasks.append((chunk, first, last, FUSED_HERE, np.full_like(expected[-1], np.nan)))
    assert MALFORMED not in native.decode(tasks)
    for task, values in zip(tasks, expected, strict=True):
        assert task[4].tobytes() == values.tobytes()


@pytest.mark.parametrize("seed", range(20))
def test_encoder_gives_the_packages_bytes_and_exact_values(native, seed):
    rng = np.random.default_rng(seed)
    for _ in range(30):
        tick_power = int(rng.integers(-20, 21))
        values = random_values(rng, random_frame_shape(rng), tick_power)
        chunk = encoded_as_by_lilcom(values, tick_power)
        assert_same(lilcom.decompress(chunk), on_grid(values, tick_power))


@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf, 2**23 - 0.5, -(2**23), 3e38])
def test_encoder_refuses_what_it_cannot_keep(native, value):
    values = np.ones(50, np.float32)
    values[17] = value
    assert native.encode(values, 0) is None


@pytest.mark.parametrize("axis", [None, 0, 1, 2])
def test_encoder_chooses_the_predictor_that_gives_the_smallest_chunk(native, rng, axis):
    values = rng.normal(size=(40, 30, 20)).astype(np.float32)
    values = values if axis is None else values.cumsum(axis)
    predictors = [(0, 0, 0), (256, 0, 0), (0, 256, 0), (0, 0, 256)]
    chunks = [lilcom_encode(values, -5, coefficients) for coefficients in predictors]
    assert native.encode(values, -5) == min(chunks, key=len)


def test_encoder_rounds_halves_to_even(native):
    values = np.array([0.5, 1.5, 2.5, -0.5, -1.5, -0.0, 2**23 - 1, 2**22 + 0.5], np.float32)
    assert_same(lilcom.decompress(native.encode(values, 0)), np.rint(values))


def test_a_short_run_of_the_fuzzer_finds_nothing(native):
    assert sum(map(fuzz_kernel, range(150))) > 2000


@pytest.mark.parametrize("run", [99, 2**31 - 1, 2**31, 2**31 + 1, 2**31 + 2, 2**32 - 1])
@pytest.mark.parametrize("is_followed", [False, True])
def test_overlong_zero_runs_are_taken_until_the_packages_counter_overflows(
    native, run, is_followed
):
    # Nine zeros, with their run's own fields taken off.
    fields = other_processor.fields_of([1, 0, 9, 0, *[0] * 9])[:-2]
    log = run.bit_length() - 1
    fields += [(1 << log, log + 1), (run, log), *[(2**7, 8), (0, 7)] * is_followed]
    chunk = other_processor.pack_fields(fields)
    shape = read_header(chunk).shape
    expected, out = lilcom_decode(chunk, shape), np.empty(shape, np.float32)
    is_refused = expected is None or run > 2**31 + 1
    assert native.decode([(chunk, 0, shape[0], False, out)]) == [MALFORMED * is_refused]
    assert is_refused or np.array_equal(out, expected)


def test_both_arithmetics_agree_between_lanes_and_scalar(native):
    chunks = [lilcom.compress(fbank(60, seed=seed), tick_power=-5) for seed in range(20)]
    for fused in (False, True):
        together, alone = np.empty((2, 20, 60, 80), np.float32)
        outcomes = native.decode([(c, 0, 60, fused, together[i]) for i, c in enumerate(chunks)])
        for chunk, out in zip(chunks, alone, strict=True):
            native.decode([(chunk, 0, 60, fused, out)])
        assert_same(together, alone)
        assert (set(outcomes) == {DECODED}) == (fused == FUSED_HERE)


@pytest.mark.parametrize("count", [17, 23, 31])
def test_a_chunk_that_changes_lanes_keeps_its_values_or_its_verdict(native, count):
    arrays = [on_grid(fbank(50, 13, seed=seed)) for seed in range(count)]
    chunks = [native.encode(array, -5) for array in arrays]
    for cut, share in itertools.product(range(count), (0.1, 0.9)):
        tasks = [(c, n, 50, False, np.empty_like(arrays[n][n:])) for n, c in enumerate(chunks)]
        tasks[cut] = (chunks[cut][: int(share * len(chunks[cut]))], *tasks[cut][1:])
        assert native.decode(tasks) == [MALFORMED * (n == cut) for n in range(count)]
        assert all(np.array_equal(t[4], arrays[n][n:]) for n, t in enumerate(tasks) if n != cut)


def test_decoder_refuses_an_output_of_the_wrong_size(native):
    chunk = native.encode(fbank(10), -5)
    small = np.zeros((9, 80), np.float32)
    assert native.decode([(chunk, 0, 10, False, small), (chunk, 2, 11, False, small)]) == [1, 1]
    assert not small.any()
    with pytest.raises(ValueError, match="C-contiguous float32"):
        native.decode([(chunk, 0, 10, False, np.empty((80, 10), np.float32).T)])


def test_header_reader_agrees_with_the_package(rng):
    for _ in range(200):
        chunk = random_chunk(rng, random_frame_shape(rng), stock=True)
        assert read_header(chunk).shape == tuple(lilcom_extension.get_float_matrix_shape(chunk))


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="it reads /proc/cpuinfo"
)
def test_the_kernel_finds_the_instruction_sets_that_the_system_lists():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    avx2 = {"avx2", "fma", "bmi1", "bmi2", "f16c"}
    avx512 = avx2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vbmi2"}
    needs = {"scalar": set(), "avx2": avx2, "avx512": avx512}
    assert set(kernel.native.instruction_sets()) == {n for n in needs if needs[n] <= flags}


def test_decoding_releases_the_gil():
    # With this switch interval, the main thread runs again only when the other gives up the GIL.
    result = run_python("""
import sys, threading, numpy as np
from featstore.native.kernel import native
values = np.random.default_rng(0).normal(size=(20000, 80)).astype("f4")
tasks = [(native.encode(values, -5), 0, len(values), False, values)] * 100
sys.setswitchinterval(1000)
done = []
thread = threading.Thread(target=lambda: done.append(native.decode(tasks)))
thread.start()
print(len(done))
thread.join()
""")
    assert result.stdout == "0\n", result.stderr
