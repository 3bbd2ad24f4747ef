"""The work behind `featstore extract`: audio files to features."""

import io
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain, islice
from typing import IO, Any

import numpy as np

from featstore.audio.downloads import fetch_ahead
from featstore.audio.features import Features
from featstore.audio.recordings import Recording, find_recordings
from featstore.audio.samples import read_samples
from featstore.codecs.encoding import DEFAULT_TICK_POWER, Encoding
from featstore.errors import CorruptError, FeatstoreError
from featstore.extras import require
from featstore.format.layout import Array
from featstore.jobs.claim import Shard
from featstore.jobs.clashes import refuse_clashes
from featstore.jobs.extract import GIVE_UP_AFTER, Extraction
from featstore.jobs.job import Job
from featstore.jobs.report import Report, log
from featstore.jobs.worker import Item, Task
from featstore.legacy.references import References
from featstore.storage.location import Location, Options
from featstore.storage.source import Cursor, open_source

_CLASH_ADVICE = "Rename the files, or give them ids in a wav.scp."
_JOINED_PIECES = 8  # About two minutes. A longer recording is stored in pieces.


class AudioExtraction(Extraction):
    def __init__(self, features: Features, tick_power: int) -> None:
        super().__init__(partial(compute, features), Encoding("lilcom", tick_power))

    def load(self) -> None:
        for module in ("soundfile", "scipy.fft", "soxr"):
            require(module, "audio")

    def tasks(self, items: Iterator[Item]) -> Iterator[Task]:
        return ([(found.id, found)] for found in fetch_ahead(source for _, source in items))


def extract_audio(
    sources: Sequence[str],
    dest: str,
    features: Features,
    channel: int | None = 0,
    tick_power: int = DEFAULT_TICK_POWER,
    shard: str | None = None,
    map_prefix: Mapping[str, str] | None = None,
    storage_options: Options = None,
    **execution: Any,
) -> Report:
    """`channel` None takes the mean of all channels. `execution` holds fields of `Job`."""
    work = AudioExtraction(features, tick_power)
    work.load()
    attrs = features.settings() | {"channel": "mean" if channel is None else channel}
    job = Job(
        Location(dest, storage_options),
        attrs | work.settings(),
        shard=Shard.of(shard),
        give_up_after=GIVE_UP_AFTER,
        **execution,
    )
    found = partial(
        find_recordings,
        [Location(s, storage_options) for s in sources],
        channel,
        References(map_prefix, storage_options),
    )
    total = refuse_clashes(lambda: ((r.id, r.origin) for r in found()), _CLASH_ADVICE)
    if not total:
        log.warning("The sources name no recording.")
    report = Report(total=total // job.shard.total)
    job.run(work, ((recording.id, recording) for recording in found()), report)
    return report


def compute(features: Features, recording: Recording) -> Array | Iterator[Array]:
    pieces = _pieces(features, recording)
    start = list(islice(pieces, _JOINED_PIECES))
    if not start:
        raise CorruptError(f"{recording.origin}: the audio is empty, or shorter than half a frame.")
    return np.concatenate(start) if len(start) < _JOINED_PIECES else chain(start, pieces)


def _pieces(features: Features, recording: Recording) -> Iterator[Array]:
    location = recording.location
    if location is None:
        raise FeatstoreError(recording.refusal)
    with ExitStack() as stack:
        file = _open(location, recording.data, stack)
        if not file.read(1):
            raise CorruptError(f"{location}: the file is empty.")
        file.seek(0)
        samples = read_samples(file, str(location), features.sample_rate, recording.channel)
        yield from features.compute(samples)


def _open(location: Location, data: bytes | None, stack: ExitStack) -> IO[bytes]:
    if data is not None:
        return io.BytesIO(data)
    if not location.is_remote:
        return io.BufferedReader(Cursor(stack.enter_context(closing(open_source(location)))), 2**18)
    from featstore.storage.remote.objects import download

    file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    download(location, file)
    file.seek(0)
    return file
