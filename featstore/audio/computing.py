"""Computes the features of one recording's utterances, decoding the recording only once."""

import math
import sys
import tempfile
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import accumulate, chain, islice
from operator import attrgetter

import numpy as np

from featstore.audio.decoding import Resampler, decode, mono, read_samples, resampled
from featstore.audio.file import AudioFile
from featstore.audio.filterbank import Filterbank
from featstore.audio.pipes import run_pipe
from featstore.audio.recording import LocalCopy, Side, Unchosen, Utterance
from featstore.errors import CorruptError, FeatstoreError, UsageError, WrongKindError
from featstore.format.layout import Array
from featstore.sources.files import refuse_pointer
from featstore.storage.access import backend_of, open_source
from featstore.storage.changes import FileVersion, blaming_changes
from featstore.storage.location import Location
from featstore.storage.source import Source

_JOINED_PIECES = 8  # About two minutes. A longer recording is stored in pieces.
_BUFFER_BYTES = 2**16
_IN_MEMORY = 2**25  # bytes of a download, or of one channel's samples. More go to a temporary file.
_BLOCK = 2**18  # samples
_END = sys.maxsize // 8  # a position beyond any recording
_STOP = attrgetter("stop")
_ROUNDED_TIME = 0.01  # Lists give times in hundredths of a second.
_OTHER_CHANNELS = (
    "its other channels. Choose one with --channel N, or mix them with --channel mean."
)


class Computing:
    """Computes features for the utterances of one audio file.

    A whole recording is streamed. For segments, the samples that they need are first kept at the
    file's own rate, so that each utterance is resampled once, and on its own.

    The first utterance's recording holds the file's data, if that was downloaded ahead.
    """

    def __init__(
        self, filterbank: Filterbank, utterances: Sequence[Utterance], folder: str | None = None
    ) -> None:
        """`folder` is for the temporary file of samples that do not fit in memory."""
        self.left_out: list[tuple[str, str]] = []  # what was not used, and why
        self._filterbank, self._utterances, self._folder = filterbank, utterances, folder
        self._recording = utterances[0].recording
        self._stderr = ""  # a sentence for error messages, if a command gave the audio
        self._error: Exception | None = None  # of decoding, which fails every utterance
        # These are set when the first block has shown the file's rate.
        self._rate = 0
        self._spans: list[range] = []  # the samples that any utterance needs
        self._tracks: dict[tuple[int | None, bool], _Track] = {}

    def close(self) -> None:
        for track in self._tracks.values():
            track.file.close()

    def features(self, utterance: Utterance) -> Array | Iterator[Array]:
        """Returns an utterance's features: as one array or, if it is long, in pieces."""
        if utterance.refusal:
            raise FeatstoreError(utterance.refusal)
        is_streamed = len(self._utterances) == 1 and utterance.is_whole
        pieces = self._streamed(utterance) if is_streamed else self._excerpted(utterance)
        start = list(islice(pieces, _JOINED_PIECES))
        if not start:
            raise CorruptError(
                f"{utterance.origin}: the audio is empty, or shorter than half a frame."
                + self._stderr
            )
        return np.concatenate(start) if len(start) < _JOINED_PIECES else chain(start, pieces)

    def seconds(self, utterance: Utterance) -> float:
        """Returns the length of the whole recording, which it decodes on the first call."""
        if not (self._rate or self._error):
            try:
                with self._opened() as file:
                    self._fill_tracks(file)
            except Exception as error:
                self._error = error
        if failure := self._error or self._tracks[_channel_of(utterance)].error:
            raise failure.with_traceback(None)
        return self._tracks[_channel_of(utterance)].length / self._rate

    def _fill_tracks(self, file: AudioFile) -> None:
        for rate, block in decode(file, self._wanted):
            self._start(rate)
            for track in self._tracks.values():
                track.feed(file.name, rate, block)
        self._start(1)  # There may have been no block.
        for track in self._tracks.values():
            track.keep(track.resampler.finish())

    def _start(self, rate: int) -> None:
        if not self._rate:
            utterances = [one for one in self._utterances if not one.refusal]
            self._rate, self._spans = rate, _merged(_span(one, rate) for one in utterances)
            for key in set(map(_channel_of, utterances)):
                self._tracks[key] = _Track(key[0], rate, self._spans, self._folder)

    def _wanted(self, rate: int, at: int) -> range:
        self._start(rate)
        number = bisect_right(self._spans, at, key=_STOP)
        return self._spans[number] if number < len(self._spans) else range(_END, _END)

    def _streamed(self, utterance: Utterance) -> Iterator[Array]:
        with self._opened() as file:
            rate, channel = self._filterbank.sample_rate, self._recording.channel
            yield from self._frames(utterance, read_samples(file, rate, channel))

    def _excerpted(self, utterance: Utterance) -> Iterator[Array]:
        end, seconds = utterance.start + (utterance.duration or 0), self.seconds(utterance)
        track, span = self._tracks[_channel_of(utterance)], _span(utterance, self._rate)
        if (span.start and span.start >= track.length) or end > seconds + utterance.overshoot:
            raise UsageError(
                f"{utterance.origin}: it reaches {end:,.2f} s, past the end of "
                f"{self._recording.location or self._recording.origin}, at {seconds:,.2f} s."
            )
        blocks = ((self._rate * utterance.speed, block) for block in track.read(span))
        yield from self._frames(utterance, resampled(blocks, self._filterbank.sample_rate))
        remark = utterance.origin, f"its last {end - seconds:.2f} s, past its recording's end."
        if end - seconds > _ROUNDED_TIME and remark not in self.left_out[-1:]:
            self.left_out.append(remark)

    def _frames(self, utterance: Utterance, samples: Iterator[Array]) -> Iterator[Array]:
        for piece in self._filterbank.pieces(samples):
            if not np.isfinite(piece).all():  # A lossless record would keep them silently.
                raise CorruptError(f"{utterance.origin}: its samples give NaN or inf.")
            yield piece

    @contextmanager
    def _opened(self) -> Iterator[AudioFile]:
        """Opens the recording's file. On leaving, raises an error if the file has changed."""
        with ExitStack() as stack:
            source = self._source(stack)
            versions = [] if isinstance(source, LocalCopy) else [FileVersion.of(source)]
            try:
                with blaming_changes(versions):
                    refuse_pointer(source)
                    file = AudioFile(source, _BUFFER_BYTES)
                    yield file
            except (CorruptError, WrongKindError) as error:
                if self._stderr:
                    raise type(error)(f"{error}{self._stderr}") from None
                raise
            for version in versions:
                version.check()
        self.left_out += [(file.name, f"{part}.") for part in file.left_out]
        channels = [one.recording.channel for one in self._utterances]
        if any(isinstance(channel, Unchosen) for channel in channels) and (
            self._recording.has_other_files or not set(range(file.channels)) <= set(channels)
        ):
            self.left_out.append((file.name, _OTHER_CHANNELS))

    def _source(self, stack: ExitStack) -> Source:
        recording, location = self._recording, self._recording.location
        if recording.refusal:
            raise FeatstoreError(recording.refusal)
        if location and location.is_local:
            return stack.enter_context(closing(open_source(location)))
        copy = stack.enter_context(tempfile.SpooledTemporaryFile(_IN_MEMORY, dir=self._folder))  # noqa: SIM115
        if location is None:
            self._stderr = run_pipe(recording.origin, recording.command, copy)
        elif recording.data is None:
            backend_of(location).download(location, copy)
        else:
            copy.write(recording.data)
        return LocalCopy(location or Location(recording.origin), copy)


