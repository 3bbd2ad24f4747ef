"""Stores what text-to-speech models train on, and reads aligned crops of it for a vocoder."""

import librosa
import numpy as np
import torch
from transformers import EncodecModel

import featstore
import featstore.torch

RATE, HOP, CODEC_HOP = 24_000, 256, 320
MEL, PITCH = {"n_fft": 1024, "n_mels": 80}, {"fmin": 60, "fmax": 600}
CODEC, BANDWIDTH = "facebook/encodec_24khz", 6.0
# Small chunks let a crop read little besides its own frames.
FIELDS = {
    "mel": {"codec": "grid", "tick_power": -5, "chunk_frames": 64},
    "wave": {"chunk_frames": 4096},
}


def load_codec():
    return EncodecModel.from_pretrained(CODEC)


def compute(source, codec):
    path, text = source
    wave = librosa.load(path, sr=RATE)[0].clip(-1, 1)
    mel = librosa.feature.melspectrogram(y=wave, sr=RATE, hop_length=HOP, **MEL)
    with torch.inference_mode():
        encoded = codec.encode(torch.from_numpy(wave)[None, None], bandwidth=BANDWIDTH)
    return {  # Time comes first in every array.
        "mel": np.log(mel.T.clip(1e-5)),
        "wave": np.rint(wave * 32767).astype(np.int16),
        "pitch": librosa.yin(wave, sr=RATE, hop_length=HOP, **PITCH).astype(np.float32),
        "codes": encoded.audio_codes[0, 0].T.numpy(),
        "text": text,
    }


def prepare(items, folder, jobs=2, model=load_codec):
    """Takes pairs of an id and `(path, text)`. The mel is rounded, and all else is exact."""
    attrs = {  # A rerun with other values is refused.
        "sample_rate": RATE,
        "frame_shift": HOP / RATE,
        "mel": MEL,
        "pitch": PITCH,
        "tokenizer": [CODEC, BANDWIDTH],
    }
    return featstore.extract(items, compute, folder, jobs, model=model, fields=FIELDS, attrs=attrs)


def vocoder_batches(store, batch_size=16, samples=7680, **options):
    """Each crop covers the same stretch of time. `samples` is a multiple of both hops."""
    hops = {"mel": HOP, "pitch": HOP, "codes": CODEC_HOP, "wave": 1}
    crop = {name: samples // hop for name, hop in hops.items()}
    return featstore.torch.loader(store, batch_size=batch_size, crop=crop, fields=crop, **options)
