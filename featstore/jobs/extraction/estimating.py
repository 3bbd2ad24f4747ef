"""The work behind `featstore extract --dry-run`: the hours, and the size that they will take."""

import os
import random
import tempfile
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np

from featstore.audio.computing import Computing
from featstore.audio.decoding import NoAudioError
from featstore.audio.filterbank import Filterbank
from featstore.audio.recording import Utterance
from featstore.errors import FeatstoreError
from featstore.jobs.report import Failure
from featstore.writer import Writer

One = TypeVar("One")

_MEASURED_FILES, _MEASURING_SECONDS = 2000, 30
_ENCODED, _ENCODED_SECONDS = 40, 30.0


@dataclass
class Estimate:
    total: int = 0  # utterances
    hours: float = 0.0
    hours_are_estimated: bool = False  # from some of the files, where no list gives lengths
    values: int = 0
    stored_bytes: int = 0
    failed: list[Failure] = field(default_factory=list)  # in the lists, and the files looked at
    left_out: list[Failure] = field(default_factory=list)


class _Reservoir(Generic[One]):
    """An even choice from a stream, which is the same each time."""

    def __init__(self, size: int) -> None:
        self.count, self._size, self._random = 0, size, random.Random(0)
        self._kept: list[One] = []

    def add(self, one: One) -> None:
        self.count += 1
        if self.count <= self._size:
            self._kept.append(one)
        elif (place := self._random.randrange(self.count)) < self._size:
            self._kept[place] = one

    def for_a_while(self) -> Iterator[One]:
        end = time.monotonic() + _MEASURING_SECONDS
        for one in self._random.sample(self._kept, len(self._kept)):
            yield one
            if time.monotonic() > end:
                return


def estimate(
    files: Iterable[list[Utterance]], filterbank: Filterbank, choice: dict[str, Any]
) -> Estimate:
    """`files` gives the utterances of each."""
    found, seconds = Estimate(), 0.0
    unmeasured, examples = (
        _Reservoir[list[Utterance]](_MEASURED_FILES),
        _Reservoir[Utterance](_ENCODED),
    )
    for utterances in files:
        found.total += len(utterances)
        if refusal := utterances[0].recording.refusal:
            found.failed += [Failure(one.id, refusal) for one in utterances]
            continue
        for one in utterances:
            examples.add(one)
            seconds += (one.duration or 0) / one.speed
        if open_ended := [one for one in utterances if one.duration is None]:
            unmeasured.add(open_ended)
    lengths = [_seconds(group, filterbank, found) for group in unmeasured.for_a_while()]
    seconds += sum(lengths) * unmeasured.count / max(len(lengths), 1)
    found.hours, found.hours_are_estimated = seconds / 3600, len(lengths) < unmeasured.count
    frames, values, size = _encode(examples.for_a_while(), filterbank, choice, found)
    scale = seconds / filterbank.attrs["frame_shift"] / max(frames, 1)
    found.values, found.stored_bytes = round(values * scale), round(size * scale)
    return found


def _seconds(utterances: list[Utterance], filterbank: Filterbank, found: Estimate) -> float:
    nothing = utterances[0]._replace(duration=0.0)
    try:
        with closing(Computing(filterbank, [nothing])) as computing:
            length = computing.seconds(nothing)
    except FeatstoreError as error:
        for one in utterances:
            _note(found, one, error)
        return 0.0
    return sum(max(length - one.start, 0) / one.speed for one in utterances)


def _encode(
    examples: Iterable[Utterance], filterbank: Filterbank, choice: dict[str, Any], found: Estimate
) -> tuple[int, int, int]:
    """The frames, values and bytes of an archive of their starts."""
    frames = values = labels = 0
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with Writer(os.path.join(folder, "examples"), **choice) as writer:
            for one in examples:
                start = one
                if one.duration is None or one.duration > _ENCODED_SECONDS:
                    start = one._replace(duration=_ENCODED_SECONDS, overshoot=np.inf)
                try:
                    with closing(Computing(filterbank, [start])) as computing:
                        array = np.vstack(list(computing.features(start)))
                except FeatstoreError as error:
                    _note(found, one, error)
                    continue
                writer.write(one.id, array)
                frames, values = frames + len(array), values + array.size
                labels += sum(len(text.encode()) for _, text in one.labels)
        return frames, values, os.path.getsize(writer.path) + labels


def _note(found: Estimate, utterance: Utterance, error: FeatstoreError) -> None:
    is_excused = isinstance(error, NoAudioError) and utterance.recording.is_optional
    listed = found.left_out if is_excused else found.failed
    if all(known.id != utterance.id for known in listed):
        listed.append(Failure.of(utterance.id, error))
