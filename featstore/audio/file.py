"""An audio file as bytes: its format, the parts that a decoder gets, and what surrounds them."""

import io
import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import IO, Any, NamedTuple

from featstore.errors import CorruptError
from featstore.storage.source import Cursor, Source

# By precedence. Where two files would have one id, the earlier group's is used.
SUFFIXES = (
    (".aif", ".aiff", ".au", ".caf", ".flac", ".mp3", ".oga", ".ogg", ".opus", ".rf64", ".sph",
     ".w64", ".wav"),
    (".aac", ".ac3", ".aifc", ".amr", ".ape", ".awb", ".bwf", ".dts", ".eac3", ".gsm", ".m4a",
     ".m4b", ".m4p", ".mka", ".mp2", ".mpc", ".mpga", ".nist", ".pcm", ".shn", ".spx", ".tta",
     ".voc", ".wave", ".weba", ".wma", ".wv"),
    (".3gp", ".asf", ".avi", ".flv", ".m4v", ".mkv", ".mov", ".mp4", ".ogv", ".webm", ".wmv"),
)  # fmt: skip
USUAL, RARER, VIDEO, UNNAMED = range(4)
MAGIC_SIZE = 64

# The names are those of FFmpeg's demuxers. None of these opens another file, as a playlist's does.
_MAGICS = {
    "wav": rb"(?:RIF[FX]|RF64|BW64)....WAVE",
    "w64": rb"riff\x2e\x91\xcf\x11",
    "aiff": rb"FORM....AIF[FC]",
    "au": rb"\.snd\0|dns\...\0\0",
    "caf": rb"caff\0\x01",
    "nistsphere": rb"NIST_1A\s",
    "flac": rb"fLaC[\0\x80]\0\0\x22",
    "ogg": rb"OggS\0",
    # HEIF and AVIF pictures are made of the same boxes.
    "mov": rb"\0...(?:ftyp(?!hei|hev|mif1|msf1|avi[fs]|crx )|moov|wide)|....mdat",
    "matroska": rb"\x1a\x45\xdf\xa3",
    "asf": rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",
    "avi": rb"RIFF....AVI ",
    "flv": rb"FLV\x01",
    "amr": rb"#!AMR",
    "ape": rb"MAC .[\x0e-\x10]",
    "wv": rb"wvpk....[\x02-\x10]\x04",
    "tta": rb"TTA1[\1\2]\0",
    "shn": rb"ajkg[\0-\3]",
    "ac3": rb"\x0b\x77...[\0-\x57]",
    "eac3": rb"\x0b\x77...[\x58-\x87]",
}
_MAGIC = re.compile(
    b"|".join(b"(?P<%b>%b)" % (name.encode(), magic) for name, magic in _MAGICS.items()), re.DOTALL
)


def format_of(start: bytes) -> str | None:
    """Returns the format that starts with these bytes. MP3 and AAC have no magic, so get None."""
    match = _MAGIC.match(start)
    return match.lastgroup if match else None


def is_playlist(start: bytes) -> bool:
    return start.removeprefix(b"\xef\xbb\xbf").startswith((b"#EXTM3U", b"ffconcat ", b"[playlist]"))


def rank_of(name: str) -> int:
    """Returns the position in `SUFFIXES` of a file name's group of suffixes, or `UNNAMED`."""
    name = name.lower()
    return next((rank for rank, group in enumerate(SUFFIXES) if name.endswith(group)), UNNAMED)


MAX_STRAY = 4096  # Taggers and padding leave a few unexplained bytes. More may well be audio.
_ID3 = re.compile(rb"ID3[\2-\4]..[\0-\x7f]{4}", re.DOTALL)
_SCAN = 2**16


class Stream(NamedTuple):
    """The bytes that one decoder reads. A file has several streams if files were joined."""

    format: str | None
    spans: Sequence[range]  # of the file's bytes
    is_open_ended: bool = False  # Its encoder could not seek back to write the true length.
    header: bytes = b""  # a repaired header, which goes before the spans
    least_samples: int = 0  # the count that the original header declared


