"""Decodes an audio file to blocks of mono float32 samples at one rate, in bounded memory.

libsndfile decodes PCM and FLAC, because it is faster. FFmpeg decodes the rest, through PyAV, and
sees only the bytes that we hand it.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import chain, groupby
from operator import attrgetter
from typing import IO, Any, NoReturn

import numpy as np

from featstore.audio.containers import find_streams
from featstore.audio.file import MAGIC_SIZE, AudioFile, Stream, is_playlist
from featstore.audio.recording import Side
from featstore.errors import CorruptError, FeatstoreError, UsageError, WrongKindError, quoted
from featstore.format.layout import Array
from featstore.lazy import require

LOWEST_RATE = 100  # Below it, one block would be resampled to gigabytes.

# Given the sample rate and a position, it returns the next range of samples that are needed.
Wanted = Callable[[int, int], range]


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
    """Yields blocks of one channel at this rate. A `channel` of None takes the mean of all.

    Damage may show only at the end, so keep nothing until the last block has arrived.
    """
    return resampled(((own, mono(file.name, block, channel)) for own, block in decode(file)), rate)


def decode(file: AudioFile, wanted: Wanted | None = None) -> Iterator[tuple[int, Array]]:
    """Yields each block's sample rate, and its values as a matrix of samples by channels.

    The rate and the channels may change where files were joined. With `wanted`, samples that are
    not needed may be zeros.
    """
    if not file.size:
        raise CorruptError(f"{file.name}: the file is empty.")
    if is_playlist(file.read(0, MAGIC_SIZE)):
        raise WrongKindError(
            f"{file.name}: this is a playlist, not audio. Put the files that it names in a wav.scp."
        )
    streams = find_streams(file)
    if len(streams) > 1:
        wanted = None
    for stream in streams:
        blocks = _decode_with_sndfile(file, stream, wanted)
        if blocks is None and stream.format is None:
            raise WrongKindError(
                f"{file.name}: this is not audio in a format that featstore reads."
            )
        for rate, block in blocks or _decode_with_ffmpeg(file, stream):
            if rate < LOWEST_RATE:
                raise CorruptError(
                    f"{file.name}: its sample rate, {rate} Hz, is too low for audio."
                )
            file.channels = max(file.channels, block.shape[1])
            yield rate, block


def mono(name: str, block: Array, channel: int | None) -> Array:
    """Returns one channel of a block or, for None, the mean of all. `name` is for messages."""
    if isinstance(channel, Side) and block.shape[1] == 1:
        channel = 0
    if channel is not None and channel >= block.shape[1]:
        raise UsageError(f"{name}: it has no channel {channel}; channels count from 0.")
    one: Array = block.mean(axis=1) if channel is None else np.ascontiguousarray(block[:, channel])
    if not np.isfinite(one).all():
        raise CorruptError(f"{name}: the audio holds NaN or inf.")
    return one


_BLOCK_VALUES = 2**19
_SNDFILE_FORMATS = ("wav", "w64", "aiff", "au", "caf", "nistsphere", "flac")
# Of a format that `containers` does not know, only libsndfile's log says that it was cut short.
_SHORT = re.compile(r"(\d+) \(?should be (\d+)")
_FRAMES = re.compile(r"(?:Frames|Cols) +: (\d+)")
_EXACT_SEEKS = ("PCM_", "FLOAT", "DOUBLE", "ULAW", "ALAW")  # FLAC calls itself PCM.
_LEAST_SEEK = 2**14  # samples. A seek in FLAC decodes a few frames too.


def _decode_with_sndfile(
    file: AudioFile, stream: Stream, wanted: Wanted | None = None
) -> Iterator[tuple[int, Array]] | None:
    """Returns blocks as `decode` does, or None if FFmpeg must decode this stream."""
    if stream.format not in (*_SNDFILE_FORMATS, None):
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
    return _sndfile_blocks(file, stream, audio, data, wanted if can_seek else None)


def _sndfile_blocks(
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
        if count < expected or (
            not stream.format and _log_reports_truncation(audio.extra_info, count)
        ):
            raise file.truncated(f"it ends after {count:,} samples")
        if audio.format in ("FLAC", "MP3"):  # Only the decoder knows where their frames end.
            span = stream.spans[0]
            file.account_for_rest(span.start + data.tell() - len(stream.header), span.stop)


def _log_reports_truncation(log: str, count: int) -> bool:
    return (
        "be truncated" in log
        or "a truncated file" in log
        or any(int(real) + 1 < int(said) for said, real in _SHORT.findall(log))
        or any(count < int(said) for said in _FRAMES.findall(log))
    )


@cache
def _sequential() -> Any:
    def seekable(_: object) -> bool:
        """Stops soundfile from seeking after each read, which would reset the decoder."""
        return False

    return type("Sequential", (require("soundfile", "audio").SoundFile,), {"seekable": seekable})


_BLOCK_SAMPLES = 2**16
# The formats that declare their length. Of others, FFmpeg may estimate it from the file's size.
# An MP4's or a CAF's may include the encoder's delay.
_SLACK_SECONDS = {"mov": 0.05, "caf": 0.3}
_SLACK_SECONDS |= dict.fromkeys(("flac", "nistsphere", "wv", "ape", "tta"), 1e-4)
# These formats' packets have sizes. Other demuxers report a short last read as corrupt.
_FRAMED = ("mov", "aac", "amr", "wv", "ape", "tta")


class NoAudioError(WrongKindError):
    """A file is intact but holds no audio, as a silent video does."""


def _decode_with_ffmpeg(file: AudioFile, stream: Stream) -> Iterator[tuple[int, Array]]:
    """Yields blocks as `decode` does."""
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
            frames = _ffmpeg_frames(file, stream, _track(file, stream, container))
            yield from _as_floats(av, frames)
    except av.FFmpegError as error:
        raise CorruptError(
            f"{file.name}: the audio is truncated or damaged, or uses a feature that FFmpeg "
            f"lacks: {error.strerror}."
        ) from None


def _track(file: AudioFile, stream: Stream, container: Any) -> Any:
    """Returns the audio track that the program ffmpeg would choose."""
    tracks = container.streams.audio
    if not tracks:
        raise NoAudioError(f"{file.name}: it has no audio track.")
    track = max(
        tracks, key=lambda t: (t.disposition.value & 1, getattr(t.codec_context, "channels", 0))
    )
    if track.codec_context is None:
        raise WrongKindError(
            f"{file.name}: its codec, {_codec_name(file, stream)}, is one that neither libsndfile "
            "nor FFmpeg decodes. Convert the file with the program that made it."
        )
    if len(tracks) > 1:
        file.left_out.append(
            f"all but number {tracks.index(track) + 1} of its {len(tracks)} audio tracks"
        )
    track.codec_context.thread_count = 1
    if track.codec_context.codec.lossless:  # Otherwise FFmpeg ignores the checksums.
        track.codec_context.options = {"err_detect": "crccheck+explode"}
    return track


def _ffmpeg_frames(file: AudioFile, stream: Stream, track: Any) -> Iterator[Any]:
    """Yields a track's frames, and raises an error if any are missing."""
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
    if stream.least_samples > round(seconds * track.codec_context.sample_rate):
        raise file.truncated(f"it has fewer than the {stream.least_samples:,} samples declared")
    if track.duration and (slack := _SLACK_SECONDS.get(stream.format or "")):
        declared = float(track.duration * track.time_base)
        if seconds + slack < declared:
            raise file.truncated(f"it declares {declared:,.2f} s, and has {seconds:,.2f}")


