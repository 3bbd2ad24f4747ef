"""The work behind `featstore extract`: features from audio files, and a dry run's estimate."""

import heapq
import os
import random
import shlex
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import groupby, pairwise, takewhile, tee
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from featstore.audio.computing import Computing
from featstore.audio.decoding import NoAudioError
from featstore.audio.discovery import Corpus
from featstore.audio.filterbank import Filterbank
from featstore.audio.lists import RecordingList
from featstore.audio.pipes import find_shell
from featstore.audio.recording import Unchosen, Utterance, fetch_ahead
from featstore.codecs.precision import SPEECH_TICK_POWER
from featstore.encoding.settings import Settings
from featstore.errors import FeatstoreError, UsageError, collecting_warnings, quoted, warn
from featstore.idset import IdSet
from featstore.jobs.claim import Shard, Terms
from featstore.jobs.clashes import refuse_clashes
from featstore.jobs.extraction.from_function import GIVE_UP_AFTER
from featstore.jobs.extraction.results import store_value
from featstore.jobs.history import History
from featstore.jobs.job import Job
from featstore.jobs.output import ITEM_ERRORS, JobWriter
from featstore.jobs.report import Failure, Report, log
from featstore.jobs.worker import Item, Task, Unread, Work
from featstore.lazy import require
from featstore.sources.kaldi_folder import beside
from featstore.sources.references import References
from featstore.storage.location import Location, Options
from featstore.store.members import is_store
from featstore.versions import Version
from featstore.writer import Writer

One = TypeVar("One")

_MEASURED_FILES, _MEASURING_SECONDS = 2000, 30
_ENCODED, _ENCODED_SECONDS = 40, 30.0

WHISPER_TICK_POWER = -8  # Its logarithms are to base 10 and divided by 4, so 9 times smaller.
_CLASH_ADVICE = 'Rename the files, or give them ids in a wav.scp, or as "id" in a NeMo manifest.'
_SUPERVISIONS = "its supervisions, such as text and speakers. Keep this file for them."


@dataclass
class Estimate:
    """What a dry run expects of a job."""

    total: int = 0  # utterances
    hours: float = 0.0
    hours_are_estimated: bool = False  # from some of the files, where no list gives lengths
    values: int = 0
    stored_bytes: int = 0
    failed: list[Failure] = field(default_factory=list)  # in the lists, and the files looked at
    left_out: list[Failure] = field(default_factory=list)


def _estimate(job: Iterable[Utterance], filterbank: Filterbank, choice: dict[str, Any]) -> Estimate:
    """Estimates a job from some of its files. It lists the utterances twice."""
    found, seconds, unmeasured = Estimate(), 0.0, 0

    def without_lengths() -> Iterator[list[Utterance]]:
        nonlocal seconds, unmeasured
        for utterances in (list(group) for _, group in groupby(job, _file_of)):
            found.total += len(utterances)
            if refusal := utterances[0].recording.refusal:
                found.failed += [Failure(one.id, refusal) for one in utterances]
                continue
            seconds += sum((one.duration or 0) / one.speed for one in utterances)
            if open_ended := [one for one in utterances if one.duration is None]:
                unmeasured += 1
                yield open_ended

    sampled = _sample(without_lengths(), _MEASURED_FILES)
    lengths = [_seconds(group, filterbank, found) for group in sampled]
    seconds += sum(lengths) * unmeasured / max(len(lengths), 1)
    found.hours, found.hours_are_estimated = seconds / 3600, len(lengths) < unmeasured
    usable = (one for one in job if not one.recording.refusal)
    frames, values, size = _encode(_sample(usable, _ENCODED), filterbank, choice, found)
    scale = seconds / filterbank.attrs["frame_shift"] / max(frames, 1)
    found.values, found.stored_bytes = round(values * scale), round(size * scale)
    return found


def _sample(stream: Iterable[One], size: int) -> Iterator[One]:
    """Yields a random sample, the same in every run, until the time for measuring is used up."""
    draw = random.Random(0).random
    sample = heapq.nsmallest(size, stream, key=lambda _: draw())
    end = time.monotonic() + _MEASURING_SECONDS
    return takewhile(lambda _: time.monotonic() < end, sample)


def _seconds(utterances: list[Utterance], filterbank: Filterbank, found: Estimate) -> float:
    nothing = utterances[0]._replace(duration=0.0)
    try:
        with closing(Computing(filterbank, [nothing])) as computing:
            length = computing.seconds(nothing)
    except FeatstoreError as error:
        for one in utterances:
            _note_failure(found, one, error)
        return 0.0
    return sum(max(length - one.start, 0) / one.speed for one in utterances)


