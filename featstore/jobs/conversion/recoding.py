"""Decides how a conversion stores each array: as its chunks are, or under which encoding."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from featstore.codecs.arrays import Encoding
from featstore.codecs.decoding import Slice
from featstore.codecs.lilcom import on_grid
from featstore.errors import FeatstoreWarning, UsageError, quoted
from featstore.format.dtypes import is_float, is_ml_dtype
from featstore.format.layout import Array, Layout
from featstore.format.record import error_bits
from featstore.sources.items import SourceItem


class Recoding:
    """Only a step, a relative error or a codec that rounds changes values."""

    def __init__(
        self,
        codec: str = "auto",
        tick_power: int | None = None,
        relative_error: float | None = None,
        chunk_frames: int | None = None,
    ) -> None:
        checked = Encoding(codec, tick_power, chunk_frames, relative_error)
        if codec == "lossless" and tick_power is not None:
            raise UsageError("codec='lossless' rounds nothing, so leave out tick_power.")
        self._codec = "grid" if checked.relative_error else codec
        self._tick_power = checked.tick_power
        self._error, self._chunk_frames = checked.relative_error, checked.chunk_frames

    def settings(self) -> dict[str, Any]:
        """Those that were given, which a rerun must repeat."""
        given = {
            "codec": None if self._codec == "auto" else self._codec,
            "tick_power": self._tick_power,
            "relative_error": self._error,
            "chunk_frames": self._chunk_frames,
        }
        return {name: value for name, value in given.items() if value is not None}

    def store_attrs(self, inherited: Mapping[str, Any]) -> dict[str, Any]:
        """The sources' attributes, less what would no longer be true of the arrays."""
        outdated = set()
        if self._tick_power is not None or self._codec in ("lilcom", "lossless"):
            outdated.add("relative_error")
        if self._error or self._codec == "lossless":
            outdated.add("tick_power")
        if self._codec != "auto":
            outdated.add("chunk_frames")
        return {k: v for k, v in inherited.items() if k not in outdated} | self.settings()

    def copies(self, piece: Slice) -> bool:
        """Whether the source's chunks are already what is asked for."""
        layout = piece.layout
        if piece.values is not None or 0 in layout.shape or self._codec == "lossless":
            return False
        return self._chunk_frames in (None, layout.chunk_frames) and not self._rounds(layout)

    def encoding(self, item: SourceItem, layout: Layout, pieces: Iterable[Array]) -> Encoding:
        """For an array that is not copied. `pieces` are its values, if they must be looked at."""
        codec = layout.codec.name if self._codec == "auto" and layout.is_rounded else self._codec
        is_asked = self._rounds(layout) or self._error or self._has_step_for(layout)
        if not is_asked and not (codec != "lossless" and _is_on_grid(layout, pieces)):
            is_cut_anew = self._chunk_frames or layout.relative_error  # as by another time axis
            if layout.is_rounded and codec != "lossless" and is_cut_anew:
                warnings.warn(
                    f"array {quoted(item.id)}: cutting it into other chunks would round it again, "
                    "so it is stored lossless, which is larger. Give a tick_power or a "
                    "relative_error to allow the rounding.",
                    FeatstoreWarning,
                    stacklevel=2,
                )
            return Encoding("lossless", chunk_frames=self._chunk_frames)
        frames = self._chunk_frames or (None if codec == "grid" else item.chunk_frames)
        return Encoding(codec, self._step_for(layout), frames, self._error, is_lenient=True)

    def copies_rows(self, layout: Layout) -> bool:
        """Whether a pack's column is already what is asked for."""
        return self._codec != "lossless" and not (layout.shape and self._rounds(layout))

    def for_rows(self, layout: Layout, is_packed: bool = False) -> Encoding | None:
        """None if each row needs a record: chunks were asked for, or lilcom, which has no packs."""
        if self._chunk_frames:
            return None
        if not (layout.shape and self._rounds(layout)):
            return Encoding("lossless")
        if self._codec == "lilcom" or (self._codec == "auto" and not is_packed):
            return None
        return Encoding("grid", self._step_for(layout), None, self._error, is_lenient=True)

    def _step_for(self, layout: Layout) -> int | None:
        """The step that was given, or else the array's own. With None, the encoder chooses."""
        if self._tick_power is None and layout.codec.has_step and not self._error:
            return layout.tick_power
        return self._tick_power

    def _rounds(self, layout: Layout) -> bool:
        """Whether the array is to be rounded otherwise than it is."""
        if not is_float(layout.dtype) or self._codec == "lossless":
            return False
        if self._error:
            return error_bits(self._error) != error_bits(layout.relative_error)
        if self._codec == "auto":
            return self._tick_power is not None and not is_ml_dtype(layout.dtype)
        return self._tick_power is not None or self._codec != layout.codec.name

    def _has_step_for(self, layout: Layout) -> bool:
        """Whether the codec that has rounded the array was asked for by name."""
        return layout.codec.has_step and self._codec == layout.codec.name


def _is_on_grid(layout: Layout, pieces: Iterable[Array]) -> bool:
    """Our own chunks are. The lilcom package's are not: it rounds what its prediction leaves."""
    return layout.codec.has_step and all(
        np.array_equal(values, on_grid(values, layout.tick_power)) for values in pieces
    )
