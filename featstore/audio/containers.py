"""Finds the audio streams in a file, and checks that they are whole before anything is decoded.

Neither libsndfile nor FFmpeg reports a file that was cut short, or one with more after its end. So
this module compares the sizes that each container declares with the size of the file.
"""

import re
import struct
import zlib
from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from featstore.audio.file import MAGIC_SIZE, MAX_STRAY, AudioFile, Stream, format_of
from featstore.storage.source import Source

_NAME = re.compile(rb"[ -~\xa9]{4}")
_METADATA = re.compile(rb"LIST|id3 |ID3 |cue |bext|iXML|axml|_PMX|JUNK|smpl|ANNO|MARK")
_FLAC = re.compile(rb"fLaC[\0\x80]\0\0\x22")
_MD5_OF_NOTHING = 0xD41D8CD98F00B204E9800998ECF8427E
_SCAN = 2**18
_EBML, _SEGMENT, _CLUSTER = 0x1A45DFA3, 0x18538067, 0x1F43B675


class _Chunks(NamedTuple):
    """How a format frames its parts: a name, a size, and then the content."""

    name_bytes: int
    size_bytes: int
    order: str
    alignment: int
    first: int  # the offset of the first chunk
    samples: bytes = b"data"  # the name of the chunk that holds the samples
    preamble: int = 0  # the bytes in that chunk before the samples
    counts_header: bool = False  # whether a chunk's size includes its name and size

    @property
    def header(self) -> int:
        return self.name_bytes + self.size_bytes

    def size(self, file: AudioFile, at: int) -> int:
        """Returns the size of the content of the chunk that starts at this offset."""
        size = file.number(at + self.name_bytes, self.size_bytes, self.order)
        return max(size - self.header, 0) if self.counts_header else size

    def padded(self, at: int, size: int) -> int:
        return at + size + -size % self.alignment

    def find(self, file: AudioFile, start: int, name: bytes) -> tuple[int, int]:
        """Returns the offset and the size of the content of the first chunk with this name."""
        at = start + self.first
        while (found := file.read(at, 4)) != name:
            if len(found) == 4 and not _NAME.match(found):
                raise file.damaged(at, "no chunk starts there")
            end = at + self.header + (size := self.size(file, at))
            at = self.padded(end - size, size)
            if file.read(end, 4) == name:  # Some programs forget the padding.
                at = end
        return at + self.header, self.size(file, at)

    def after(self, file: AudioFile, at: int) -> int:
        """Returns the end of the run of whole chunks, such as tags, that starts at this offset."""
        while at + self.header <= file.size:
            head, size = file.read(at, MAGIC_SIZE), self.size(file, at)
            is_audio = format_of(head) or head.startswith((b"data", b"SSND"))
            if is_audio or not _NAME.match(head) or at + self.header + size > file.size:
                break
            at = self.padded(at + self.header, size)
        return at

    def end(self, file: AudioFile, start: int) -> int | None:
        at, size = self.find(file, start, self.samples)
        return _end(file, at + self.preamble, max(size - self.preamble, 0), self)


_RIFF = _Chunks(4, 4, "little", 2, first=12)
_RIFX = _Chunks(4, 4, "big", 2, first=12)
_AIFF = _Chunks(4, 4, "big", 2, first=12, samples=b"SSND", preamble=8)
_W64 = _Chunks(16, 8, "little", 8, first=40, counts_header=True)
_CAF = _Chunks(4, 8, "big", 1, first=8, preamble=4)


def find_streams(file: AudioFile) -> list[Stream]:
    """Returns the streams in a file. Raises an error if the file is truncated or damaged."""
    start = file.after_tags(0)
    file.require(start)
    format = format_of(file.read(start, MAGIC_SIZE))
    if format == "ogg":
        return _ogg_streams(file, start)
    if format == "flac":
        return _flac(file, start)
    if format is None:
        padded = file.after_zeros(start)
        if (first := _find_frames(file, padded)) is not None:
            if first > padded:
                file.left_out.append(f"the {first - padded:,} bytes before its first frame")
            return _mpeg_streams(file, first)
    end = _ENDS[format](file, start) if format in _ENDS else file.size
    if end is not None:
        file.account_for_rest(end)
    elif format == "w64":
        return [_repaired_w64(file, start)]
    return [Stream(format, [range(start, file.size)], is_open_ended=end is None)]


