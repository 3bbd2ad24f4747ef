import pickle

import lhotse
import numpy as np
import pytest
import torch
from lhotse.dataset import CutMix, K2SpeechRecognitionDataset, PrecomputedFeatures, SimpleCutSampler
from lhotse.features import io

import featstore
from featstore.lhotse import (
    BatchedFeatures,
    FeatstoreArrayWriter,
    FeatstoreReader,
    FeatstoreWriter,
    strategy,
    use_featstore_readers,
)
from recipes import cut_for, cuts_with_features
from samples import fbank, flip, offset_of

pytestmark = pytest.mark.usefixtures("lhotse_state")


@pytest.fixture
def cuts(tmp_path):
    kinds = ["lilcom_chunky", FeatstoreWriter, FeatstoreArrayWriter]
    return [
        c
        for n, k in enumerate(kinds)
        for c in cuts_with_features(tmp_path / str(n), k, prefix=str(n))
    ]


def assert_equal_to_lhotse(cuts, monkeypatch=None, tolerance=0.0, **options):
    """With `monkeypatch`, Lhotse's own loading is taken away and one read is allowed."""
    cuts = lhotse.CutSet.from_cuts(lhotse.utils.fastcopy(c, id=str(n)) for n, c in enumerate(cuts))
    expected, calls = PrecomputedFeatures()(cuts, **options), []

    def counted(read):
        return lambda *a, **k: calls.append(1) or read(*a, **k)

    with pytest.MonkeyPatch.context() as patch:
        if monkeypatch:
            patch.setattr(lhotse.Features, "load", None)
            for name in ("read_batch", "read_apart"):
                patch.setattr(strategy, name, counted(getattr(strategy, name)))
        got = BatchedFeatures()(cuts, **options)
    assert len(calls) == bool(monkeypatch)
    for ours, theirs in zip(got, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


def test_whole_truncated_and_padded_cuts_take_one_read(cuts, rng, monkeypatch):
    assert_equal_to_lhotse(cuts, monkeypatch)
    for _ in range(10):
        batch = []
        for cut in cuts:
            offset = rng.uniform(0, cut.duration - 0.3)
            duration = rng.choice([None, rng.uniform(0.2, cut.duration - offset)])
            cut = cut.truncate(offset=offset, duration=duration)
            if rng.random() < 0.5:
                value = rng.choice([lhotse.utils.LOG_EPSILON, -5.0])
                cut = cut.pad(duration=cut.duration + rng.uniform(0, 3), pad_feat_value=value)
            batch.append(cut)
        assert_equal_to_lhotse(batch, monkeypatch)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float32", {"codec": "grid"}),
        ("float32", {"relative_error": 0.02}),
        ("float16", {"codec": "lossless"}),
        ("int16", {}),
        ("bfloat16", {}),
        ("float8_e4m3fn", {}),
    ],
    ids=str,
)
def test_every_codec_and_dtype_collates_as_float32(tmp_path, cuts, monkeypatch, dtype, options):
    values = torch.from_numpy(fbank(700)).to(getattr(torch, dtype))
    with featstore.Writer(tmp_path / "new", **options) as writer:
        key = writer.write("new", values)
    cut = cuts[2].truncate(duration=7)
    cut.features = lhotse.utils.fastcopy(
        cut.features, storage_type="featstore", storage_path=writer.path, storage_key=key
    )
    stored = featstore.Reader(writer.path).read(key)
    assert torch.equal(torch.from_numpy(cut.load_features()).float(), torch.tensor(stored.tolist()))
    batch = [cut, cut.truncate(offset=3, duration=2), cut.pad(duration=9)]
    assert_equal_to_lhotse(batch, monkeypatch)
    assert_equal_to_lhotse([*batch, *cuts], monkeypatch)
    assert_equal_to_lhotse([*batch, cut.mix(cuts[1], snr=10)], tolerance=1e-4)
    assert_equal_to_lhotse(batch, tolerance=1e-4, pad_direction="left")


@pytest.mark.parametrize("error", [-1, 1])
def test_one_frame_too_few_or_too_many(tmp_path, cuts, monkeypatch, error):
    with FeatstoreWriter(tmp_path / "off") as writer:
        odd = cut_for(writer, "odd", fbank(400 + error), claimed_frames=400)
    assert_equal_to_lhotse([odd], monkeypatch)
    assert_equal_to_lhotse([odd, *cuts], monkeypatch)
    assert_equal_to_lhotse([odd, cuts[0].mix(odd, snr=5)], monkeypatch, 1e-4)


