"""Decodes an audio file to blocks of mono float32 samples at one rate, in bounded memory."""

from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter

import numpy as np

from featstore.errors import CorruptError, UsageError, WrongKindError
from featstore.extraction.audio import ffmpeg, sndfile
from featstore.extraction.audio.containers import find_streams
from featstore.extraction.audio.file import AudioFile
from featstore.extraction.audio.formats import MAGIC_SIZE, is_playlist
from featstore.extras import require
from featstore.format.layout import Array

_LOWEST_RATE = 100  # Below it, one block would be resampled to gigabytes.


def read_samples(file: AudioFile, rate: int, channel: int | None) -> Iterator[Array]:
    """`channel` None takes the mean of all channels.

    Damage may show only at the end, so keep nothing until the blocks have run out.
    """
    for own_rate, blocks in groupby(decode(file), itemgetter(0)):
        if own_rate < _LOWEST_RATE:
            raise CorruptError(
                f"{file.name}: its sample rate, {own_rate} Hz, is too low for audio."
            )
        mono = (_mono(file, block, channel) for _, block in blocks)
        if own_rate == rate:
            yield from mono
            continue
        resampler = require("soxr", "audio").ResampleStream(own_rate, rate, 1)
        yield from map(resampler.resample_chunk, mono)
        yield resampler.resample_chunk(np.empty(0, np.float32), last=True)


def decode(file: AudioFile) -> Iterator[tuple[int, Array]]:
    """Each block's rate, and its samples by channels. Both may change where files were joined."""
    if not file.size:
        raise CorruptError(f"{file.name}: the file is empty.")
    if is_playlist(file.read(0, MAGIC_SIZE)):
        raise WrongKindError(
            f"{file.name}: this is a playlist, not audio. Put the files that it names in a wav.scp."
        )
    for stream in find_streams(file):
        blocks = sndfile.decode(file, stream)
        if blocks is None and stream.format is None:
            raise WrongKindError(
                f"{file.name}: this is not audio in a format that featstore reads."
            )
        yield from blocks or ffmpeg.decode(file, stream)


def _mono(file: AudioFile, block: Array, channel: int | None) -> Array:
    if channel is not None and channel >= block.shape[1]:
        raise UsageError(f"{file.name}: it has no channel {channel}; the first of its is 0.")
    mono: Array = block.mean(axis=1) if channel is None else np.ascontiguousarray(block[:, channel])
    if not np.isfinite(mono).all():
        raise CorruptError(f"{file.name}: the audio holds NaN or inf.")
    return mono
