"""The storage type under which a Lhotse manifest names an array in one of our archives."""

from featstore.codecs.arrays import LHOTSE_CHUNK_FRAMES
from featstore.codecs.lilcom import LILCOM, local_arithmetic
from featstore.format.layout import Arithmetic, Layout

ARCHIVE_TYPES = ("lilcom_chunky", "featstore")


def lhotse_reads(layout: Layout) -> bool:
    """Returns whether Lhotse's own reader, on this kind of processor, is right for all slices."""
    return (
        layout.codec == LILCOM
        and layout.time_axis == 0
        and layout.frames_in(0) == min(layout.frames, LHOTSE_CHUNK_FRAMES)
        and layout.arithmetic in (Arithmetic.EXACT, local_arithmetic())
    )