def _encode(
    examples: Iterable[Utterance], filterbank: Filterbank, choice: dict[str, Any], found: Estimate
) -> tuple[int, int, int]:
    """Writes the start of each example to an archive. Returns its frames, values and bytes."""
    frames = values = labels = 0
    with tempfile.TemporaryDirectory() as folder, collecting_warnings():
        with Writer(os.path.join(folder, "examples"), **choice) as writer:
            for one in examples:
                start = one
                if one.duration is None or one.duration > _ENCODED_SECONDS:
                    start = one._replace(duration=_ENCODED_SECONDS, overshoot=np.inf)
                try:
                    with closing(Computing(filterbank, [start])) as computing:
                        array = np.vstack(list(computing.features(start)))
                except FeatstoreError as error:
                    _note_failure(found, one, error)
                    continue
                writer.write(one.id, array)
                frames, values = frames + len(array), values + array.size
                labels += sum(len(text.encode()) for _, text in one.labels)
        return frames, values, os.path.getsize(writer.path) + labels


def _note_failure(found: Estimate, utterance: Utterance, error: FeatstoreError) -> None:
    listed = found.left_out if _is_excused(utterance, error) else found.failed
    if all(known.id != utterance.id for known in listed):
        listed.append(Failure.of(utterance.id, error))


class AudioExtraction(Work):
    """Computes and stores features. A task is the utterances of one file."""

    def __init__(self, filterbank: Filterbank, settings: Settings) -> None:
        self.filterbank, self.settings = filterbank, settings

    def load(self) -> None:
        for module in ("soundfile", "scipy.fft", "soxr"):
            require(module, "audio")

    def shard_id(self, id: str, source: Utterance) -> str:
        return source.recording.id

    def version_of(self, source: Utterance) -> Version:
        """Text is given as bytes, unless it may name a file."""
        recording, audio = source.recording, list[Any]()
        if recording.location and recording.location.is_local:
            audio = [Path(recording.location.path)]
        elif recording.command:
            audio = _words_of(recording.command)
        elif recording.refusal:  # Nothing is known about it, and it cannot be computed.
            return Version(object(), is_source=True)
        cut = recording.channel, source.start, source.duration, source.speed
        return Version((audio, cut, repr(source.labels).encode()), is_source=True)

    def tasks(self, items: Iterator[Item]) -> Iterator[Task]:
        by_file = groupby(items, lambda item: _file_of(_utterance_of(item)))
        tasks, ahead = tee(list(task) for _, task in by_file)
        fetched = fetch_ahead(_utterance_of(task[0]).recording for task in ahead)
        for recording, task in zip(fetched, tasks, strict=True):
            if recording is not (first := _utterance_of(task[0])).recording:
                task[0] = first.id, first._replace(recording=recording)
            yield task

    def run(self, task: Task, output: JobWriter) -> None:
        utterances: list[Utterance] = [utterance for _, utterance in task]
        with closing(Computing(self.filterbank, utterances, output.spool_folder)) as computing:
            for utterance in utterances:
                try:
                    value: Any = computing.features(utterance)
                    if utterance.labels:
                        value = {"features": value, **dict(utterance.labels)}
                    store_value(utterance.id, value, self.settings, output)
                except ITEM_ERRORS as error:
                    if _is_excused(utterance, error):
                        computing.left_out.append((utterance.origin, "it has no audio track."))
                    else:
                        output.fail([utterance.id], error)
        output.report.left_out += [Failure(*part) for part in computing.left_out]


def _is_excused(utterance: Utterance, error: BaseException) -> bool:
    """Returns whether the error only means that a video in a folder has no sound."""
    return isinstance(error, NoAudioError) and utterance.recording.is_optional


