"""Turns the options of `store.batches`, `store.frame_batches` and the torch loaders into epochs."""

import weakref
from collections.abc import Mapping
from dataclasses import fields
from numbers import Real
from typing import Any

from featstore.errors import UnsupportedError, UsageError
from featstore.loading.following import FollowedProgress
from featstore.loading.frame_order import FrameOptions
from featstore.loading.progress import Omitted
from featstore.loading.schedule import ForeignSchedule, Schedule
from featstore.sampler import BatchSampler, schedule_of
from featstore.store.batches import BatchReader
from featstore.store.frames import StoreFrames
from featstore.store.samples import Samples

_OPTIONS = (
    "batch_size", "max_frames", "shuffle", "bucketing", "groups", "weights", "drop_last", "rank",
    "world_size", "equal_ranks",
)  # fmt: skip

# For each open store, the progress of the latest loader that each call has made.
_latest: "weakref.WeakKeyDictionary[object, dict[object, FollowedProgress]]"
_latest = weakref.WeakKeyDictionary()


def schedule_among(
    arguments: Mapping[str, Any], samples: Samples, reader: BatchReader, is_unshuffled: bool = False
) -> Schedule | ForeignSchedule:
    """Returns the schedule of the sampler in a public function's `locals()`, or of the options."""
    options = {name: arguments[name] for name in _OPTIONS if arguments[name] is not None}
    if (given := arguments["sampler"]) is not None:
        if not hasattr(given, "__iter__") and not hasattr(given, "__getitem__"):
            raise UnsupportedError(
                f"a sampler yields lists of positions. Use batch_size={given!r}."
            )
        if options:
            raise UsageError(
                f"the loader takes no {min(options)} beside a sampler, since the sampler chooses "
                "the batches. Give it to the sampler, or leave the sampler out."
            )
        return schedule_of(given, is_unshuffled)
    if not options.keys() & {"batch_size", "max_frames"}:
        raise UsageError("give batch_size, max_frames or a sampler.")
    options |= {"seed": reader.seed or 0, "padded": reader.is_padded}
    schedule = schedule_of(BatchSampler(reader.lengths, **options))
    if isinstance(schedule, Schedule) and schedule.shuffle and reader.seed is None:
        _continue_earlier_call(schedule.progress, arguments, samples)
    return schedule


def frames_among(
    arguments: Mapping[str, Any], samples: Samples
) -> tuple[StoreFrames, FrameOptions, FollowedProgress]:
    """Returns what frame batches are made of, given a public function's `locals()`."""
    given = {one.name: arguments[one.name] for one in fields(FrameOptions) if one.name in arguments}
    options = FrameOptions(**given, has_world_size=not isinstance(given["world_size"], Omitted))
    frames = StoreFrames(samples, arguments["fields"], arguments["dtype"])
    progress = FollowedProgress()
    progress.move(options.epoch, options.start_batch)
    progress.is_chosen = bool(options.epoch or options.start_batch)
    if all(isinstance(given[name], Omitted) for name in ("seed", "epoch", "start_batch")):
        _continue_earlier_call(progress, arguments, samples)
    return frames, options, progress


def _continue_earlier_call(
    progress: FollowedProgress, arguments: Mapping[str, Any], samples: Samples
) -> None:
    """Starts with the epoch after that of the same call before, since loops make loaders anew."""
    call = len(samples), *samples.fields, *map(_gist, arguments.values())
    latest = _latest.setdefault(samples.first.catalog, {})
    if earlier := latest.get(call):
        progress.continue_from(earlier)
    latest[call] = progress


def _gist(argument: object) -> object:
    """Returns a hashable summary of an argument, by which a repeated call is recognised."""
    if isinstance(argument, dict):
        return tuple((name, _gist(value)) for name, value in argument.items())
    if isinstance(argument, list | tuple) and all(isinstance(one, str) for one in argument[:1]):
        return tuple(map(str, argument[:8]))
    return str(argument) if isinstance(argument, Real | str) else type(argument)
