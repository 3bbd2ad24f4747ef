"""Tells an audio file's format by its first bytes, and its standing in a folder by its name."""

import re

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
    """MP3 and AAC have no magic: `mpeg` finds their frames."""
    match = _MAGIC.match(start)
    return match.lastgroup if match else None


def is_playlist(start: bytes) -> bool:
    return start.removeprefix(b"\xef\xbb\xbf").startswith((b"#EXTM3U", b"ffconcat ", b"[playlist]"))


def rank_of(name: str) -> int:
    name = name.lower()
    return next((rank for rank, group in enumerate(SUFFIXES) if name.endswith(group)), UNNAMED)
