"""The features of the utterances of one recording."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain, islice

import numpy as np

from featstore.audio.downloads import Downloaded
from featstore.audio.excerpts import Excerpts
from featstore.audio.file import AudioFile
from featstore.audio.filterbank import Filterbank
from featstore.audio.recording import Recording, Utterance
from featstore.audio.samples import read_samples
from featstore.errors import CorruptError, FeatstoreError
from featstore.format.layout import Array
from featstore.sources.pointers import refuse_pointer
from featstore.storage.access import backend_of, open_source
from featstore.storage.changes import FileVersion, blaming_changes

_JOINED_PIECES = 8  # About two minutes. A longer recording is stored in pieces.
_BUFFER_BYTES = 2**16
_ROUNDED_TIME = 0.01  # Lists give times in hundredths of a second.


class Computing:
    """For utterances of one file, of which the first has any data that was fetched ahead."""

    def __init__(
        self, filterbank: Filterbank, utterances: Sequence[Utterance], folder: str | None = None
    ) -> None:
        """`folder` takes the samples that do not fit in memory."""
        self.left_out: list[tuple[str, str]] = []  # what was not used, and why
        self._filterbank, self._recording = filterbank, utterances[0].recording
        self._streams = len(utterances) == 1 and utterances[0].is_whole
        self._excerpts = Excerpts([one for one in utterances if not one.refusal], folder)
        self._outcome: Exception | bool = False  # of decoding into the excerpts

    def close(self) -> None:
        self._excerpts.close()

    def features(self, utterance: Utterance) -> Array | Iterator[Array]:
        if utterance.refusal:
            raise FeatstoreError(utterance.refusal)
        pieces = self._streamed(utterance) if self._streams else self._excerpted(utterance)
        start = list(islice(pieces, _JOINED_PIECES))
        if not start:
            raise CorruptError(
                f"{utterance.origin}: the audio is empty, or shorter than half a frame."
            )
        return np.concatenate(start) if len(start) < _JOINED_PIECES else chain(start, pieces)

    def seconds(self, utterance: Utterance) -> float:
        """The length of the whole recording."""
        if self._outcome is False:
            try:
                with self._opened() as file:
                    self._excerpts.fill(file)
                self._outcome = True
            except Exception as error:
                self._outcome = error
        if isinstance(self._outcome, Exception):
            raise self._outcome.with_traceback(None)
        return self._excerpts.seconds(utterance)

    def _streamed(self, utterance: Utterance) -> Iterator[Array]:
        with self._opened() as file:
            rate, channel = self._filterbank.sample_rate, self._recording.channel
            yield from self._frames(utterance, read_samples(file, rate, channel))

    def _excerpted(self, utterance: Utterance) -> Iterator[Array]:
        lacking = utterance.start + (utterance.duration or 0) - self.seconds(utterance)
        samples = self._excerpts.samples(utterance, self._filterbank.sample_rate)
        yield from self._frames(utterance, samples)
        remark = utterance.origin, f"its last {lacking:.2f} s, which lie past its recording's end."
        if lacking > _ROUNDED_TIME and remark not in self.left_out[-1:]:
            self.left_out.append(remark)

    def _frames(self, utterance: Utterance, samples: Iterator[Array]) -> Iterator[Array]:
        for piece in self._filterbank.pieces(samples):
            if not np.isfinite(piece).all():  # A lossless record would keep it without a word.
                raise CorruptError(f"{utterance.origin}: its samples give NaN or inf.")
            yield piece

    @contextmanager
    def _opened(self) -> Iterator[AudioFile]:
        with opened(self._recording) as file:
            yield file
        self.left_out += [(file.name, f"{part}.") for part in file.left_out]


@contextmanager
def opened(recording: Recording) -> Iterator[AudioFile]:
    """It raises at the end if the file has changed meanwhile."""
    location = recording.location
    if location is None:
        raise FeatstoreError(recording.refusal)
    is_copy = not backend_of(location).has_cheap_requests
    source = Downloaded(location, recording.data) if is_copy else open_source(location)
    with closing(source):
        versions = [] if is_copy else [FileVersion.of(source)]
        with blaming_changes(versions):
            refuse_pointer(source)
            yield AudioFile(source, _BUFFER_BYTES)
        for version in versions:
            version.check()