@pytest.mark.parametrize("direction", ["right", "left", "both"])
def test_mixed_joined_and_left_padded_cuts_take_one_read(cuts, rng, monkeypatch, direction):
    noise = CutMix(lhotse.CutSet.from_cuts(cuts), p=0.7, snr=(-5, 20))
    for _ in range(10):
        a, b, c = (
            cut.truncate(offset=0.1, duration=rng.uniform(0.2, cut.duration - 0.1))
            for cut in (cuts[n] for n in rng.permutation(len(cuts))[:3])
        )
        batch = [
            a.mix(b, snr=10, offset_other_by=a.duration / 3),
            a.mix(a, snr=3).mix(c),
            a.append(b).append(c, snr=5),
            b.pad(duration=b.duration + 1, direction="left").mix(c, snr=0),
            c.pad(duration=c.duration + 2, direction="both", pad_feat_value=-4),
            *noise(lhotse.CutSet.from_cuts([a, b, c])),
            a,
        ]
        assert_equal_to_lhotse(batch, monkeypatch, 1e-4, pad_direction=direction)


@pytest.mark.parametrize("reduce", [np.sum, np.mean], ids=["Lhotse 1", "Lhotse 2"])
def test_noise_is_scaled_by_lhotses_own_measure_of_energy(cuts, monkeypatch, reduce):
    measure = staticmethod(lambda features: float(reduce(np.exp(features))))
    monkeypatch.setattr(lhotse.Fbank, "compute_energy", measure)
    mixed = cuts[0].mix(cuts[1].truncate(duration=cuts[0].duration / 4), snr=10)
    assert_equal_to_lhotse([mixed], monkeypatch, 1e-4)


def test_other_backends_and_kinds_of_feature_go_by_lhotses_path(tmp_path, cuts):
    fastcopy = lhotse.utils.fastcopy
    linear = [fastcopy(c, features=fastcopy(c.features, type="kaldi-spectrogram")) for c in cuts]
    others = [
        linear[0].mix(linear[1], snr=10, offset_other_by=1),
        lhotse.cut.PaddingCut("p", 2, 16_000, -3.0, 200, 80, 0.01),
        *cuts_with_features(tmp_path / "npy", "numpy_files"),
        *cuts_with_features(tmp_path / "h5", "chunked_lilcom_hdf5"),
    ]
    assert_equal_to_lhotse([*others, cuts[0].mix(others[2], snr=5), *cuts])
    assert_equal_to_lhotse(others[:3])


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int16])
def test_lossless_features_become_float32_as_in_lhotse(tmp_path, dtype):
    with FeatstoreArrayWriter(tmp_path / "a", codec="lossless") as writer:
        assert_equal_to_lhotse([cut_for(writer, str(n), fbank(n).astype(dtype)) for n in (50, 90)])


def test_damage_is_an_error(cuts):
    flip(cuts[3].features.storage_path, offset_of(cuts[3].features.storage_key) + 999)
    with pytest.raises(featstore.CorruptError):
        BatchedFeatures()(lhotse.CutSet.from_cuts(cuts))
    mixed = cuts[0].mix(cuts[3], snr=10)
    for batch in ([mixed], [cuts[1], cuts[0].append(cuts[3])]):
        with pytest.raises(featstore.CorruptError):
            BatchedFeatures()(lhotse.CutSet.from_cuts(batch))
    with pytest.raises(featstore.CorruptError):
        BatchedFeatures()(lhotse.CutSet.from_cuts(cuts), pad_direction="left")
    assert cuts[3].features.storage_type == "lilcom_chunky"


@pytest.mark.parametrize("context", [pytest.param("fork", marks=pytest.mark.posix), "spawn"])
def test_in_a_k2_dataset_under_a_dataloader(cuts, context):
    # Lhotse's own path must find the `featstore` type in the worker too.
    cuts = lhotse.CutSet.from_cuts([*cuts, cuts[6].append(cuts[7])])

    def load(features, **options):
        dataset = K2SpeechRecognitionDataset(input_strategy=features)
        sampler = SimpleCutSampler(cuts, max_duration=30)
        return list(torch.utils.data.DataLoader(dataset, None, sampler=sampler, **options))

    ours = load(BatchedFeatures(), num_workers=1, multiprocessing_context=context)
    for got, expected in zip(ours, load(PrecomputedFeatures()), strict=True):
        torch.testing.assert_close(got["inputs"], expected["inputs"], rtol=0, atol=1e-4)
        for name in ("sequence_idx", "start_frame", "num_frames"):
            assert torch.equal(got["supervisions"][name], expected["supervisions"][name])


def test_the_opt_in_travels_with_the_strategy():
    use_featstore_readers()
    pickled = pickle.dumps(BatchedFeatures())
    io.READER_BACKENDS["lilcom_chunky"] = lhotse.LilcomChunkyReader  # as in a new process
    pickle.loads(pickled)
    assert io.get_reader("lilcom_chunky") is FeatstoreReader


def test_the_opt_in_as_a_workers_set_up_keeps_the_parents_options(cuts):
    handles = featstore.HandleCache()
    use_featstore_readers(handles=handles)
    use_featstore_readers(0)
    cuts[0].load_features()
    assert handles.open_count == 1
