"""Other kinds of data than log-mel features, so that the kernel is not tuned to one."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import click
import lhotse
import numpy as np
import soundfile
import torch
from transformers import AutoModel

import featstore
from benchmarks.corpus import audio_argument, audio_files, pad, shuffled_batches, speech
from benchmarks.measure import alternate, pinned, print_machine, print_table
from featstore.codecs.lilcom.codec import on_grid
from featstore.format.layout import Array


def encoder_outputs(audio: Path) -> list[Array]:
    model = AutoModel.from_pretrained("facebook/wav2vec2-base-960h").eval()
    signals = (
        torch.from_numpy(soundfile.read(f, dtype="float32")[0]) for f in audio_files(audio)[:40]
    )
    with torch.inference_mode():
        return [
            model(((x - x.mean()) / x.std())[None]).last_hidden_state[0].numpy() for x in signals
        ]


@click.command()
@audio_argument
def main(audio: Path) -> None:
    """Encoder outputs, MFCCs, normalised features, embeddings and codes, against Lhotse."""
    print_machine()
    logs, outputs = speech(audio), encoder_outputs(audio)
    vectors = list(np.concatenate(outputs)[::5])
    codes = [
        np.ptp(o.reshape(len(o), 8, -1), axis=2).argsort(0).argsort(0).astype("i2") for o in outputs
    ]
    kinds = {
        "768-wide wav2vec 2.0 outputs, `tick_power` -7": (outputs, -7, 32),
        "13 MFCCs": (speech(audio, lhotse.Mfcc()), -5, 32),
        "Normalised log-mel": ([(a - a.mean(0)) / a.std(0) for a in logs], -5, 32),
        "Single 768-wide vectors, `tick_power` -7, batches of 256": (vectors, -7, 256),
        "8 int16 codes a frame, lossless, against `numpy_hdf5`": (codes, 0, 32),
    }
    header = "Data", "Bits a value", "Size ÷ Lhotse's", "Batch speed ÷ Lhotse's"
    print_table(header, ((name, *compare(*kind)) for name, kind in kinds.items()))


def compare(arrays: Sequence[Array], tick_power: int, size: int) -> tuple[str, ...]:
    is_lossy = arrays[0].dtype.kind == "f"
    their_writer = lhotse.LilcomChunkyWriter if is_lossy else lhotse.NumpyHdf5Writer
    their_reader = lhotse.LilcomChunkyReader if is_lossy else lhotse.NumpyHdf5Reader
    with tempfile.TemporaryDirectory() as folder, pinned():
        with (
            featstore.Writer(f"{folder}/ours", tick_power=tick_power) as ours,
            their_writer(f"{folder}/theirs", tick_power=tick_power) as theirs,
        ):
            keys = [
                (ours.write(str(n), a), theirs.write(str(n), a.copy()))
                for n, a in enumerate(arrays)
            ]
        reader, path = featstore.Reader(ours.path), theirs.storage_path

        def check(name: str, batch: Sequence[int], got: Array) -> None:
            expected = pad([arrays[n] for n in batch], got.dtype)
            if name == "lhotse" and is_lossy:
                assert np.abs(got - expected).max() <= 2.0 ** (tick_power - 1) + 1e-4
            else:
                assert np.array_equal(got, on_grid(expected, tick_power) if is_lossy else expected)

        contenders = {
            "lhotse": lambda b: pad(
                [their_reader(path).read(keys[n][1]) for n in b], arrays[0].dtype
            ),
            "ours": lambda b: reader.read_batch([keys[n][0] for n in b])[0],
        }
        seconds = alternate(contenders, shuffled_batches(len(arrays), size, 4), check)
        sizes = Path(ours.path).stat().st_size, Path(path).stat().st_size
    bits = 8 * sizes[0] / sum(array.size for array in arrays)
    return (
        f"{bits:.1f}",
        f"{sizes[0] / sizes[1]:.2f}",
        f"{seconds['lhotse'] / seconds['ours']:.1f}×",
    )
