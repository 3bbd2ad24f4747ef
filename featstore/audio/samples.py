"""Decodes an audio file to blocks of mono float32 samples at one rate, in bounded memory."""

import re
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from featstore.errors import CorruptError, UsageError, WrongKindError
from featstore.extras import require
from featstore.format.layout import Array

_BLOCK_SAMPLES = 2**18

# libsndfile reads a file that was cut short without an error, and says so only in its log.
_SHORT_DATA = re.compile(r"^\s*(?:data|SSND|Data Size)\s*: (\d+) \(should be (\d+)\)", re.MULTILINE)
_SHORT_OGG = re.compile(r"lacks an end-of-stream|ended unexpectedly", re.IGNORECASE)
_UNKNOWN_SIZE = 0x7FFF0000  # A program that writes to a pipe puts at least this in the header.


def read_samples(file: IO[bytes], name: str, rate: int, channel: int | None) -> Iterator[Array]:
    """`channel` None takes the mean of all channels."""
    soundfile = require("soundfile", "audio")
    try:
        audio = soundfile.SoundFile(file)
    except (RuntimeError, TypeError) as error:
        cause = getattr(error, "error_string", error)
        raise WrongKindError(f"{name}: this is not audio that libsndfile reads: {cause}") from None
    with audio:
        if channel is not None and channel >= audio.channels:
            raise UsageError(f"{name}: it has no channel {channel}; the first of its is 0.")
        blocks = _blocks(audio, name, channel)
        if audio.samplerate == rate:
            yield from blocks
            return
        resampler = require("soxr", "audio").ResampleStream(audio.samplerate, rate, 1)
        yield from map(resampler.resample_chunk, blocks)
        yield resampler.resample_chunk(np.empty(0, np.float32), last=True)


def _blocks(audio: Any, name: str, channel: int | None) -> Iterator[Array]:
    count = 0
    try:
        while len(block := audio.read(_BLOCK_SAMPLES, "float32", always_2d=True)):
            count += len(block)
            mono = (
                block.mean(axis=1) if channel is None else np.ascontiguousarray(block[:, channel])
            )
            if not np.isfinite(mono).all():
                raise CorruptError(f"{name}: the audio holds NaN or inf.")
            yield mono
    except RuntimeError as error:
        raise CorruptError(f"{name}: the audio is truncated or damaged: {error}") from None
    sizes = _SHORT_DATA.search(audio.extra_info)
    is_short = sizes and int(sizes[2]) + 1 < int(sizes[1]) < _UNKNOWN_SIZE
    # Without a length in its header, an MP3 file's is only an estimate.
    expected = audio.frames * (0.9 if audio.format == "MP3" else 1)
    if is_short or _SHORT_OGG.search(audio.extra_info) or count < expected < 2**60:
        raise CorruptError(f"{name}: the audio is truncated, after {count:,} samples.")
