"""Decodes with FFmpeg's libraries, through PyAV, which sees only the bytes that we hand it."""

from collections.abc import Iterator
from itertools import groupby
from typing import IO, Any, NoReturn

import numpy as np

from featstore.audio.codec_names import codec_name
from featstore.audio.file import AudioFile, Stream
from featstore.errors import CorruptError, FeatstoreError, WrongKindError
from featstore.extras import require
from featstore.format.layout import Array

_BLOCK_SAMPLES = 2**16
# The formats that declare their length. Of others, FFmpeg may estimate it from the file's size.
# An MP4's or a CAF's may include the encoder's delay.
_SLACK_SECONDS = {"mov": 0.05, "caf": 0.3}
_SLACK_SECONDS |= dict.fromkeys(("flac", "nistsphere", "wv", "ape", "tta"), 1e-4)
# Their packets have sizes. Other demuxers read a fixed amount, and so call the last read corrupt.
_FRAMED = ("mov", "aac", "amr", "wv", "ape", "tta")


class NoAudioError(WrongKindError):
    """A file is intact but holds no audio, as a silent video does."""


def decode(file: AudioFile, stream: Stream) -> Iterator[tuple[int, Array]]:
    """Each block's rate, and its samples by channels."""
    av = require("av", "audio")
    options = {"protocol_whitelist": "none"}
    if stream.is_open_ended and stream.format == "wav":
        options["ignore_length"] = "1"
    # A tag need not be UTF-8. PyAV 19 allows for that by itself, and has dropped the argument.
    is_strict = int(av.__version__.partition(".")[0]) < 19
    lenient: dict[str, Any] = {"metadata_errors": "replace"} if is_strict else {}
    try:
        with av.open(
            _Nameless(file.open(stream)),
            "r",
            stream.format,  # Never guessed, since a playlist's demuxer would follow its entries.
            container_options=options,
            io_open=_refuse_to_open,
            **lenient,
        ) as container:
            frames = _frames(file, stream, _track(file, stream, container))
            for (rate, _, _), alike in groupby(frames, _settings):
                for block in _as_floats(av, alike):
                    yield rate, block
    except av.FFmpegError as error:
        raise CorruptError(
            f"{file.name}: the audio is truncated or damaged, or uses a feature that FFmpeg "
            f"lacks: {error.strerror}."
        ) from None


def _track(file: AudioFile, stream: Stream, container: Any) -> Any:
    tracks = container.streams.audio
    if not tracks:
        raise NoAudioError(f"{file.name}: it has no audio track.")
    # As the program ffmpeg chooses.
    track = max(tracks, key=lambda t: (t.disposition.value & 1, getattr(t, "channels", 0)))
    if track.codec_context is None:
        raise WrongKindError(
            f"{file.name}: its codec, {codec_name(file, stream)}, is one that neither libsndfile "
            "nor FFmpeg decodes. Convert the file with the program that made it."
        )
    if len(tracks) > 1:
        file.left_out.append(
            f"all but number {tracks.index(track) + 1} of its {len(tracks)} audio tracks"
        )
    track.codec_context.thread_count = 1
    if track.codec_context.codec.lossless:  # Their checksums are not looked at otherwise.
        track.codec_context.options = {"err_detect": "crccheck+explode"}
    return track


def _frames(file: AudioFile, stream: Stream, track: Any) -> Iterator[Any]:
    end, sizes, seconds = None, (0, 0), 0.0
    for packet in track.container.demux(track):
        if packet.is_corrupt and stream.format in _FRAMED:
            raise file.truncated("a packet is incomplete")
        if packet.pts is not None:
            if stream.format == "flac" and end not in (None, packet.pts):
                raise file.damaged(packet.pos or 0, "a frame is missing")
            end = packet.pts + (packet.duration or 0)
        sizes = (sizes[1], packet.size) if packet.size else sizes
        for frame in packet.decode():
            seconds += frame.samples / frame.sample_rate
            yield frame
    # These frames are of one size, but for padding, and the decoder fills in for a partial one.
    if stream.format in ("ac3", "eac3") and sizes[1] + 2 < sizes[0]:
        raise file.truncated("it ends inside a frame")
    if stream.format == "mov":  # Its timeline may have gaps, which hold no samples.
        seconds = float(((end or 0) - (track.start_time or 0)) * track.time_base)
    if stream.least_samples > round(seconds * track.sample_rate):
        raise file.truncated(f"it has fewer than the {stream.least_samples:,} samples declared")
    if track.duration and (slack := _SLACK_SECONDS.get(stream.format or "")):
        declared = float(track.duration * track.time_base)
        if seconds + slack < declared:
            raise file.truncated(f"it declares {declared:,.2f} s, and has {seconds:,.2f}")


def _settings(frame: Any) -> tuple[int, str, str]:
    return frame.sample_rate, frame.format.name, frame.layout.name


def _as_floats(av: Any, frames: Iterator[Any]) -> Iterator[Array]:
    """Only the samples' type changes: the rate and the channels stay."""
    converter = av.AudioResampler("flt", frame_size=_BLOCK_SAMPLES)
    for frame in frames:
        frame.pts = None
        yield from map(_as_array, converter.resample(frame))
    yield from map(_as_array, converter.resample(None))


def _as_array(frame: Any) -> Array:
    return np.asarray(frame.to_ndarray()).reshape(frame.samples, -1)


def _refuse_to_open(*_: object) -> NoReturn:
    raise FeatstoreError("the file refers to another, which featstore does not open.")


class _Nameless:
    """PyAV would take a name for a URL, and close the file."""

    def __init__(self, file: IO[bytes]) -> None:
        self.read, self.tell, self._seek = file.read, file.tell, file.seek

    def seek(self, offset: int, whence: int) -> int:
        try:
            return self._seek(offset, whence)
        except (OSError, ValueError, OverflowError):  # A placeholder led FFmpeg there.
            return -1
