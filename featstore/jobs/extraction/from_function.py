"""`featstore.extract`: runs a function over items and stores its results."""

import hashlib
import os
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from ctypes import c_uint32
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from featstore.arguments import as_integer
from featstore.encoding.settings import Settings
from featstore.errors import UsageError, warn
from featstore.inputs import as_batch
from featstore.jobs.claim import Shard, Terms
from featstore.jobs.extraction.results import Results, rows_of
from featstore.jobs.job import Job
from featstore.jobs.output import DEFAULT_ARCHIVE_BYTES, ITEM_ERRORS, JobWriter
from featstore.jobs.report import JobProgress, Report
from featstore.jobs.worker import Item, Task, Work
from featstore.native import kernel
from featstore.runs import retry_in_parts, singles
from featstore.storage.location import Location, Options, PathLike
from featstore.types import Codec, FieldSettings
from featstore.versions import SharedParts, Version

# Where the 624 words of the Mersenne Twister lie in the state of torch's CPU generator, after its
# seed and two counters. NumPy's state starts with them, and they are followed by its position.
_TWISTER_WORDS = 624
_NumpyState = c_uint32 * (_TWISTER_WORDS + 1)
_TORCH_BYTES = slice(24, 24 + 8 * _TWISTER_WORDS)
_NUMPY: Any = np.random  # Its type stubs leave out the functions that swap its generator.

GIVE_UP_AFTER = 50


class ItemSeeds:
    """Derives the global random states of Python, NumPy and torch from the caller's and an id.

    Forked workers would otherwise all continue from the parent's state, and draw the same numbers.
    Each library's state depends only on the caller's state of the same library, so seeding the one
    that a function uses repeats a run. Making this object draws one number from each, so
    that the next extraction gets other states. It does not import torch.
    """

    def __init__(self) -> None:
        self._caller = os.getpid()
        self._python = _derive_bytes(repr(random.getstate()).encode())
        with np.printoptions(threshold=sys.maxsize):
            self._numpy = _derive_bytes(repr(np.random.get_state(legacy=False)).encode())
        states = [generator.get_state().numpy().tobytes() for generator in _torch_generators()]
        self._torch = _derive_bytes(states[0] if states else self._numpy + self._python)
        self._twister = np.random.MT19937(0)
        self._without_spare: bytes | bool = False
        random.getrandbits(62)
        np.random.randint(2**62, dtype=np.int64)
        if states:
            sys.modules["torch"].randint(2**62, (), device="cpu")

    def seed(self, ids: list[str]) -> None:
        """Seeds the global generators for one call of the function, on one item or a batch."""
        name = repr(ids).encode()
        random.seed(int.from_bytes(_derive_bytes(b"python" + self._python + name), "little"))
        # `np.random.seed` would take as long as writing a small array.
        state = _memory_of(self._twister)
        kernel.native.fill_random(state, _derive_bytes(b"numpy" + self._numpy + name))
        state[_TWISTER_WORDS] = _TWISTER_WORDS
        _NUMPY.set_bit_generator(self._twister)
        for one in _torch_generators():
            _seed_torch(one, _derive_bytes(b"torch" + self._torch + name))

    def keeping_callers_states(self, run: Callable[..., None], *arguments: Any) -> None:
        """Calls `run`, and then restores the states if this is the caller's own process."""
        if os.getpid() != self._caller:
            return run(*arguments)
        python_state, numpy_generator = random.getstate(), _NUMPY.get_bit_generator()
        numpy_state = self._state_with_spare_normal(numpy_generator)
        torch_states = [(generator, generator.get_state()) for generator in _torch_generators()]
        try:
            run(*arguments)
        finally:
            random.setstate(python_state)
            _NUMPY.set_bit_generator(numpy_generator)
            if numpy_state:
                np.random.set_state(numpy_state)
            for generator, state in torch_states:
                generator.set_state(state)

    def _state_with_spare_normal(self, generator: np.random.BitGenerator) -> Any:
        """Returns NumPy's state if it holds a normal value, which a change of generator drops.

        Asking is slow, so it does not ask again until the caller has drawn.
        """
        memory = isinstance(generator, np.random.MT19937) and bytes(_memory_of(generator))
        if memory and memory == self._without_spare:
            return None
        state = np.random.get_state(legacy=False)
        self._without_spare = not state["has_gauss"] and memory
        return state if state["has_gauss"] else None


def _memory_of(twister: np.random.MT19937) -> Any:
    return _NumpyState.from_address(twister.ctypes.state_address)