class AudioFile:
    """An open audio file. It has one position, so only one reader may use it at a time."""

    def __init__(self, source: Source, buffer_size: int = 2**12) -> None:
        self.location, self.name, self.size = source.location, str(source.location), source.size
        self.left_out: list[str] = []  # any content that is neither decoded nor a tag
        self.channels = 0  # the most that any decoded block has had
        self._file = io.BufferedReader(Cursor(source), buffer_size)

    def read(self, at: int, size: int) -> bytes:
        self._file.seek(min(at, self.size))
        return self._file.read(size)

    def number(self, at: int, size: int, order: Any = "little") -> int:
        """Reads an integer from a header. Raises an error if the file ends before it."""
        self.require(at + size)
        return int.from_bytes(self.read(at, size), order)

    def open(self, stream: Stream) -> IO[bytes]:
        if list(stream.spans) == [range(self.size)]:
            self._file.seek(0)
            return self._file
        return io.BufferedReader(Cursor(_Spliced(self, stream)))

    def require(self, end: int) -> None:
        """Raises an error if the file ends before this offset."""
        if end > self.size:
            raise self.truncated(f"it needs at least {end:,} bytes, and has {self.size:,}")

    def truncated(self, cause: str) -> CorruptError:
        return CorruptError(f"{self.name}: the audio is truncated: {cause}. Copy the file again.")

    def damaged(self, at: int, cause: str) -> CorruptError:
        return CorruptError(f"{self.name}: the audio is damaged at byte {at:,}: {cause}.")

    def after_tags(self, at: int) -> int:
        """Returns the offset after any ID3 and APE tags, which any format may have."""
        while True:
            head = self.read(at, 32)
            if _ID3.match(head):
                size = sum(byte << 7 * n for n, byte in enumerate(head[9:5:-1]))
                at += size + (20 if head[5] & 0x10 else 10)
            elif head.startswith(b"APETAGEX") and len(head) == 32:
                at += 32 + (int.from_bytes(head[12:16], "little") if head[23] & 0x20 else 0)
            elif head.startswith(b"TAG+") and self.read(at + 227, 3) == b"TAG":
                at += 227
            elif head.startswith(b"TAG"):
                at += 128
            else:
                return at

    def before_tags(self, end: int) -> int:
        """Returns the offset before any tags that can be recognised from their end."""
        if end >= 128 and self.read(end - 128, 3) == b"TAG":
            end -= 128
        if end >= 32 and (footer := self.read(end - 32, 32)).startswith(b"APETAGEX"):
            end -= int.from_bytes(footer[12:16], "little") + (32 if footer[23] & 0x80 else 0)
        return max(end, 0)

    def after_zeros(self, at: int) -> int:
        while block := self.read(at, _SCAN):
            if rest := block.lstrip(b"\0"):
                return at + len(block) - len(rest)
            at += len(block)
        return at

    def account_for_rest(self, end: int, stop: int | None = None) -> None:
        """Raises an error unless only tags, padding or a few stray bytes follow the audio."""
        stop = self.size if stop is None else stop
        if end >= stop or (end := self.after_tags(end)) >= (stop := self.before_tags(stop)):
            return
        rest = f"{stop - end:,} bytes after the end of its audio, at byte {end:,}"
        if format_of(self.read(end, MAGIC_SIZE)):
            raise CorruptError(f"{self.name}: another file fills the {rest}. Split the two.")
        if stop - end <= MAX_STRAY or self.after_zeros(end) >= stop:
            if stop - end > 1:  # One byte pads a file to an even size.
                self.left_out.append(f"the {rest}")
            return
        raise CorruptError(
            f"{self.name}: there are {rest}. The file is damaged, or its header gives too short a "
            "length. Encode it again."
        )


class _Spliced(Source):
    """A stream's header and spans as one file. A read stops at the end of each of those parts."""

    def __init__(self, file: AudioFile, stream: Stream) -> None:
        self._file = file
        self._parts: list[bytes | range] = [stream.header, *stream.spans]
        self._starts = [0, *accumulate(map(len, self._parts))]
        self.location, self.size = file.location, self._starts[-1]
        self.version, self.version_tag, self.start = None, "", b""

    def read(self, offset: int, size: int) -> bytes:
        if not 0 <= offset < self.size:
            return b""
        number = bisect_right(self._starts, offset) - 1
        part = self._parts[number][offset - self._starts[number] :][:size]
        return part if isinstance(part, bytes) else self._file.read(part.start, len(part))
