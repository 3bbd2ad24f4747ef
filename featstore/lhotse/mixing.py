"""Works out which arrays a cut needs, and builds its features from them as Lhotse would."""

import math
from typing import Any, NamedTuple

import lhotse
import numpy as np
from lhotse.cut import MixedCut, PaddingCut
from lhotse.utils import EPSILON, LOG_EPSILON, compute_num_frames

from featstore.format.layout import Array
from featstore.lhotse.readers import LILCOM_TYPES, FeatstoreReader

_LOG_ENERGIES = ("kaldi-fbank", "fbank", "kaldifeat-fbank")  # Others mix by rules of their own.


class NotOursError(Exception):
    """Only Lhotse knows what to make of this cut, which may be an error."""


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

    def spans(self) -> list[Span]:
        return [self.reference, *(t.part for t in self.tracks if isinstance(t.part, Span))]


def span_of(cut: Any) -> Span | None:
    """For a whole, truncated or right-padded cut in a file that we read. None for any other."""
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
    """For a cut that is mixed, joined or padded on the left, from spans of log energies."""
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
    return Mix(tracks, own) if own and len(tracks) > 1 else None


def fill(row: Array, span: Span, values: Array) -> None:
    """From what was read for the span, which may already lie at the row's start."""
    count = len(values)
    if count == 0 or count < span.frames - 1 or values.shape[1:] != row.shape[1:]:
        raise NotOursError
    if not np.may_share_memory(row, values):
        row[:count], row[span.frames :] = values, span.pad_value
    elif span.pad_value != LOG_EPSILON:
        row[span.frames :] = span.pad_value
    row[count : span.frames] = values[-1]  # Lhotse repeats the last frame if one is missing.


def mix_into(row: Array, mix: Mix, arrays: dict[Span, Array]) -> None:
    """Energies add up. Each track takes one `exp`, and the row one `log`."""
    frames = max(track.offset + track.part.frames for track in mix.tracks)
    if abs(frames - len(row)) > 1:
        raise NotOursError
    energies = {span: _energies(span, arrays[span], row.shape[1]) for span in set(mix.spans())}
    is_scaled = any(track.snr is not None for track in mix.tracks)
    reference = float(energies[mix.reference].sum()) if is_scaled else 0.0
    total = row[:frames]
    total[...] = 0
    for number, (part, offset, snr) in enumerate(mix.tracks):
        if isinstance(part, Span):
            own = energies[part]
        else:
            own = np.broadcast_to(np.exp(np.float32(part.value)), (part.frames, row.shape[1]))
        if snr is not None and reference > 0 and (energy := float(own.sum())) > 0:
            own = own * (reference * 10 ** (-snr / 10) / energy)
        target = total[offset : offset + part.frames]
        target += own[: len(target)]
        if number == 1:  # Lhotse has this floor after each track, and later ones only add.
            np.maximum(total, EPSILON, out=total)
    np.log(total, out=total)
    row[frames:] = total[-1]


def _energies(span: Span, values: Array, bins: int) -> Array:
    if values.dtype != np.float32:  # Lhotse would mix in that dtype.
        raise NotOursError
    if values.shape != (span.frames, bins):
        fill(whole := np.empty((span.frames, bins), np.float32), span, values)
        values = whole
    return np.asarray(np.exp(values))