def _derive_bytes(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()


def _torch_generators() -> list[Any]:
    """Returns the CPU's generator, and each GPU's once CUDA is in use. Empty without torch."""
    torch = sys.modules.get("torch")
    return [torch.default_generator, *torch.cuda.default_generators] if torch else []


def _seed_torch(generator: Any, key: bytes) -> None:
    generator.manual_seed(int.from_bytes(key[:8], "little") >> 1)
    if generator is sys.modules["torch"].default_generator:
        # It uses only 32 bits of a seed, so about 200 of a million items would share their draws.
        state = generator.get_state()
        kernel.native.fill_random(state.numpy()[_TORCH_BYTES], key)
        generator.set_state(state)


@dataclass
class Extraction(Work):
    """Calls the user's function for each task, and stores its results."""

    fn: Callable[..., Any]
    settings: Settings
    batch_size: int | None
    model: Callable[[], Any] | None
    setup: Callable[[], Any] | None
    version: Callable[[Any], object] | None
    shared: SharedParts
    chooses_ids = True

    def __post_init__(self) -> None:
        self._results, self._seeds = Results(self.settings), ItemSeeds()
        self._model: list[Any] = []
        self._arguments: list[Any] = []

    def version_of(self, source: Any) -> Version:
        value = source if self.version is None else self.version(source)
        return Version(value, True, is_strict=self.version is not None, shared=self.shared)

    def tasks(self, items: Iterator[Item]) -> Iterator[Task]:
        while task := list(islice(items, self.batch_size or 1)):
            yield task

    def load(self) -> None:
        if self.model and not self._model:
            self._model = [self.model()]

    def start(self) -> None:
        if not self._arguments:  # With `jobs=0`, a run that replaces values starts twice.
            self._arguments = [*self._model, self.setup()] if self.setup else self._model

    def run(self, task: Task, output: JobWriter) -> None:
        self._seeds.keeping_callers_states(self._run, task, output)

    def held(self) -> Sequence[str]:
        return self._results.held()

    def flush(self, output: JobWriter, is_last: bool) -> None:
        self._results.write_gathered(output)
        self._results.write_what_is_due(output, is_last)

    def _run(self, task: Task, output: JobWriter) -> None:
        call = partial(self._call, output)
        for items, results in retry_in_parts(call, task, singles, ITEM_ERRORS):
            if isinstance(results, BaseException):
                output.fail([items[0][0]], results)
            else:
                for id, result in results:
                    self._results.store(id, result, output)
        self._results.write_what_is_due(output)

    def _call(self, output: JobWriter, task: Task) -> list[tuple[str, Any]]:
        """Calls the function, and returns the results that were not gathered for a pack."""
        self._seeds.seed(ids := [id for id, _ in task])
        if self.batch_size is None:
            return [(ids[0], self.fn(task[0][1], *self._arguments))]
        batch = as_batch(self.fn([source for _, source in task], *self._arguments))
        if self._results.gather(ids, batch, output):
            return []
        return list(zip(ids, rows_of(batch, len(task)), strict=True))


def extract(
    items: Iterable[tuple[str, Any]],
    fn: Callable[..., Any],
    dest: PathLike,
    jobs: int = 1,
    *,
    attrs: Mapping[str, Any] | None = None,
    codec: Codec = "auto",
    tick_power: int | None = None,
    relative_error: float | None = None,
    chunk_frames: int | None = None,
    time_axis: int = 0,
    fields: FieldSettings | None = None,
    batch_size: int | None = None,
    model: Callable[[], Any] | None = None,
    setup: Callable[[], Any] | None = None,
    timeout: float | None = None,
    give_up_after: int | None = GIVE_UP_AFTER,
    shard: tuple[int, int] | str | None = None,
    archive_bytes: int = DEFAULT_ARCHIVE_BYTES,
    ray: str | None = None,
    replace: bool = False,
    version: Callable[[Any], object] | None = None,
    sync: bool = False,
    prune: bool = False,
    storage_options: Options = None,
    progress: JobProgress = None,
) -> Report:
    """Stores `fn(source)` under `id` for each `(id, source)` that `dest` does not hold yet.

    `fn` runs in `jobs` forked workers, or in this process if `jobs` is 0. It returns an array or
    a dict of fields, or yields an array in pieces. For other ids than the source's, it returns or
    yields `Output`s. With `batch_size`, it takes a list of sources and returns as many results, or
    a dict of columns. Small results of one shape are then packed, unless they are lilcom records.
    `model()` runs once on each machine and `setup()` once in each worker; their results, where
    given, are `fn`'s further arguments, in that order. `attrs` are settings of your own, which the
    store records and a rerun must repeat. A failed item is logged and listed in the report.
    `codec`, `tick_power`, `relative_error`, `chunk_frames` and `fields` are those of `Writer`.
    With `replace`, every item is computed, and takes the place of any that has its id.

    The store records a version of each source: a file's content, a plain value's hash, or those of
    `version(source)`. A rerun fails an item whose source has changed, or with `sync` computes it
    again. The report counts the stored ids that no source gave, and `prune` removes them.
    """
    if not callable(fn):
        raise UsageError("fn must be a function from a source to an array.")
    if not (version is None or callable(version)):
        raise UsageError("version must be a function from a source to its version.")
    size = None if batch_size is None else as_integer("batch_size", batch_size, 1)
    settings = Settings(
        codec, tick_power, chunk_frames, relative_error, time_axis=time_axis, fields=fields
    )
    if fields:
        settings.check_for_samples()
    # An iterator may refill a buffer between two sources, but a list or a dict holds them already.
    is_complete = type(items) in (list, tuple, dict, type({}.items()))
    shared = SharedParts(None if is_complete else size or 1)
    work = Extraction(fn, settings, size, model, setup, version, shared)
    if clash := set(attrs or ()) & set(settings.recorded()):
        raise UsageError(f"{clash.pop()!r} is an argument of extract, so it cannot be in attrs.")
    store, share = Location(dest, storage_options), Shard.of(shard)
    report = Report(total=len(items) // share.total if isinstance(items, Sized) else None)
    job = Job(
        store,
        Terms({**(attrs or {}), **settings.recorded()}),
        work,
        report,
        jobs=jobs,
        archive_bytes=archive_bytes,
        timeout=timeout,
        shard=share,
        give_up_after=give_up_after,
        ray=ray,
        progress=progress,
        replace=replace,
        sync=sync,
        prune=prune,
    )
    job.run(items.items() if isinstance(items, Mapping) else items)
    met = report.written + report.skipped + report.no_output + report.other_shards
    if not (met or report.failed):
        warn(f"{store}: there were no items to extract. An iterator can be used only once.")
    return report