def resembles_audio(source: Source) -> bool:
    """Returns whether a file whose name has no audio suffix starts as audio does."""
    file = AudioFile(source)
    head = file.read(0, MAGIC_SIZE)
    is_tagged = head.startswith(b"ID3") and file.after_tags(0) > 0
    return bool(format_of(head)) or is_tagged or _run(file, 0)[0] == _CONVINCING


def _is_placeholder(size: int) -> bool:
    """Returns whether FFmpeg, SoX or arecord declare such a size when they write to a pipe."""
    near = (0x7F000000, 2**31, 2**32)
    return size == 0 or size >= 2**62 or any(abs(size - limit) <= 2**16 for limit in near)


def _end(file: AudioFile, at: int, size: int, chunks: _Chunks | None = None) -> int | None:
    """Returns the end of `size` bytes of samples and of any chunks that follow them.

    Returns None if the size is only a placeholder.
    """
    end = at + size
    if chunks and end < file.size:
        end = max(chunks.after(file, end), chunks.after(file, chunks.padded(at, size)))
    if _is_placeholder(size) and not file.size <= file.after_tags(end) <= file.size + 7:
        return None
    file.require(at + size)
    if chunks and end < file.size and _METADATA.search(file.read(end - 1, 6)):
        file.left_out.append(f"a malformed chunk after its audio, at byte {end:,}")
        return file.size
    return end


def _wav(file: AudioFile, start: int) -> int | None:
    if (magic := file.read(start, 4)) in (b"RF64", b"BW64"):
        at, _ = _RIFF.find(file, start, b"data")
        return _end(file, at, file.number(_RIFF.find(file, start, b"ds64")[0] + 8, 8), _RIFF)
    return (_RIFX if magic == b"RIFX" else _RIFF).end(file, start)


def _repaired_w64(file: AudioFile, start: int) -> Stream:
    """Returns a W64 stream with real sizes in its header. Neither decoder takes placeholders."""
    at, _ = _W64.find(file, start, b"data")
    header = bytearray(file.read(start, at - start))
    header[16:24] = (file.size - start).to_bytes(8, "little")
    header[-8:] = (file.size - at + _W64.header).to_bytes(8, "little")
    return Stream("w64", [range(at, file.size)], header=bytes(header))


def _au(file: AudioFile, start: int) -> int | None:
    order = "big" if file.read(start, 1) == b"." else "little"
    return _end(file, start + file.number(start + 4, 4, order), file.number(start + 8, 4, order))


def _sphere(file: AudioFile, start: int) -> int | None:
    header = re.match(rb"NIST_1A\s+(\d{1,6})\s", file.read(start, 17))
    if not header:
        raise file.damaged(start + 8, "the header's size is missing")
    file.require(at := start + int(header[1]))
    text = file.read(start, at - start)
    if b"embedded" in text:  # It is compressed, so only the decoder can count its samples.
        return file.size
    fields = {name: int(n) for name, n in re.findall(rb"\n(\w+) -(?:i|s\d) (\d{1,19})\b", text)}
    frame = fields.get(b"channel_count", 1) * fields.get(b"sample_n_bytes", 1)
    return _end(file, at, fields.get(b"sample_count", 0) * frame)


def _mp4(file: AudioFile, at: int) -> int:
    seen: set[bytes] = set()
    name = b""
    while file.size - at >= 8 and _NAME.match(file.read(at + 4, 4)):
        if file.after_tags(at) > at or (file.read(at + 4, 4) == b"ftyp" and seen):
            break
        size = file.number(at, 4, "big") or file.size - at
        size = file.number(at + 8, 8, "big") if size == 1 else size
        if size < 8:
            raise file.damaged(at, "no box starts there")
        name = file.read(at + 4, 4)
        if name in (b"mdat", b"moov", b"moof"):
            file.require(at + size)
        elif at + size > file.size:
            break
        at += size
        seen.add(name)
    if b"moov" not in seen:
        raise file.truncated("its index, the moov box, is missing")
    if name == b"moof" or (b"moof" in seen and 0 < file.size - at < 8):
        raise file.truncated("its last fragment is missing")
    return at


