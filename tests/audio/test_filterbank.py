import pickle

import numpy as np
import pytest
import soundfile
import torch
import transformers

import featstore
from featstore import Filterbank
from samples import assert_same, run_cli, voice


@pytest.mark.parametrize("bins", [80, 128])
@pytest.mark.parametrize("count", [201, 320, 16_000, 20_680, 20_879, 300_001])
def test_whisper_matches_transformers(bins, count):
    samples = voice(count) * np.linspace(0, 1, count, dtype=np.float32) ** 4
    oracle = transformers.WhisperFeatureExtractor(bins)
    wanted = oracle(samples, sampling_rate=16_000, padding="longest").input_features[0].T
    whisper = Filterbank("whisper", bins)
    got = whisper(samples)
    assert got.shape == wanted.shape and np.abs(got - wanted).max() < 1e-3
    blocks = (samples[at : at + 97] for at in range(0, count, 97))
    assert_same(np.concatenate(list(whisper.pieces(blocks))), got)


@pytest.mark.parametrize(
    ("flags", "tick_power"),
    [
        ("", -5),
        ("--features mfcc --coefficients 20 --sample-rate 8000 --channel mean", -5),
        ("--features whisper --bins 128 --channel 1", -8),
    ],
)
def test_a_stores_filterbank_computes_what_was_stored(tmp_path, flags, tick_power):
    path = tmp_path / "a.wav"
    soundfile.write(path, np.stack([voice(300_000), voice(300_000, 1)], axis=1), 22_050)
    assert run_cli("extract", path, "-o", tmp_path / "store", *flags.split()).exit_code == 0
    store = featstore.open(tmp_path / "store")
    filterbank = pickle.loads(pickle.dumps(Filterbank.from_attrs(store.attrs)))
    floats, integers = (soundfile.read(path, dtype=d)[0] for d in ("float32", "int16"))
    frames = filterbank(floats, 22_050)
    for samples in (integers, torch.from_numpy(floats).T):
        assert_same(filterbank(samples, 22_050), frames)
    # The workers use one BLAS thread. More can change a last bit, and so the rounding of a tie.
    assert frames.shape == store["a"].shape
    assert np.abs(frames - store["a"]).max() < 0.51 * 2.0**tick_power


def test_too_few_samples_give_no_frames():
    assert Filterbank("mfcc")([]).shape == (0, 13)
    assert Filterbank("whisper")(np.zeros(159)).shape == (0, 80)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: Filterbank("plp"), "fbank, mfcc or whisper"),
        (lambda: Filterbank("whisper", 40), "80 or 128"),
        (lambda: Filterbank.from_attrs({"layer": 9}), "no 'features'"),
        (lambda: Filterbank.from_attrs(Filterbank().attrs | {"window": "hamming"}), "window"),
        (lambda: Filterbank()(np.zeros((2, 3, 400))), "one axis"),
        (lambda: Filterbank()(np.zeros(400, np.uint8)), "uint8"),
        (lambda: Filterbank()(np.full(400, np.nan)), "NaN"),
        (lambda: Filterbank()(voice(400) * 32768), "divide them by 32768"),
    ],
)
def test_refusals_name_the_cause(call, cause):
    with pytest.raises(featstore.FeatstoreError, match=cause):
        call()
