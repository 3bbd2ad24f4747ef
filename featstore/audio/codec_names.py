"""Names a codec that nothing decodes. PyAV says only that it has no decoder."""

import re

from featstore.audio.file import AudioFile, Stream
from featstore.errors import quoted

_WINDOW = 2**22  # at each end of the file, since an MP4's description may come last
_FIELDS = {
    "wav": rb"fmt .{4}(?:\xfe\xff.{22})?(..)",
    "avi": rb"auds.{0,200}?strf.{4}(..)",
    "w64": rb"fmt .{20}(?:\xfe\xff.{22})?(..)",
    "aiff": rb"COMM.{22}(.{4})",
    "au": rb"\.snd.{8}(.{4})",
    "caf": rb"desc.{16}(.{4})",
    "nistsphere": rb"sample_coding -s\d+ (\S+)",
    "mov": rb"smhd.{0,400}?stsd.{12}(.{4})",
    "matroska": rb"\x86([\x82-\xc0]A_.{0,62})",
    "ogg": rb"OggS\0\x02.{20}\x01.\W?(\w+)",
}


def codec_name(file: AudioFile, stream: Stream) -> str:
    """As the header spells it."""
    span, pattern = stream.spans[0], _FIELDS.get(stream.format or "")
    for window in (span[:_WINDOW], span[-_WINDOW:]):
        data = file.read(window.start, len(window))
        if pattern and (match := re.search(pattern, data, re.DOTALL)):
            if stream.format in ("wav", "w64", "avi"):
                return f"WAVE format 0x{int.from_bytes(match[1], 'little'):04X}"
            if stream.format == "au":
                return f"AU encoding {int.from_bytes(match[1], 'big')}"
            if stream.format == "matroska":  # The name's length comes first.
                return quoted(match[1][1 : match[1][0] - 0x7F].decode(errors="replace"))
            return quoted(match[1].decode(errors="replace"))
    return "which its header does not name"
