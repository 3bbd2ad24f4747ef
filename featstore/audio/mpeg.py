"""Walks the frames of MP3 and ADTS AAC, which have no container to say where the audio is.

FFmpeg passes over damage between frames, and takes a picture in a tag between two files for audio.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from featstore.audio.file import MAX_STRAY, AudioFile, Stream

_KBPS = {  # by whether it is MPEG-1, and the layer
    (True, 1): range(32, 449, 32),
    (True, 2): (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    (True, 3): (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
    (False, 1): (32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256),
    (False, 2): (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
    (False, 3): (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160),
}
_HEAD = 64  # holds a frame's header, and the counts of a Xing or VBRI header
_CONVINCING = 4  # frames in a row, since other data often resembles one


class _Frame(NamedTuple):
    size: int
    format: str
    settings: tuple[int, ...]  # which stay the same throughout a stream


class _Declared(NamedTuple):
    """What the first frame of a file says of the rest."""

    frames: int
    size: int


def find_frames(file: AudioFile, start: int) -> int | None:
    """A recording of a broadcast starts in the middle of a frame."""
    count, end = _run(file, start)
    if count and file.after_tags(end) >= file.size:  # It is too short to be convincing.
        return start
    syncs = re.finditer(rb"\xff(?=[\xe0-\xff])", file.read(start, MAX_STRAY))
    places = (start + sync.start() for sync in syncs)
    return next((at for at in places if _run(file, at)[0] == _CONVINCING), None)


def starts_with_frames(file: AudioFile) -> bool:
    return _run(file, 0)[0] == _CONVINCING


def _run(file: AudioFile, at: int) -> tuple[int, int]:
    """How many frames of one kind follow each other, as far as that matters, and their end."""
    count, settings = 0, None
    while count < _CONVINCING and (frame := _frame(file.read(at, _HEAD))):
        if settings not in (None, frame.settings):
            break
        count, at, settings = count + 1, at + frame.size, frame.settings
    return count, at


def streams(file: AudioFile, at: int) -> list[Stream]:
    """Joined files make one stream, as they do for FFmpeg, unless their settings differ."""
    found: list[Stream] = []
    spans: list[range] = []
    settings = None
    while first := _frame(head := file.read(at, _HEAD)):
        end = _end_of_part(file, at, first)
        if first.settings != settings:
            spans, settings = [], first.settings
            found.append(Stream(first.format, spans))
        elif spans[-1].stop < at and _declared(head):
            at += first.size  # It holds no audio, and FFmpeg drops it with the tag before it.
        spans.append(range(at, end))
        at = file.after_tags(end)
        if at > end and _frame(file.read(padded := file.after_zeros(at), _HEAD)):
            at = padded
    rest = file.read(at, _HEAD)
    if rest[:1] == b"\xff" and len(rest) < 6:
        raise file.truncated("it ends inside a frame")
    if rest and find_frames(file, at) is not None:
        raise file.damaged(at, "no frame starts there")
    file.account_for_rest(at)
    return found


def _end_of_part(file: AudioFile, start: int, first: _Frame) -> int:
    """Of the frames up to a tag, or to the start of another file."""
    declared = _declared(file.read(start, _HEAD))
    at, count = start + first.size, 0
    while frame := _frame(head := file.read(at, _HEAD)):
        if frame.settings != first.settings or _declared(head):
            break
        at, count = at + frame.size, count + 1
    file.require(at)
    # Some encoders count the frame that holds the count, and then the size tells.
    if declared and count + (at - start >= declared.size) < declared.frames:
        cause = f"it declares {declared.frames:,} frames, and they end after {count:,}"
        raise file.truncated(cause) if at == file.size else file.damaged(at, cause)
    return at


def _declared(head: bytes) -> _Declared | None:
    if head[36:40] == b"VBRI":
        return _Declared(int.from_bytes(head[50:54], "big"), int.from_bytes(head[46:50], "big"))
    is_mpeg1, is_mono = head[1] & 0x18 == 0x18, head[3] >> 6 == 3
    at = ((21, 13), (36, 21))[is_mpeg1][is_mono]
    if head[at : at + 4] not in (b"Xing", b"Info"):
        return None
    flags, frames, size = (int.from_bytes(head[at + n : at + n + 4], "big") for n in (4, 8, 12))
    return _Declared(frames if flags & 1 else 0, size if flags & 2 else 0)


def _frame(head: bytes) -> _Frame | None:
    if len(head) < 6 or head[0] != 0xFF:
        return None
    if head[1] & 0xF6 != 0xF0:
        return _mpeg_frame(head[1], head[2], head[3] >> 6 == 3)
    size = int.from_bytes(head[3:6], "big") >> 5 & 0x1FFF
    return _Frame(size, "aac", (head[2] & 0xFD, head[3] >> 6)) if size >= 7 else None


@lru_cache(256)
def _mpeg_frame(second: int, third: int, is_mono: bool) -> _Frame | None:
    version, layer = second >> 3 & 3, 4 - (second >> 1 & 3)
    bitrate, rate, padding = third >> 4, third >> 2 & 3, third >> 1 & 1
    if second < 0xE0 or version == 1 or layer == 4 or bitrate in (0, 15) or rate == 3:
        return None
    hertz = (44_100, 48_000, 32_000)[rate] >> (2, 0, 1, 0)[version]
    bits = _KBPS[version == 3, layer][bitrate - 1] * 1000
    if layer == 1:
        size = (12 * bits // hertz + padding) * 4
    else:
        size = (72 if layer == 3 and version != 3 else 144) * bits // hertz + padding
    return _Frame(size, "mp3", (layer, hertz, is_mono))