class _Track:
    """The needed spans of one channel, stored one after another."""

    def __init__(
        self, channel: int | None, rate: int, spans: list[range], folder: str | None
    ) -> None:
        self.length = 0  # of the whole channel so far
        self.error: FeatstoreError | None = None  # It fails only this channel's utterances.
        self._channel, self._spans, self.resampler = channel, spans, Resampler(rate)
        self._offsets = [0, *accumulate(map(len, spans))]
        self.file = tempfile.SpooledTemporaryFile(_IN_MEMORY, dir=folder)  # noqa: SIM115

    def feed(self, name: str, rate: int, block: Array) -> None:
        try:
            samples = mono(name, block, self._channel)
        except FeatstoreError as error:
            self.error = error
        else:
            self.keep(self.resampler.feed(rate, samples))

    def read(self, span: range) -> Iterator[Array]:
        stop = min(span.stop, self.length)
        number = bisect_right(self._spans, span.start, key=_STOP)
        for at in range(span.start, stop, _BLOCK):
            self.file.seek(4 * (self._offsets[number] + at - self._spans[number].start))
            yield np.frombuffer(self.file.read(4 * min(_BLOCK, stop - at)), np.float32)

    def keep(self, blocks: Iterable[Array]) -> None:
        for samples in blocks:
            first, self.length = self.length, self.length + len(samples)
            for number in range(bisect_right(self._spans, first, key=_STOP), len(self._spans)):
                if (span := self._spans[number]).start >= self.length:
                    break
                self.file.write(samples[max(span.start - first, 0) : span.stop - first].data)


def _channel_of(utterance: Utterance) -> tuple[int | None, bool]:
    channel = utterance.recording.channel
    return channel, isinstance(channel, Side)  # `Side(1) == 1`, but they differ in a mono file.


def _span(utterance: Utterance, rate: int) -> range:
    start = _count(utterance.start, rate)
    if utterance.duration is None:
        return range(start, _END)
    return range(start, min(start + _count(utterance.duration, rate), _END))


def _count(seconds: float, rate: int) -> int:
    """Converts seconds to samples as Lhotse does: halves round up, ignoring float error."""
    return math.floor(round(min(seconds * rate, _END), 8) + 0.5)


def _merged(spans: Iterable[range]) -> list[range]:
    merged: list[range] = []
    for span in sorted(filter(None, spans), key=attrgetter("start")):
        if merged and span.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, span.stop))
        else:
            merged.append(span)
    return merged
