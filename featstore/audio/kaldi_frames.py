"""Log-mel and MFCC features as Lhotse's `Fbank` and `Mfcc` define them, from streamed samples."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from featstore.extras import require
from featstore.format.layout import Array
from featstore.once import cached_property

FRAME_LENGTH = 0.025
FRAME_SHIFT = 0.01
_PREEMPHASIS = 0.97
_LOW_HZ = 20.0
_BELOW_NYQUIST_HZ = 400.0
_LIFTER = 22
_BLOCK_FRAMES = 128  # A block's intermediate arrays stay in the processor's cache.


@dataclass(frozen=True)
class KaldiFrames:
    kind: str  # "fbank" or "mfcc"
    bins: int  # mel filters
    coefficients: int  # of an MFCC frame
    sample_rate: int

    def settings(self) -> dict[str, Any]:
        cepstral = {"coefficients": self.coefficients, "lifter": _LIFTER}
        return {
            "features": self.kind,
            "bins": self.bins,
            **(cepstral if self.kind == "mfcc" else {}),
            "sample_rate": self.sample_rate,
            "frame_length": FRAME_LENGTH,
            "frame_shift": FRAME_SHIFT,
            "window": "povey",
            "preemphasis": _PREEMPHASIS,
            "low_hz": _LOW_HZ,
            "high_hz": self.sample_rate / 2 - _BELOW_NYQUIST_HZ,
        }

    def compute(self, blocks: Iterable[Array]) -> Iterator[Array]:
        """Features in pieces. They do not depend on how the float32 samples are cut into blocks."""
        length, shift = len(self._window), int(FRAME_SHIFT * self.sample_rate)
        lead = (length - shift) // 2  # Frames are centred, and the edges are mirrored.
        pending, is_started, samples, done = np.empty(0, np.float32), False, 0, 0
        for block in blocks:
            pending, samples = np.concatenate([pending, block]), samples + len(block)
            if not is_started and len(pending) >= length:
                pending, is_started = np.pad(pending, (lead, 0), "symmetric"), True
            # Whole blocks only, and a frame's worth of samples stays for the mirror at the end.
            ready = max(len(pending) - length, 0) // shift // _BLOCK_FRAMES * _BLOCK_FRAMES
            if ready:
                yield self._frames(pending, ready, shift)
                pending, done = pending[ready * shift :], done + ready
        if rest := (samples + shift // 2) // shift - done:
            pending = np.pad(pending, (0 if is_started else lead, length), "symmetric")
            yield self._frames(pending, rest, shift)

    def _frames(self, samples: Array, count: int, shift: int) -> Array:
        fft = require("scipy.fft", "audio")
        length, size = len(self._window), 2 * (len(self._filters) - 1)
        windows = sliding_window_view(samples, length)[::shift][:count]
        padded = np.zeros((_BLOCK_FRAMES, size), np.float32)
        parts = []
        for start in range(0, count, _BLOCK_FRAMES):
            block = windows[start : start + _BLOCK_FRAMES]
            block = block - block.mean(axis=1, keepdims=True)
            shaped = padded[: len(block)]
            # The window is zero at the first sample, which so needs no predecessor.
            shaped[:, 1:length] = block[:, 1:] - np.float32(_PREEMPHASIS) * block[:, :-1]
            shaped[:, :length] *= self._window
            spectrum = fft.rfft(shaped, axis=1)
            energies = (np.square(spectrum.real) + np.square(spectrum.imag)) @ self._filters
            logs = np.log(np.maximum(energies, np.finfo(np.float32).eps))
            parts.append(logs @ self._cepstrum if self.kind == "mfcc" else logs)
        return np.concatenate(parts)

    @cached_property
    def _window(self) -> Array:
        return (np.hanning(int(FRAME_LENGTH * self.sample_rate)) ** 0.85).astype(np.float32)

    @cached_property
    def _filters(self) -> Array:
        """Triangles that are evenly spaced in mel: FFT bins by mel bins."""
        size = 1 << (len(self._window) - 1).bit_length()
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


def _mel(hertz: Array) -> Array:
    return np.asarray(1127 * np.log1p(hertz / 700))