def _matroska(file: AudioFile, start: int) -> int:
    """Returns the end of a Matroska file.

    A live recording declares no size for its segment or clusters, but it does for each block.
    """
    at, end = start, None
    while at < (end or file.size):
        name, name_bytes = _ebml_number(file, at)
        if name == _EBML and at > start:
            return at
        size, size_bytes = _ebml_number(file, at + name_bytes)
        size -= 1 << 7 * size_bytes
        at += name_bytes + size_bytes
        is_unknown = size == (1 << 7 * size_bytes) - 1
        if not is_unknown:
            file.require(at + size)
        if name == _SEGMENT:
            end = None if is_unknown or not size else at + size
        elif name != _CLUSTER:
            at += size
    return at


def _ebml_number(file: AudioFile, at: int) -> tuple[int, int]:
    """Returns a number, including the bit that marks its length, and its length in bytes."""
    length = 9 - file.number(at, 1).bit_length()
    if length > 8:
        raise file.damaged(at, "no element starts there")
    return file.number(at, length, "big"), length


def _asf(file: AudioFile, start: int) -> int | None:
    data = start + file.number(start + 16, 8)
    size = file.number(data + 16, 8)
    if size <= 50:  # the data object's own header
        return None
    file.require(data + size)
    return file.size


def _avi(file: AudioFile, at: int) -> int | None:
    while file.read(at, 4) == b"RIFF":
        if _is_placeholder(size := _RIFF.size(file, at)):
            return None
        file.require(at + 8 + size)
        at = _RIFF.padded(at + 8, size)
    return at


def _flv(file: AudioFile, start: int) -> int:
    at = start + file.number(start + 5, 4, "big") + 4
    while at < file.size:
        file.require(at := at + 15 + file.number(at + 1, 3, "big"))
    return at


def _flac(file: AudioFile, start: int) -> list[Stream]:
    """Returns a FLAC file's streams. They declare no size in bytes, so it searches for starts."""
    starts = [
        at + match.start()
        for at in range(start, file.size, _SCAN)
        for match in _FLAC.finditer(file.read(at, _SCAN + 7))
    ]
    return [_flac_stream(file, at, end) for at, end in pairwise([*starts, file.size])]


