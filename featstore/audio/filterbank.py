"""The features of `featstore extract`: Kaldi's log-mel and MFCC, and Whisper's log-mel."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, get_args

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from featstore.arguments import as_integer
from featstore.audio.decoding import LOWEST_RATE, mono, resampled
from featstore.errors import UnsupportedError, UsageError, quoted
from featstore.format.dtypes import is_float
from featstore.format.layout import Array
from featstore.inputs import as_array
from featstore.lazy import cached_property, require
from featstore.storage.settings import changes_in
from featstore.types import Features

KINDS = get_args(Features)
_BLOCK = 2**18  # samples
_BLOCK_FRAMES = 128  # A block's intermediate arrays stay in the processor's cache.
_FRAME_LENGTH, _FRAME_SHIFT = 0.025, 0.01  # seconds
_LOUDEST_FLOAT = 100  # Clipped or amplified audio passes 1, but only integers' scales pass this.
# Kaldi's features, as Lhotse's `Fbank` and `Mfcc` define them
_PREEMPHASIS, _LIFTER = 0.97, 22
_LOW_HZ, _BELOW_NYQUIST_HZ = 20.0, 400.0
# Whisper's features
_WHISPER_RANGE = 8.0  # powers of ten that are kept below an utterance's loudest bin
_MEL_AT_1000_HZ, _MELS_PER_LOG = 15, 27 / np.log(6.4)  # Slaney's scale is linear below 1 kHz.
_PIECE_FRAMES, _IN_MEMORY = 1536, 2**24


class Filterbank:
    """Turns samples into frames. It has the options of `featstore extract`, and can be pickled."""

    def __init__(
        self,
        features: Features = "fbank",
        bins: int | None = None,
        sample_rate: int = 16_000,
        coefficients: int = 13,
        channel: int | str = 0,
    ) -> None:
        """`bins` is 80 by default, or 23 for "mfcc". `channel` counts from 0, or is "mean"."""
        if features not in KINDS:
            raise UsageError(f"features are fbank, mfcc or whisper, not {quoted(features)}.")
        default = 23 if features == "mfcc" else 80
        self.features = features
        self.bins = as_integer("bins", default if bins is None else bins, 4)
        self.sample_rate = as_integer("sample_rate", sample_rate, 2000)
        self.coefficients = as_integer("coefficients", coefficients, 0)
        self.channel = "mean" if channel == "mean" else as_integer("channel", channel, 0)
        if features == "mfcc" and not 1 <= self.coefficients <= self.bins:
            raise UsageError(f"{self.bins} bins give 1 to {self.bins} MFCC coefficients.")
        if features == "whisper" and (self.bins not in (80, 128) or self.sample_rate != 16_000):
            raise UsageError("Whisper's features have 80 or 128 bins, from audio at 16,000 Hz.")
        self._length = int(_FRAME_LENGTH * self.sample_rate)
        self._shift = int(_FRAME_SHIFT * self.sample_rate)

    @classmethod
    def from_attrs(cls, attrs: Mapping[str, Any]) -> "Filterbank":
        """Returns the filterbank that made a store, given `store.attrs`."""
        if not isinstance(attrs, Mapping):
            raise UnsupportedError(f"from_attrs takes `store.attrs`, not {type(attrs).__name__}.")
        if missing := [name for name in ("features", "bins", "sample_rate") if name not in attrs]:
            raise UsageError(
                f"these attributes have no {quoted(missing[0])}, so they are not those of a store "
                "that `featstore extract` made, or one that was given a filterbank's `attrs`."
            )
        names = "features", "bins", "sample_rate", "coefficients", "channel"
        made = cls(**{name: attrs[name] for name in names if name in attrs})
        own = {name: value for name, value in made.attrs.items() if name in attrs}
        if shown := changes_in({name: attrs[name] for name in own}, own):
            raise UsageError(f"the store's features have settings that we cannot match: {shown}.")
        return made

    @property
    def attrs(self) -> dict[str, Any]:
        """The settings. Pass them to `extract` or a `Writer`, so that `from_attrs` works later."""
        attrs: dict[str, Any] = {"features": self.features, "bins": self.bins}
        if self.features == "mfcc":
            attrs |= {"coefficients": self.coefficients, "lifter": _LIFTER}
        attrs["sample_rate"] = self.sample_rate
        attrs |= {"frame_length": _FRAME_LENGTH, "frame_shift": _FRAME_SHIFT, "window": "hann"}
        if self.features != "whisper":
            attrs |= {"window": "povey", "preemphasis": _PREEMPHASIS, "low_hz": _LOW_HZ}
            attrs["high_hz"] = self.sample_rate / 2 - _BELOW_NYQUIST_HZ
        return attrs | {"channel": self.channel}

    @property
    def chosen_channel(self) -> int | None:
        """The number of the channel, or None for the mean of all."""
        return None if isinstance(self.channel, str) else self.channel

    def __call__(self, samples: Any, sample_rate: int | None = None) -> Array:
        """Returns float32 frames by bins. With `sample_rate`, it resamples from that rate.

        Samples are floats from -1 to 1, or int16 or int32 at full scale. Of two axes, the shorter
        is the channels.
        """
        block = _as_block(samples)
        rate = self.sample_rate if sample_rate is None else sample_rate
        rate = as_integer("sample_rate", rate, LOWEST_RATE)
        channel = 0 if block.shape[1] == 1 else self.chosen_channel
        blocks = (
            (rate, mono("the samples", block[start : start + _BLOCK], channel))
            for start in range(0, len(block), _BLOCK)
        )
        width = self.coefficients if self.features == "mfcc" else self.bins
        pieces = self.pieces(resampled(blocks, self.sample_rate))
        return np.concatenate([np.empty((0, width), np.float32), *pieces])

    def pieces(self, blocks: Iterable[Array]) -> Iterator[Array]:
        """Yields the frames in bounded memory, from blocks of mono float32 at `sample_rate`."""
        if self.features == "whisper":
            return self._whisper_pieces(blocks)
        edges = (self._length - self._shift) // 2, self._length  # Frames are centred.
        return map(self._kaldi_frames, self._windows(blocks, edges, "symmetric", self._shift // 2))

    def __repr__(self) -> str:
        cepstral = f", coefficients={self.coefficients}" if self.features == "mfcc" else ""
        return (
            f"Filterbank({self.features!r}, bins={self.bins}, sample_rate={self.sample_rate}"
            f"{cepstral}, channel={self.channel!r})"
        )

    def _windows(
        self, blocks: Iterable[Array], edges: tuple[int, int], mode: Any, slack: int
    ) -> Iterator[Array]:
        """Yields a window for each shift, in multiples of `_BLOCK_FRAMES` until the last piece.

        The samples are mirrored by `np.pad(samples, edges, mode)`. The last shift may be `slack`
        samples short. The windows do not depend on how the samples are cut into blocks.
        """
        length, shift = self._length, self._shift
        pending, is_started, left = np.empty(0, np.float32), False, 0
        for block in blocks:
            pending, left = np.concatenate([pending, block]), left + len(block)
            if not is_started and len(pending) >= length:
                pending, is_started = np.pad(pending, (edges[0], 0), mode), True
            # A frame's worth of samples stays, for the mirror at the end.
            if count := max(len(pending) - length, 0) // shift // _BLOCK_FRAMES * _BLOCK_FRAMES:
                yield sliding_window_view(pending, length)[::shift][:count]
                pending, left = pending[count * shift :], left - count * shift
        if count := (left + slack) // shift:
            pending = np.pad(pending, (0 if is_started else edges[0], edges[1]), mode)
            yield sliding_window_view(pending, length)[::shift][:count]

    def _kaldi_frames(self, windows: Array) -> Array:
        length, size = self._length, 2 * (len(self._filters) - 1)
        padded = np.zeros((_BLOCK_FRAMES, size), np.float32)
        parts = []
        for start in range(0, len(windows), _BLOCK_FRAMES):
            block = windows[start : start + _BLOCK_FRAMES]
            block = block - block.mean(axis=1, keepdims=True)
            shaped = padded[: len(block)]
            # The window is zero at the first sample, so that one needs no predecessor.
            shaped[:, 1:length] = block[:, 1:] - np.float32(_PREEMPHASIS) * block[:, :-1]
            shaped[:, :length] *= self._window
            energies = _power(shaped) @ self._filters
            logs = np.log(np.maximum(energies, np.finfo(np.float32).eps))
            parts.append(logs @ self._cepstrum if self.features == "mfcc" else logs)
        return np.concatenate(parts)

    def _whisper_pieces(self, blocks: Iterable[Array]) -> Iterator[Array]:
        """Yields features in pieces, after reading all samples to find the loudest bin."""
        with tempfile.SpooledTemporaryFile(_IN_MEMORY) as spool:
            loudest = np.float32(-np.inf)
            for windows in self._windows(blocks, (self._length // 2,) * 2, "reflect", 0):
                for start in range(0, len(windows), _BLOCK_FRAMES):
                    power = _power(windows[start : start + _BLOCK_FRAMES] * self._window)
                    logs = np.log10(np.maximum(power @ self._filters, np.float32(1e-10)))
                    loudest = np.maximum(loudest, logs.max())
                    spool.write(logs.astype(np.float32).tobytes())
            spool.seek(0)
            while data := spool.read(_PIECE_FRAMES * self.bins * 4):
                logs = np.frombuffer(data, np.float32).reshape(-1, self.bins)
                yield (np.maximum(logs, loudest - np.float32(_WHISPER_RANGE)) + 4) / 4

    @cached_property
    def _window(self) -> Array:
        if self.features == "whisper":
            return np.hanning(self._length + 1)[:-1].astype(np.float32)
        return (np.hanning(self._length) ** 0.85).astype(np.float32)

    @cached_property
    def _filters(self) -> Array:
        """Triangular filters, as FFT bins by mel bins."""
        if self.features == "whisper":
            return _slaney_filters(self.bins, self._length, self.sample_rate)
        size = 1 << (self._length - 1).bit_length()
        low, high = _mel(np.array([_LOW_HZ, self.sample_rate / 2 - _BELOW_NYQUIST_HZ]))
        centres, spacing = np.linspace(low, high, self.bins + 2, retstep=True)
        distance = _mel(np.fft.rfftfreq(size, 1 / self.sample_rate))[:, None] - centres[1:-1]
        return np.asarray(np.maximum(1 - np.abs(distance) / spacing, 0), np.float32)

    @cached_property
    def _cepstrum(self) -> Array:
        """The orthonormal DCT with the lifter folded in: mel bins by coefficients."""
        basis = require("scipy.fft", "audio").dct(np.eye(self.bins), norm="ortho")
        lifter = 1 + _LIFTER / 2 * np.sin(np.pi * np.arange(self.coefficients) / _LIFTER)
        return np.asarray(basis[:, : self.coefficients] * lifter, np.float32)


def _as_block(samples: Any) -> Array:
    """Returns the samples as a float32 matrix of samples by channels."""
    values = as_array(samples)
    if values.ndim not in (1, 2):
        raise UsageError(f"samples have one axis, or two with channels, not shape {values.shape}.")
    if values.dtype.kind == "i" and values.itemsize in (2, 4):
        values = values.astype(np.float32) / 2 ** (8 * values.itemsize - 1)
    elif not is_float(values.dtype):
        raise UnsupportedError(f"samples are floats, int16 or int32, not {values.dtype}.")
    values = values.astype(np.float32, copy=False)
    if _LOUDEST_FLOAT < (peak := max(values.max(initial=0), -values.min(initial=0))) < np.inf:
        raise UsageError(
            f"float samples go from -1 to 1, and these reach {peak:,.0f}. If they are in Kaldi's "
            "16-bit scale, divide them by 32768."
        )
    if values.ndim == 1 or not values.size:
        return values.reshape(-1, 1)
    return values.T if len(values) < values.shape[1] else values


def _power(frames: Array) -> Array:
    spectrum = require("scipy.fft", "audio").rfft(frames, axis=1)
    return np.asarray(np.square(spectrum.real) + np.square(spectrum.imag))


def _mel(hertz: Array) -> Array:
    return np.asarray(1127 * np.log1p(hertz / 700))


def _slaney_filters(bins: int, length: int, rate: int) -> Array:
    """Returns filters of equal area, as Whisper has them."""
    top = _MEL_AT_1000_HZ + np.log(rate / 2000) * _MELS_PER_LOG
    mels = np.linspace(0, top, bins + 2)
    above = 1000 * np.exp((mels - _MEL_AT_1000_HZ) / _MELS_PER_LOG)
    edges = np.where(mels < _MEL_AT_1000_HZ, 1000 * mels / _MEL_AT_1000_HZ, above)
    hertz = np.fft.rfftfreq(length, 1 / rate)
    triangles = [
        np.interp(hertz, corners, [0, 2 / (corners[2] - corners[0]), 0])
        for corners in sliding_window_view(edges, 3)
    ]
    return np.stack(triangles, axis=1).astype(np.float32)
