"""Decodes PCM and FLAC with libsndfile, which is the faster of our decoders."""

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import IO, Any

import numpy as np

from featstore.audio.file import AudioFile, Stream
from featstore.errors import CorruptError
from featstore.extras import require
from featstore.format.layout import Array

_BLOCK_VALUES = 2**19
_FORMATS = ("wav", "w64", "aiff", "au", "caf", "nistsphere", "flac")
# Of a format that `containers` does not know, only libsndfile's log says that it was cut short.
_SHORT = re.compile(r"(\d+) \(?should be (\d+)")
_FRAMES = re.compile(r"(?:Frames|Cols) +: (\d+)")
_EXACT_SEEKS = ("PCM_", "FLOAT", "DOUBLE", "ULAW", "ALAW")  # FLAC calls itself PCM.
_LEAST_SEEK = 2**14  # samples. A seek in FLAC decodes a few frames too.

Wanted = Callable[[int, int], range]  # From the rate and a place: the next samples that matter.


def decode(
    file: AudioFile, stream: Stream, wanted: Wanted | None = None
) -> Iterator[tuple[int, Array]] | None:
    """Each block's rate, and its samples by channels. None if this is work for FFmpeg."""
    if stream.format not in (*_FORMATS, None):
        return None
    # libsndfile stops at the length that a placeholder gives, and without a count of samples
    # nothing would show that a FLAC file ends inside a frame.
    is_unsure = stream.is_open_ended and not stream.least_samples
    if is_unsure and (stream.format == "flac" or file.size > 0x7E000000):
        return None
    data = file.open(stream)
    try:
        audio = _sequential()(data)
    except (RuntimeError, TypeError):
        return None
    is_mpeg = audio.subtype.startswith("MPEG")
    if stream.format and (is_mpeg or not 0 < (stream.least_samples or audio.frames) < 2**60):
        audio.close()
        return None
    can_seek = stream.format and not stream.is_open_ended and audio.subtype.startswith(_EXACT_SEEKS)
    return _blocks(file, stream, audio, data, wanted if can_seek else None)


def _blocks(
    file: AudioFile, stream: Stream, audio: Any, data: IO[bytes], wanted: Wanted | None
) -> Iterator[tuple[int, Array]]:
    count, size = 0, max(_BLOCK_VALUES // max(audio.channels, 2), 1)
    with audio:
        try:
            while count < audio.frames:
                span = wanted(audio.samplerate, count) if wanted else range(audio.frames)
                # The last sample is always read, which shows whether the file was cut short.
                if (start := min(span.start, audio.frames - 1)) - count > _LEAST_SEEK:
                    for at in range(count, start, size):
                        shape = min(size, start - at), audio.channels
                        yield audio.samplerate, np.broadcast_to(np.float32(0), shape)
                    count = audio.seek(start)
                stop = min(count + size, span.stop, audio.frames)
                block = audio.read(stop - count, "float32", always_2d=True)
                if not len(block):
                    break
                count += len(block)
                yield audio.samplerate, block
        except RuntimeError as error:
            raise CorruptError(f"{file.name}: the audio is truncated or damaged: {error}") from None
        expected = stream.least_samples or audio.frames
        if count < expected or (not stream.format and _says_short(audio.extra_info, count)):
            raise file.truncated(f"it ends after {count:,} samples")
        if audio.format in ("FLAC", "MP3"):  # Only the decoder knows where their frames end.
            span = stream.spans[0]
            file.account_for_rest(span.start + data.tell() - len(stream.header), span.stop)


def _says_short(log: str, count: int) -> bool:
    return (
        "be truncated" in log
        or "a truncated file" in log
        or any(int(real) + 1 < int(said) for said, real in _SHORT.findall(log))
        or any(count < int(said) for said in _FRAMES.findall(log))
    )


@cache
def _sequential() -> Any:
    def seekable(_: object) -> bool:
        """Otherwise soundfile seeks after each read, which resets a decoder."""
        return False

    return type("Sequential", (require("soundfile", "audio").SoundFile,), {"seekable": seekable})