class AudioJob:
    """A job over audio files. Making one reads the lists and checks the ids, and writes nothing."""

    def __init__(
        self,
        sources: Sequence[str],
        filterbank: Filterbank,
        segments: str | None = None,
        speeds: Sequence[float] = (1.0,),
        tick_power: int | None = None,
        codec: str = "auto",
        relative_error: float | None = None,
        chunk_frames: int | None = None,
        map_prefix: Mapping[str, str] | None = None,
        storage_options: Options = None,
        is_channel_chosen: bool = True,
        run_pipes: bool = False,
    ) -> None:
        if run_pipes:
            find_shell()
        if codec == "auto" and relative_error is None:
            codec = "lilcom"  # It keeps all sound features, and stores record it under this name.
        # Our own features are logarithms, so a fixed step suits even the steady bins of a tone.
        own_step = WHISPER_TICK_POWER if filterbank.features == "whisper" else SPEECH_TICK_POWER
        if tick_power is None and relative_error is None:
            tick_power = own_step
        is_coarser = tick_power is not None and tick_power > own_step
        self._choice: dict[str, Any] = {
            "codec": codec,
            "tick_power": tick_power,
            "chunk_frames": chunk_frames,
            "relative_error": relative_error,
        }
        self._work = AudioExtraction(filterbank, Settings(**self._choice, tests_step=is_coarser))
        self._work.load()
        self._corpus = Corpus(
            [Location(source, storage_options) for source in sources],
            filterbank.chosen_channel if is_channel_chosen else Unchosen(0),
            References(map_prefix, storage_options),
            None if segments is None else Location(segments, storage_options),
        )
        self._speeds, self._options, self._runs_pipes = speeds, storage_options, run_pipes
        if self._corpus.labels:
            fields = {"features": self._choice}
            self._work.settings = Settings("lossless", fields=fields, tests_step=is_coarser)
        self._total = refuse_clashes(lambda: ((u.id, u.origin) for u in self), _CLASH_ADVICE)
        self._left_out = [Failure(*part) for part in self._corpus.left_out]
        self._warn_of_lists()

    def __iter__(self) -> Iterator[Utterance]:
        listed = map(Utterance.allowing_pipes, self._corpus) if self._runs_pipes else self._corpus
        return (found.at_speed(speed) for found in listed for speed in self._speeds)

    def run(self, dest: str, shard: str | None = None, **execution: Any) -> Report:
        """Runs the job. `execution` holds further arguments of `Job`."""
        store = Location(dest, self._options)
        if self._corpus.folders_with_audio and is_store(store):
            self._refuse_store_of_files(store)
        work, share = self._work, Shard.of(shard)
        terms = Terms(work.filterbank.attrs | work.settings.recorded())
        report = Report(total=self._total // share.total, left_out=list(self._left_out))
        job = Job(store, terms, work, report, shard=share, give_up_after=GIVE_UP_AFTER, **execution)
        if job.prune and (unlisted := next((one for one in self if one.refusal), None)):
            raise UsageError(f"--prune needs to see all the sources. {unlisted.refusal}")
        job.run((utterance.id, utterance) for utterance in self)
        known = report.left_out[: len(self._left_out)]
        silent = report.left_out[len(self._left_out) :]
        if not (report.written or report.skipped or report.failed) and len(silent) == self._total:
            # Videos without sound were all that there was.
            report.failed, report.left_out = silent, known
        return report

    def estimate(self) -> Estimate:
        found = _estimate(self, self._work.filterbank, self._choice)
        found.left_out += self._left_out
        return found

    def _refuse_store_of_files(self, store: Location) -> None:
        """Refuses a store that holds a data folder's audio by file, as release 2 extracted it."""
        try:
            history = History.of(store)
        except FeatstoreError:
            return  # The job reports or repairs a store that does not open.
        if {field.name for field in history.fields or ()} & set(self._corpus.labels):
            return  # Only the data folder can have given those.
        same_ids = IdSet()  # They mean the same in both.
        for utterance in () if self._corpus.labels else self:
            same_ids.add(utterance.id)
        for folder in self._corpus.folders_with_audio:
            for file in filter(None, (recording.location for recording in folder.files())):
                stem = os.path.splitext(file.basename)[0]
                if stem not in same_ids and history.is_finished(stem):
                    raise UsageError(
                        f"{store}: it holds {file} as the plain array {quoted(stem)}, so it was "
                        f"started without {folder.location}. To finish it, name the audio files "
                        "with a glob. For what the wav.scp lists, choose another destination."
                    )

    def _warn_of_lists(self) -> None:
        for listed in self._corpus.lists:
            is_scp = isinstance(listed, RecordingList) and listed.kind == "scp"
            if next(listed.utterances(), None) is None:
                log.warning("Warning: %s names no recording.", listed.location)
            elif isinstance(listed, RecordingList) and listed.has_supervisions:
                self._left_out.append(Failure(str(listed.location), _SUPERVISIONS))
            elif is_scp and (segments := beside(listed.location, "segments")):
                cause = (
                    f"it is not applied, so each recording of {listed.location} is stored whole. "
                    f"To cut them, add --segments {segments}, or give the folder."
                )
                self._left_out.append(Failure(str(segments), cause))
                warn(f"{segments}: {cause}")


def _file_of(utterance: Utterance) -> object:
    recording = utterance.recording
    return recording.id, recording.location, recording.command, recording.refusal


def _utterance_of(item: Item) -> Utterance:
    utterance: Utterance = item[1].source if isinstance(item[1], Unread) else item[1]
    return utterance


def _words_of(command: str) -> list[str | bytes]:
    """Returns a command's words. Its programs count by name, and other files by their content."""
    try:
        words = shlex.split(command)
    except ValueError:
        words = command.split()
    return [
        os.fsencode(os.path.basename(word)) if before == "|" else word
        for before, word in pairwise(["|", *words])
    ]
