"""An input strategy that reads a batch of cuts with one call, and mixes them as Lhotse would."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import lhotse
import numpy as np
import torch
from lhotse.cut import MixedCut, PaddingCut
from lhotse.dataset import PrecomputedFeatures
from lhotse.features.base import get_extractor_type
from lhotse.utils import EPSILON, LOG_EPSILON, compute_num_frames, fastcopy

from featstore.errors import UsageError
from featstore.format.layout import Array
from featstore.lhotse.readers import (
    LILCOM_TYPES,
    FeatstoreReader,
    reader_options,
    use_featstore_readers,
)
from featstore.reader import read_apart, read_batch
from featstore.storage.handles import HandleCache
from featstore.storage.location import CacheOptions, Location, Options, PathLike, through

_LOG_ENERGIES = ("kaldi-fbank", "fbank", "kaldifeat-fbank")  # Others mix by rules of their own.


class LeftToLhotseError(Exception):
    """Only Lhotse's own code can load this cut, or say what is wrong with it."""


class Span(NamedTuple):
    """The frames of a stored array that one cut takes, and what pads them on the right."""

    item: tuple[str, str]
    start: int
    stop: int
    frames: int  # that the manifest promises
    pad_value: float = LOG_EPSILON


class Constant(NamedTuple):
    frames: int
    value: float


class Track(NamedTuple):
    part: Span | Constant
    offset: int  # in frames
    snr: float | None


class Mix(NamedTuple):
    tracks: list[Track]
    reference: Span  # whose energy the ratios refer to
    # The extractor's `compute_energy`. Lhotse 1 sums a track's energy, and Lhotse 2 averages it.
    energy_of: Callable[[Array], float]

    def spans(self) -> list[Span]:
        return [self.reference, *(t.part for t in self.tracks if isinstance(t.part, Span))]


