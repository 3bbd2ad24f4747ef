"""Whisper's log-mel features, from streamed samples."""

import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from featstore.extras import require
from featstore.format.layout import Array
from featstore.once import cached_property

SAMPLE_RATE = 16_000
_LENGTH, _SHIFT = 400, 160
_RANGE = 8.0  # Powers of ten that are kept below an utterance's loudest bin.
_BLOCK_FRAMES, _PIECE_FRAMES = 128, 1536
_IN_MEMORY = 2**24
_MEL_AT_1000_HZ, _MELS_PER_LOG = 15, 27 / np.log(6.4)  # Slaney's scale is linear below 1 kHz.


@dataclass(frozen=True)
class WhisperFrames:
    bins: int

    def settings(self) -> dict[str, Any]:
        return {
            "features": "whisper",
            "bins": self.bins,
            "sample_rate": SAMPLE_RATE,
            "frame_length": _LENGTH / SAMPLE_RATE,
            "frame_shift": _SHIFT / SAMPLE_RATE,
            "window": "hann",
        }

    def compute(self, blocks: Iterable[Array]) -> Iterator[Array]:
        """Features in pieces. The first comes only when the loudest bin of all is known."""
        with tempfile.SpooledTemporaryFile(_IN_MEMORY) as spool:
            loudest = np.float32(-np.inf)
            for windows in _windows(blocks):
                logs = self._logs(windows)
                loudest = np.maximum(loudest, logs.max())
                spool.write(logs.tobytes())
            spool.seek(0)
            while data := spool.read(_PIECE_FRAMES * self.bins * 4):
                logs = np.frombuffer(data, np.float32).reshape(-1, self.bins)
                yield (np.maximum(logs, loudest - np.float32(_RANGE)) + 4) / 4

    def _logs(self, windows: Array) -> Array:
        spectrum = require("scipy.fft", "audio").rfft(windows * self._window, axis=1)
        energies = (np.square(spectrum.real) + np.square(spectrum.imag)) @ self._filters
        return np.asarray(np.log10(np.maximum(energies, 1e-10)), np.float32)

    @cached_property
    def _window(self) -> Array:
        return np.hanning(_LENGTH + 1)[:-1].astype(np.float32)

    @cached_property
    def _filters(self) -> Array:
        """Triangles of equal area: FFT bins by mel bins."""
        top = _MEL_AT_1000_HZ + np.log(SAMPLE_RATE / 2000) * _MELS_PER_LOG
        mels = np.linspace(0, top, self.bins + 2)
        above = 1000 * np.exp((mels - _MEL_AT_1000_HZ) / _MELS_PER_LOG)
        edges = np.where(mels < _MEL_AT_1000_HZ, 1000 * mels / _MEL_AT_1000_HZ, above)
        hertz = np.fft.rfftfreq(_LENGTH, 1 / SAMPLE_RATE)
        triangles = [
            np.interp(hertz, corners, [0, 2 / (corners[2] - corners[0]), 0])
            for corners in sliding_window_view(edges, 3)
        ]
        return np.stack(triangles, axis=1).astype(np.float32)


def _windows(blocks: Iterable[Array]) -> Iterator[Array]:
    """Centred on each shift, with mirrored edges. They do not depend on how blocks are cut."""
    lead, step = _LENGTH // 2, _BLOCK_FRAMES * _SHIFT
    pending, is_started, left = np.empty(0, np.float32), False, 0
    for block in blocks:
        pending, left = np.concatenate([pending, block]), left + len(block)
        if not is_started and len(pending) > lead:
            pending, is_started = np.pad(pending, (lead, 0), "reflect"), True
        while len(pending) >= step + _LENGTH:
            yield sliding_window_view(pending, _LENGTH)[:step:_SHIFT]
            pending, left = pending[step:], left - step
    if count := left // _SHIFT:
        pending = np.pad(pending, (0 if is_started else lead, lead), "reflect")
        yield sliding_window_view(pending, _LENGTH)[::_SHIFT][:count]
