"""The features of `featstore extract`, for a program to compute too."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from featstore.arguments import as_integer
from featstore.audio import whisper_frames
from featstore.audio.kaldi_frames import KaldiFrames
from featstore.audio.samples import LOWEST_RATE, mono, resampled
from featstore.codecs.inputs import as_array
from featstore.errors import UnsupportedError, UsageError, quoted
from featstore.format.dtypes import is_float
from featstore.format.layout import Array
from featstore.storage.settings import changes_in

KINDS = ("fbank", "mfcc", "whisper")
_BLOCK = 2**18


class Filterbank:
    """Turns samples into frames. It has the options of `featstore extract`, and can be pickled."""

    def __init__(
        self,
        features: str = "fbank",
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
        if features == "whisper" and (self.bins, self.sample_rate) not in _WHISPERS:
            raise UsageError("Whisper's features have 80 or 128 bins, from audio at 16,000 Hz.")
        self._frames = (
            whisper_frames.WhisperFrames(self.bins)
            if features == "whisper"
            else KaldiFrames(features, self.bins, self.coefficients, self.sample_rate)
        )

    @classmethod
    def from_attrs(cls, attrs: Mapping[str, Any]) -> "Filterbank":
        """The one that made a store, from `store.attrs`."""
        if not isinstance(attrs, Mapping):
            raise UnsupportedError(f"from_attrs takes `store.attrs`, not {type(attrs).__name__}.")
        if lacking := [name for name in ("features", "bins", "sample_rate") if name not in attrs]:
            raise UsageError(
                f"these attributes have no {quoted(lacking[0])}, so they are not those of a store "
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
        """Give these to `extract` or a `Writer`, so that `from_attrs` works on your store."""
        return self._frames.settings() | {"channel": self.channel}

    @property
    def chosen_channel(self) -> int | None:
        """None for the mean of all."""
        return None if isinstance(self.channel, str) else self.channel

    def __call__(self, samples: Any, sample_rate: int | None = None) -> Array:
        """Frames by bins, as float32. With `sample_rate`, the samples are resampled from it.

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
        """The same frames in bounded memory, from blocks of mono float32 at this one's rate."""
        return self._frames.compute(blocks)

    def __repr__(self) -> str:
        cepstral = f", coefficients={self.coefficients}" * (self.features == "mfcc")
        return (
            f"Filterbank({self.features!r}, bins={self.bins}, sample_rate={self.sample_rate}"
            f"{cepstral}, channel={self.channel!r})"
        )


_WHISPERS = (80, whisper_frames.SAMPLE_RATE), (128, whisper_frames.SAMPLE_RATE)


def _as_block(samples: Any) -> Array:
    """Samples by channels."""
    values = as_array(samples)
    if values.ndim not in (1, 2):
        raise UsageError(f"samples have one axis, or two with channels, not shape {values.shape}.")
    if values.dtype.kind == "i" and values.itemsize in (2, 4):
        values = values.astype(np.float32) / 2 ** (8 * values.itemsize - 1)
    elif not is_float(values.dtype):
        raise UnsupportedError(f"samples are floats, int16 or int32, not {values.dtype}.")
    values = values.astype(np.float32, copy=False)
    if values.ndim == 1 or not values.size:
        return values.reshape(-1, 1)
    return values.T if len(values) < values.shape[1] else values