def span_of(cut: Any) -> Span | None:
    """Returns the span of a whole, truncated or right-padded cut in one of our files, or None."""
    pad_value = LOG_EPSILON
    if type(cut) is MixedCut:
        first, *rest = cut.tracks
        if (
            not rest
            or first.snr is not None
            or cut.transforms
            or any(getattr(track, "mute", False) for track in cut.tracks)
            or any(type(track.cut) is not PaddingCut for track in rest)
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
    return Span(item, start, start + min(asked, frames), frames, pad_value)


def mix_of(cut: Any) -> Mix | None:
    """Returns the tracks of a cut of log energies that is mixed, joined or left-padded, or None."""
    if type(cut) is not MixedCut or cut.transforms or cut.tracks[0].snr is not None:
        return None
    marked = (t for t in cut.tracks if getattr(t, "is_snr_reference", False))
    unscaled = (t for t in cut.tracks if type(t.cut) is not PaddingCut and t.snr is None)
    reference = next(marked, None) or next(unscaled, None)
    if reference is None or reference.cut.features_type not in _LOG_ENERGIES:
        return None
    tracks, shift = list[Track](), cut.tracks[0].cut.frame_shift
    for track in cut.tracks:
        part: Span | Constant | None = None
        if type(track.cut) is PaddingCut:
            part = Constant(track.cut.num_frames, track.cut.feat_value)
        elif type(track.cut) is not MixedCut:
            part = span_of(track.cut)
        if part is None or track.offset < 0 or part.frames < 0 or getattr(track, "mute", False):
            return None
        if not tracks:  # Lhotse puts the first at the start, whatever its offset.
            tracks.append(Track(part, 0, None))
        elif part.frames:
            offset = compute_num_frames(track.offset, shift, track.cut.sampling_rate)
            tracks.append(Track(part, offset, track.snr))
    own = span_of(reference.cut)
    energy_of = get_extractor_type(reference.cut.features_type).compute_energy
    return Mix(tracks, own, energy_of) if own and len(tracks) > 1 else None


def fill(row: Array, span: Span, values: Array) -> None:
    """Fills a batch's row from the span's values, which may already lie at the row's start."""
    count = len(values)
    if count == 0 or count < span.frames - 1 or values.shape[1:] != row.shape[1:]:
        raise LeftToLhotseError
    if not np.may_share_memory(row, values):
        row[:count], row[span.frames :] = values, span.pad_value
    elif span.pad_value != LOG_EPSILON:
        row[span.frames :] = span.pad_value
    row[count : span.frames] = values[-1]  # Lhotse repeats the last frame if one is missing.


def mix_into(row: Array, mix: Mix, arrays: dict[Span, Array]) -> None:
    """Adds the tracks' energies into a row, with one `log` for all of them."""
    frames = max(track.offset + track.part.frames for track in mix.tracks)
    if abs(frames - len(row)) > 1:
        raise LeftToLhotseError
    logs = {span: _whole(span, arrays[span], row.shape[1]) for span in set(mix.spans())}
    is_scaled = any(track.snr is not None for track in mix.tracks)
    reference = mix.energy_of(logs[mix.reference]) if is_scaled else 0.0
    total = row[:frames]
    total[...] = 0
    for number, (part, offset, snr) in enumerate(mix.tracks):
        if isinstance(part, Span):
            values = logs[part]
        else:
            values = np.broadcast_to(np.float32(part.value), (part.frames, row.shape[1]))
        own = np.exp(values)
        if snr is not None and reference > 0 and (energy := mix.energy_of(values)) > 0:
            own *= reference * 10 ** (-snr / 10) / energy
        target = total[offset : offset + part.frames]
        target += own[: len(target)]
        if number == 1:  # Lhotse has this floor after each track, and later ones only add.
            np.maximum(total, EPSILON, out=total)
    np.log(total, out=total)
    row[frames:] = total[-1]


def _whole(span: Span, values: Array, bins: int) -> Array:
    """Returns the span's values with as many frames as the manifest promises."""
    if values.dtype != np.float32:  # Lhotse would mix in that dtype.
        raise LeftToLhotseError
    if values.shape != (span.frames, bins):
        fill(whole := np.empty((span.frames, bins), np.float32), span, values)
        return whole
    return values


class BatchedFeatures(PrecomputedFeatures):  # type: ignore[misc]
    """Takes the place of `PrecomputedFeatures`, and reads a batch's arrays with one call.

    Tensors are equal, or within 1e-4 for cuts that are mixed, joined or padded on the left. Other
    storage types go by Lhotse's own path, in which archives are still read by featstore.
    """

    def __init__(
        self,
        *args: Any,
        threads: int = 1,
        handles: HandleCache | None = None,
        storage_options: Options = None,
        cache: PathLike | None = None,
        cache_bytes: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(*args, **options)
        self._threads, self._cache = threads, CacheOptions.of(cache, cache_bytes)
        given = {"handles": handles, "storage_options": storage_options}
        self._given = {name: value for name, value in given.items() if value is not None}

    @property
    def _options(self) -> dict[str, Any]:
        return reader_options | self._given

    def __call__(self, cuts: Any, pad_direction: str | None = "right") -> tuple[Any, Any]:
        members = list(cuts)
        if members and all(cut.has_features for cut in members):
            lengths = [cut.num_frames for cut in members]
            # Arrays that no batch can hold, such as complex ones or those of several widths.
            with suppress(UsageError):
                batch = self._collate(members, max(lengths), pad_direction)
                return torch.from_numpy(batch), torch.tensor(lengths, dtype=torch.int32)
        checked = lhotse.CutSet.from_cuts(map(_checked, members))
        return super().__call__(checked, pad_direction)  # type: ignore[no-any-return]

    def _collate(self, cuts: list[Any], frames: int, direction: str | None) -> Array:
        def padded(cut: Any) -> Any:
            return cut.pad(num_frames=frames, direction=direction)

        plans: list[Span | Mix | None] = []
        for cut in cuts:
            span = span_of(cut) if direction == "right" else None
            plans.append(span or span_of(whole := padded(cut)) or mix_of(whole))
        if not any(plans):
            raise UsageError("no cut is in a file that featstore reads.")
        shape, spans = (len(cuts), frames, cuts[0].num_features), _spans_of(plans)
        if all(isinstance(plan, Span) for plan in plans):
            batch, found = self._read_into_batch(spans, shape)
        else:
            batch, found = np.empty(shape, np.float32), self._read_apart(spans)
        arrays, rest = dict(zip(spans, found, strict=True)), iter(found)
        for row, cut, plan in zip(batch, cuts, plans, strict=True):
            try:
                if isinstance(plan, Span):
                    fill(row, plan, next(rest))
                elif plan:
                    mix_into(row, plan, arrays)
                else:
                    raise LeftToLhotseError
            except LeftToLhotseError:
                row[...] = padded(_checked(cut)).load_features()
        return batch

    def _read_into_batch(
        self, spans: list[Span], shape: tuple[int, int, int]
    ) -> tuple[Array, list[Array]]:
        batch, counts = read_batch(
            *self._ranges(spans),
            LOG_EPSILON,
            dtype=np.float32,
            threads=self._threads,
            **self._options,
        )
        if batch.shape[2:] != shape[2:]:
            raise UsageError("the arrays' frames are not those of the manifest.")
        found = [row[:count] for row, count in zip(batch, counts.tolist(), strict=True)]
        return batch if batch.shape == shape else np.empty(shape, np.float32), found

    def _read_apart(self, spans: list[Span]) -> list[Array]:
        found = read_apart(*self._ranges(spans), **self._options)
        if any(array.dtype.kind == "c" for array in found):
            raise UsageError("no batch holds complex arrays.")
        return found

    def _ranges(self, spans: list[Span]) -> tuple[Any, Any, Any]:
        """Returns the items, their starts and their stops."""
        items, starts, stops, _, _ = zip(*spans, strict=True)
        if self._cache:
            options = self._options.get("storage_options")
            paths = {path for path, _ in items}
            files = {path: through(self._cache, Location(path, options)) for path in paths}
            items = tuple((files[path], key) for path, key in items)
        return items, starts, stops

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return self.__dict__, reader_options

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
        """A spawned worker reads as the process that made this does."""
        self.__dict__.update(state[0])
        if state[1]:
            use_featstore_readers(**state[1])


def _spans_of(plans: list[Span | Mix | None]) -> list[Span]:
    """Returns the cuts that are spans, in order, and then the distinct spans of the mixes."""
    mixed = {span: None for plan in plans if isinstance(plan, Mix) for span in plan.spans()}
    return [*(plan for plan in plans if isinstance(plan, Span)), *mixed]


def _checked(cut: Any) -> Any:
    """Returns a copy that Lhotse loads through our reader, since its own ignores damage."""
    if isinstance(cut, MixedCut):
        return fastcopy(cut, tracks=[fastcopy(t, cut=_checked(t.cut)) for t in cut.tracks])
    features = getattr(cut, "features", None)
    if features is None or features.storage_type not in LILCOM_TYPES:
        return cut
    return fastcopy(cut, features=fastcopy(features, storage_type=FeatstoreReader.name))