def _flac_stream(file: AudioFile, at: int, end: int) -> Stream:
    fields = file.number(at + 18, 8, "big")
    count, bits, channels = fields % 2**36, (fields >> 36 & 31) + 1, (fields >> 41 & 7) + 1
    # The MD5 is written last. Without it, the count of samples is only a forecast.
    if count and file.number(at + 26, 16, "big") not in (0, _MD5_OF_NOTHING):
        return Stream("flac", [range(at, end)])
    header = file.read(at, 18) + (fields - count).to_bytes(8, "big")
    if _is_placeholder(count * channels * bits // 8):  # It came from a WAV that was piped too.
        count = 0
    return Stream("flac", [range(at + 26, file.before_tags(end))], True, header, count)


_ENDS: dict[str | None, Callable[[AudioFile, int], int | None]] = {
    "wav": _wav,
    "w64": _W64.end,
    "aiff": _AIFF.end,
    "caf": _CAF.end,
    "au": _au,
    "nistsphere": _sphere,
    "mov": _mp4,
    "matroska": _matroska,
    "asf": _asf,
    "avi": _avi,
    "flv": _flv,
}


_OGG_HEADER = struct.Struct("<5xB8xIIIB")
_FIRST_PAGE, _LAST_PAGE = 2, 4
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def _ogg_streams(file: AudioFile, at: int) -> list[Stream]:
    """Returns a stream for each link of an Ogg chain.

    It checks every page, because decoders skip pages that are lost or damaged.
    """
    found, start = [], at
    expected: dict[int, int] = {}  # the next page's number, for each unfinished track
    while file.read(at, 4) == b"OggS":
        file.require(at + _OGG_HEADER.size)
        flags, track, number, checksum, count = _OGG_HEADER.unpack(file.read(at, _OGG_HEADER.size))
        size = _OGG_HEADER.size + count + sum(file.read(at + _OGG_HEADER.size, count))
        file.require(at + size)
        page = file.read(at, size)
        if _ogg_checksum(page[:22] + bytes(4) + page[26:]) != checksum:
            raise file.damaged(at, "the page's checksum is wrong")
        if flags & _FIRST_PAGE and track in expected:
            raise file.truncated(f"the stream before byte {at:,} has no last page")
        if not flags & _FIRST_PAGE and expected.get(track) != number:
            raise file.damaged(at, "a page is missing")
        expected[track], at = number + 1, at + size
        if flags & _LAST_PAGE:
            del expected[track]
        if not expected:
            found.append(Stream("ogg", [range(start, at)]))
            start = at = file.after_tags(at)
    if expected and file.size - at >= _OGG_HEADER.size:
        raise file.damaged(at, "no page starts there")
    if expected or (at < file.size and b"OggS".startswith(file.read(at, 4))):
        raise file.truncated("its last page is missing")
    file.account_for_rest(at)
    return found


def _ogg_checksum(page: bytes) -> int:
    """Returns Ogg's CRC, which is zlib's with the bits mirrored and nothing inverted."""
    mirrored = zlib.crc32(page.translate(_MIRRORED), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return int.from_bytes(mirrored.to_bytes(4, "little").translate(_MIRRORED), "big")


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
    """A frame of MP3 or ADTS AAC."""

    size: int
    format: str
    settings: tuple[int, ...]  # which stay the same throughout a stream


def _find_frames(file: AudioFile, start: int) -> int | None:
    """Returns the offset of the first MPEG frame near `start`, or None.

    It must search, because a recording of a broadcast starts in the middle of a frame.
    """
    count, end = _run(file, start)
    if count and file.after_tags(end) >= file.size:  # The whole file is only a few frames.
        return start
    syncs = re.finditer(rb"\xff(?=[\xe0-\xff])", file.read(start, MAX_STRAY))
    offsets = (start + sync.start() for sync in syncs)
    return next((at for at in offsets if _run(file, at)[0] == _CONVINCING), None)


def _run(file: AudioFile, at: int) -> tuple[int, int]:
    """Returns how many alike frames follow one another, up to `_CONVINCING`, and their end."""
    count, settings = 0, None
    while count < _CONVINCING and (frame := _frame(file.read(at, _HEAD))):
        if settings not in (None, frame.settings):
            break
        count, at, settings = count + 1, at + frame.size, frame.settings
    return count, at


def _mpeg_streams(file: AudioFile, at: int) -> list[Stream]:
    """Returns the streams of an MP3 or ADTS AAC file, which has no container.

    It walks the frames, because FFmpeg skips damage between them and takes a picture in a tag for
    audio. Files that were joined make one stream, as for FFmpeg, unless their settings differ.
    """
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
    if rest and _find_frames(file, at) is not None:
        raise file.damaged(at, "no frame starts there")
    file.account_for_rest(at)
    return found


def _end_of_part(file: AudioFile, start: int, first: _Frame) -> int:
    """Returns the end of the frames that come before a tag or the start of another file."""
    frames, size = _declared(file.read(start, _HEAD)) or (0, 0)
    at, count = start + first.size, 0
    while frame := _frame(head := file.read(at, _HEAD)):
        if frame.settings != first.settings or _declared(head):
            break
        at, count = at + frame.size, count + 1
    file.require(at)
    # Some encoders count the frame that holds the count, and then the size tells.
    if count + (at - start >= size) < frames:
        cause = f"it declares {frames:,} frames, and they end after {count:,}"
        raise file.truncated(cause) if at == file.size else file.damaged(at, cause)
    return at


def _declared(head: bytes) -> tuple[int, int] | None:
    """Returns the frames and bytes that a Xing or VBRI header declares for the rest of its file."""
    if head[36:40] == b"VBRI":
        return (int.from_bytes(head[50:54], "big"), int.from_bytes(head[46:50], "big"))
    is_mpeg1, is_mono = head[1] & 0x18 == 0x18, head[3] >> 6 == 3
    at = ((21, 13), (36, 21))[is_mpeg1][is_mono]
    if head[at : at + 4] not in (b"Xing", b"Info"):
        return None
    flags, frames, size = (int.from_bytes(head[at + n : at + n + 4], "big") for n in (4, 8, 12))
    return (frames if flags & 1 else 0, size if flags & 2 else 0)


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