def _as_floats(av: Any, frames: Iterator[Any]) -> Iterator[tuple[int, Array]]:
    """Converts frames to blocks of float32, keeping their rate and channels, which may change."""
    for (rate, *_), alike in groupby(
        frames, attrgetter("sample_rate", "format.name", "layout.name")
    ):
        converter = av.AudioResampler("flt", frame_size=_BLOCK_SAMPLES)
        for frame in chain(alike, [None]):  # None flushes the converter.
            if frame is not None:
                frame.pts = None
            for block in converter.resample(frame):
                yield rate, np.asarray(block.to_ndarray()).reshape(block.samples, -1)


def _refuse_to_open(*_: object) -> NoReturn:
    raise FeatstoreError("the file refers to another, which featstore does not open.")


class _Nameless:
    """A file object without a name, which PyAV would take for a URL, and without `close`."""

    def __init__(self, file: IO[bytes]) -> None:
        self.read, self.tell, self._seek = file.read, file.tell, file.seek

    def seek(self, offset: int, whence: int) -> int:
        try:
            return self._seek(offset, whence)
        except (OSError, ValueError, OverflowError):  # A placeholder led FFmpeg there.
            return -1


_CODEC_SEARCH_BYTES = 2**22  # at each end of the file, since an MP4's description may come last
_CODEC_FIELDS = {
    "wav": rb"fmt .{4}(?:\xfe\xff.{22})?(..)",
    "avi": rb"auds.{0,200}?strf.{4}(..)",
    "w64": rb"fmt .{20}(?:\xfe\xff.{22})?(..)",
    "aiff": rb"COMM.{22}(.{4})",
    "au": rb"\.snd.{8}(.{4})",
    "caf": rb"desc.{16}(.{4})",
    "nistsphere": rb"sample_coding -s\d+ (\S+)",
    "mov": rb"smhd.{0,400}?stsd.{12}(.{4})",
    "matroska": rb"\x86([\x82-\xc0]A_.{0,62})",
    "ogg": rb"OggS\0\x02.{20}\x01.\W?(\w+)",
}


def _codec_name(file: AudioFile, stream: Stream) -> str:
    """Returns the name of a codec as the header spells it. PyAV says only that it has none."""
    span, pattern = stream.spans[0], _CODEC_FIELDS.get(stream.format or "")
    for window in (span[:_CODEC_SEARCH_BYTES], span[-_CODEC_SEARCH_BYTES:]):
        data = file.read(window.start, len(window))
        if pattern and (match := re.search(pattern, data, re.DOTALL)):
            if stream.format in ("wav", "w64", "avi"):
                return f"WAVE format 0x{int.from_bytes(match[1], 'little'):04X}"
            if stream.format == "au":
                return f"AU encoding {int.from_bytes(match[1], 'big')}"
            if stream.format == "matroska":  # The name's length comes first.
                return quoted(match[1][1 : match[1][0] - 0x7F].decode(errors="replace"))
            return quoted(match[1].decode(errors="replace"))
    return "which its header does not name"
