"""Decodes an audio file to blocks of mono float32 samples at one rate, in bounded memory."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from featstore.audio import ffmpeg, sndfile
from featstore.audio.containers import find_streams
from featstore.audio.file import AudioFile
from featstore.audio.formats import MAGIC_SIZE, is_playlist
from featstore.audio.recording import Side
from featstore.errors import CorruptError, UsageError, WrongKindError
from featstore.extras import require
from featstore.format.layout import Array

LOWEST_RATE = 100  # Below it, one block would be resampled to gigabytes.


class Resampler:
    """Brings blocks of mono samples to one rate, from rates that may change along the way."""

    def __init__(self, rate: float) -> None:
        self._rate = self._own_rate = rate
        self._stream: Any = None

    def feed(self, own_rate: float, samples: Array) -> Iterator[Array]:
        if own_rate != self._own_rate:
            yield from self.finish()
            self._own_rate, self._stream = own_rate, None
            if own_rate != self._rate:
                self._stream = require("soxr", "audio").ResampleStream(own_rate, self._rate, 1)
        yield samples if self._stream is None else self._stream.resample_chunk(samples)

    def finish(self) -> Iterator[Array]:
        if self._stream is not None:
            yield self._stream.resample_chunk(np.empty(0, np.float32), last=True)


def resampled(blocks: Iterable[tuple[float, Array]], rate: int) -> Iterator[Array]:
    resampler = Resampler(rate)
    for own_rate, samples in blocks:
        yield from resampler.feed(own_rate, samples)
    yield from resampler.finish()


def read_samples(file: AudioFile, rate: int, channel: int | None) -> Iterator[Array]:
    """`channel` None takes the mean of all channels.

    Damage may show only at the end, so keep nothing until the blocks have run out.
    """
    return resampled(((own, mono(file.name, block, channel)) for own, block in decode(file)), rate)


def decode(file: AudioFile, wanted: sndfile.Wanted | None = None) -> Iterator[tuple[int, Array]]:
    """Each block's rate, and its samples by channels. Both may change where files were joined.

    With `wanted`, zeros may stand for the other samples.
    """
    if not file.size:
        raise CorruptError(f"{file.name}: the file is empty.")
    if is_playlist(file.read(0, MAGIC_SIZE)):
        raise WrongKindError(
            f"{file.name}: this is a playlist, not audio. Put the files that it names in a wav.scp."
        )
    streams = list(find_streams(file)) if wanted else find_streams(file)
    if isinstance(streams, list) and len(streams) > 1:
        wanted = None
    for stream in streams:
        blocks = sndfile.decode(file, stream, wanted)
        if blocks is None and stream.format is None:
            raise WrongKindError(
                f"{file.name}: this is not audio in a format that featstore reads."
            )
        for rate, block in blocks or ffmpeg.decode(file, stream):
            if rate < LOWEST_RATE:
                raise CorruptError(
                    f"{file.name}: its sample rate, {rate} Hz, is too low for audio."
                )
            yield rate, block


def mono(name: str, block: Array, channel: int | None) -> Array:
    if isinstance(channel, Side) and block.shape[1] == 1:
        channel = 0
    if channel is not None and channel >= block.shape[1]:
        raise UsageError(f"{name}: it has no channel {channel}; the first of its is 0.")
    one: Array = block.mean(axis=1) if channel is None else np.ascontiguousarray(block[:, channel])
    if not np.isfinite(one).all():
        raise CorruptError(f"{name}: the audio holds NaN or inf.")
    return one
