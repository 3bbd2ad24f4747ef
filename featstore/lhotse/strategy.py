"""An input strategy that reads a batch of cuts with one call."""

import math
from contextlib import suppress
from typing import Any, NamedTuple

import lhotse
import numpy as np
import torch
from lhotse.dataset import PrecomputedFeatures
from lhotse.utils import LOG_EPSILON, compute_num_frames, fastcopy

from featstore.errors import UsageError
from featstore.lhotse.readers import (
    LILCOM_TYPES,
    FeatstoreReader,
    reader_options,
    use_featstore_readers,
)
from featstore.reader import read_batch
from featstore.storage.handles import HandleCache
from featstore.storage.location import Options


class BatchedFeatures(PrecomputedFeatures):  # type: ignore[misc]
    """Takes the place of `PrecomputedFeatures`: equal tensors, from one `read_batch`.

    Mixed cuts, padding on the left and other storage types go by Lhotse's own path, in which
    archives are still read by featstore, with their checksums.
    """

    def __init__(
        self,
        *args: Any,
        threads: int = 1,
        handles: HandleCache | None = None,
        storage_options: Options = None,
        **options: Any,
    ) -> None:
        super().__init__(*args, **options)
        given = {"handles": handles, "storage_options": storage_options}
        self._options = {"threads": threads} | {k: v for k, v in given.items() if v is not None}

    def __call__(self, cuts: Any, pad_direction: str | None = "right") -> tuple[Any, Any]:
        members = list(cuts)
        plans = [_plan(cut) if pad_direction == "right" else None for cut in members]
        if any(plans) and all(cut.has_features for cut in members):
            # Arrays that no batch can hold, such as complex ones or those of several widths.
            with suppress(UsageError):
                return self._collate(members, plans)
        checked = lhotse.CutSet.from_cuts(map(_checked, members))
        return super().__call__(checked, pad_direction)  # type: ignore[no-any-return]

    def _collate(self, cuts: list[Any], plans: list["_Plan | None"]) -> tuple[Any, Any]:
        # A cut that Lhotse must load takes an empty slice, which keeps its row free.
        empty = next(filter(None, plans))._replace(start=0, stop=0)
        items, starts, stops, _, _ = zip(*(plan or empty for plan in plans), strict=True)
        options: dict[str, Any] = reader_options | self._options
        batch, found = read_batch(items, starts, stops, LOG_EPSILON, dtype=np.float32, **options)
        lengths = [cut.num_frames for cut in cuts]
        shape = len(cuts), max(lengths), cuts[0].num_features
        if batch.shape[2:] != shape[2:]:
            raise UsageError("the arrays' frames are not those of the manifest.")
        if batch.shape != shape:
            short, batch = batch, np.full(shape, LOG_EPSILON, np.float32)
            for row, values, count in zip(batch, short, found, strict=True):
                row[:count] = values[:count]

        for row, cut, plan, count in zip(batch, cuts, plans, found.tolist(), strict=True):
            if plan is None or count == 0 or count < plan.frames - 1:
                row[...] = _checked(cut).pad(num_frames=shape[1]).load_features()
                continue
            if count < plan.frames:
                row[count] = row[count - 1]  # Lhotse repeats the last frame if one is missing.
            if plan.pad_value != LOG_EPSILON:
                row[plan.frames :] = plan.pad_value
        return torch.from_numpy(batch), torch.tensor(lengths, dtype=torch.int32)

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return self.__dict__, reader_options

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
        """A spawned worker reads as the process that made this does."""
        self.__dict__.update(state[0])
        if state[1]:
            use_featstore_readers(**state[1])


def _checked(cut: Any) -> Any:
    """A copy that Lhotse loads through our reader, since its own would not notice damage."""
    if isinstance(cut, lhotse.cut.MixedCut):
        return fastcopy(cut, tracks=[fastcopy(t, cut=_checked(t.cut)) for t in cut.tracks])
    features = getattr(cut, "features", None)
    if features is None or features.storage_type not in LILCOM_TYPES:
        return cut
    return fastcopy(cut, features=fastcopy(features, storage_type=FeatstoreReader.name))


class _Plan(NamedTuple):
    item: tuple[str, str]
    start: int
    stop: int
    frames: int  # that the manifest promises
    pad_value: float


def _plan(cut: Any) -> _Plan | None:
    """What Lhotse would read for a whole, truncated or right-padded cut. None for any other."""
    pad_value = LOG_EPSILON
    if type(cut) is lhotse.cut.MixedCut:
        first, *rest = cut.tracks
        if (
            not rest
            or first.snr is not None
            or cut.transforms
            or any(getattr(track, "mute", False) for track in cut.tracks)
            or any(type(track.cut) is not lhotse.cut.PaddingCut for track in rest)
        ):
            return None
        cut, pad_value = first.cut, rest[0].cut.feat_value
    features = cut.features if type(cut) is lhotse.MonoCut else None
    if features is None or features.storage_type not in (*LILCOM_TYPES, FeatstoreReader.name):
        return None
    if cut.start < features.start - 1e-3:
        return None  # Lhotse has an error for this.
    grid = features.frame_shift, features.sampling_rate
    is_at_start = math.isclose(cut.start, features.start)
    start = 0 if is_at_start else compute_num_frames(cut.start - features.start, *grid)
    asked, frames = compute_num_frames(cut.duration, *grid), cut.num_frames
    if start < 0 or asked > frames + 1:
        return None
    item = features.storage_path, features.storage_key
    return _Plan(item, start, start + min(asked, frames), frames, pad_value)
