"""Stores a pretrained speech encoder's outputs, with one copy of the model for all workers.

Run it as `python extract_embeddings.py AUDIO_FOLDER STORE [JOBS]`, on 16 kHz mono FLAC or WAV
files. It needs `pip install transformers`, and downloads the model from huggingface.co.
"""

import sys
from pathlib import Path

import numpy as np
import soundfile
import torch
from transformers import AutoModel

import featstore

MODEL = "facebook/wav2vec2-base-960h"


def load_model() -> torch.nn.Module:
    return AutoModel.from_pretrained(MODEL).eval()


def encode(path: Path, model: torch.nn.Module) -> np.ndarray:
    samples, rate = soundfile.read(path, dtype="float32")
    if rate != 16_000 or samples.ndim != 1:
        raise ValueError("this is not 16 kHz mono audio")
    normalised = (samples - samples.mean()) / np.sqrt(samples.var() + 1e-7)
    with torch.inference_mode():
        return model(torch.from_numpy(normalised)[None]).last_hidden_state[0].numpy()


def main(audio: str, dest: str, jobs: str = "2") -> None:
    items = ((p.stem, p) for p in sorted(Path(audio).rglob("*")) if p.suffix in (".flac", ".wav"))
    # These outputs have a standard deviation near 0.3, so they need a finer step than log-mel.
    report = featstore.extract(
        items, encode, dest, int(jobs), model=load_model, tick_power=-7, attrs={"model": MODEL}
    )
    print(report, featstore.open(dest))
    sys.exit(bool(report.failed))


if __name__ == "__main__":
    main(*sys.argv[1:])
