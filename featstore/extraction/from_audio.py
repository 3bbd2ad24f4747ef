"""The work behind `featstore extract`: audio files to features."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import chain, islice
from typing import Any

import numpy as np

from featstore.codecs.encoding import DEFAULT_TICK_POWER, Encoding
from featstore.errors import CorruptError, FeatstoreError, FeatstoreWarning
from featstore.external.pointers import refuse_pointer
from featstore.external.references import References
from featstore.extraction.audio.discovery import Recordings
from featstore.extraction.audio.downloads import Downloaded, fetch_ahead
from featstore.extraction.audio.features import Features
from featstore.extraction.audio.ffmpeg import NoAudioError
from featstore.extraction.audio.file import AudioFile
from featstore.extraction.audio.recording import Recording
from featstore.extraction.audio.samples import read_samples
from featstore.extraction.from_function import GIVE_UP_AFTER
from featstore.extraction.storing import Storing
from featstore.extras import require
from featstore.format.layout import Array
from featstore.jobs.clashes import refuse_clashes
from featstore.jobs.job import Job
from featstore.jobs.output import JobWriter
from featstore.jobs.report import Failure, Report, log
from featstore.jobs.shard import Shard
from featstore.jobs.worker import Item, Task, Work, costing_only
from featstore.storage.access import backend_of, open_source
from featstore.storage.changes import FileVersion, blaming_changes
from featstore.storage.location import Location, Options

_CLASH_ADVICE = "Rename the files, or give them ids in a wav.scp."
_JOINED_PIECES = 8  # About two minutes. A longer recording is stored in pieces.
_BUFFER_BYTES = 2**16


class AudioExtraction(Work):
    def __init__(self, features: Features, encoding: Encoding) -> None:
        self.features, self.storing = features, Storing(encoding)

    def load(self) -> None:
        for module in ("soundfile", "scipy.fft", "soxr"):
            require(module, "audio")

    def tasks(self, items: Iterator[Item]) -> Iterator[Task]:
        return ([(found.id, found)] for found in fetch_ahead(source for _, source in items))

    def run(self, task: Task, output: JobWriter) -> None:
        for id, recording in task:
            parts: list[str] = []
            with costing_only(id, output):
                try:
                    self.storing.store(id, compute(self.features, recording, parts.extend), output)
                except NoAudioError:
                    if not recording.is_optional:
                        raise
                    parts = ["it has no audio track"]
                output.report.left_out += [Failure(str(recording.location), f"{p}.") for p in parts]


def extract_audio(
    sources: Sequence[str],
    dest: str,
    features: Features,
    channel: int | None = 0,
    tick_power: int = DEFAULT_TICK_POWER,
    shard: str | None = None,
    map_prefix: Mapping[str, str] | None = None,
    storage_options: Options = None,
    codec: str = "auto",
    relative_error: float | None = None,
    chunk_frames: int | None = None,
    **execution: Any,
) -> Report:
    """`channel` None takes the mean of all channels. `execution` holds fields of `Job`."""
    if codec == "auto" and relative_error is None:
        codec = "lilcom"  # It keeps all sound features, and stores record it under this name.
    work = AudioExtraction(features, Encoding(codec, tick_power, chunk_frames, relative_error))
    work.load()
    attrs = features.settings() | {"channel": "mean" if channel is None else channel}
    job = Job(
        Location(dest, storage_options),
        attrs | work.storing.settings(),
        shard=Shard.of(shard),
        give_up_after=GIVE_UP_AFTER,
        **execution,
    )
    locations = [Location(s, storage_options) for s in sources]
    found = Recordings(locations, channel, References(map_prefix, storage_options))
    total = refuse_clashes(lambda: ((r.id, r.origin) for r in found), _CLASH_ADVICE)
    report = Report(total=total // job.shard.total)
    report.left_out += [Failure(*file) for file in found.left_out]
    _warn_of_lists(found, report)
    known = len(report.left_out)
    job.run(work, ((recording.id, recording) for recording in found), report)
    if not (report.written or report.skipped) and len(report.left_out) - known == total:
        # Videos without sound were all that there was.
        report.failed, report.left_out = report.left_out[known:], report.left_out[:known]
    return report


def _warn_of_lists(found: Recordings, report: Report) -> None:
    for listed in found.lists:
        location = listed.version.location
        if next(listed.recordings(), None) is None:
            log.warning("Warning: %s names no recording.", location)
        elif segments := listed.segments():
            cause = f"it is not applied, so each recording of {location} is stored whole."
            report.left_out.append(Failure(str(segments), cause))
            warnings.warn(f"{segments}: {cause}", FeatstoreWarning, stacklevel=3)


def compute(
    features: Features, recording: Recording, leave_out: Callable[[list[str]], None] | None = None
) -> Array | Iterator[Array]:
    """`leave_out` is told at the end which parts of the file were not used."""
    pieces = _pieces(features, recording, leave_out)
    start = list(islice(pieces, _JOINED_PIECES))
    if not start:
        raise CorruptError(f"{recording.origin}: the audio is empty, or shorter than half a frame.")
    return np.concatenate(start) if len(start) < _JOINED_PIECES else chain(start, pieces)


def _pieces(
    features: Features, recording: Recording, leave_out: Callable[[list[str]], None] | None
) -> Iterator[Array]:
    location = recording.location
    if location is None:
        raise FeatstoreError(recording.refusal)
    is_copy = not backend_of(location).has_cheap_requests
    source = Downloaded(location, recording.data) if is_copy else open_source(location)
    with closing(source):
        versions = [] if is_copy else [FileVersion.of(source)]
        with blaming_changes(versions):
            refuse_pointer(source)
            file = AudioFile(source, _BUFFER_BYTES)
            samples = read_samples(file, features.sample_rate, recording.channel)
            for piece in features.compute(samples):
                if not np.isfinite(piece).all():  # A lossless record would keep it without a word.
                    raise CorruptError(f"{recording.origin}: its samples give NaN or inf.")
                yield piece
        for version in versions:
            version.check()
    if leave_out:
        leave_out(file.left_out)
