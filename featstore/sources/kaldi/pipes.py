"""The two commands that Kaldi's recipes put in a `wav.scp` only to decode a file. None is run."""

import posixpath
import re
import shlex
from typing import NamedTuple

_FLAC_FLAGS = {"--stdout": "-c", "--decode": "-d", "--silent": "-s", "--totally-silent": "-s"}
_SPHERE_FLAG = re.compile(r"-p|-f ?(?P<format>wav|rif)|-c ?(?P<channel>[12])")


class Decoded(NamedTuple):
    path: str
    channel: int | None  # from 0, where the command chooses one


def decoded_file(command: str) -> Decoded | None:
    """Returns the file that a `flac` or `sph2pipe` command would decode, or None for any other.

    Kaldi's recipes put `flac -c -d -s FILE` and `sph2pipe -f wav [-p] [-c N] FILE` in a `wav.scp`
    only to decode a file. We read that file ourselves, and run nothing.
    """
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    try:
        program, *flags, path = lexer
    except ValueError:
        return None
    if re.search(r"[$`\0]", command) or re.match(r"-|[();<>|&]*$", path):
        return None
    if posixpath.basename(program) == "flac" and _only_decodes(flags):
        return Decoded(path, None)
    if posixpath.basename(program) == "sph2pipe":
        return _from_sphere(path, " ".join(flags))
    return None


def _only_decodes(flags: list[str]) -> bool:
    short = [_FLAC_FLAGS.get(flag, flag) for flag in flags]
    is_known = all(re.fullmatch("-[cds]+", flag) for flag in short)
    return is_known and {"c", "d"} <= set("".join(short))


def _from_sphere(path: str, flags: str) -> Decoded | None:
    found = list(_SPHERE_FLAG.finditer(flags))
    channels = [int(match["channel"]) - 1 for match in found if match["channel"]]
    if " ".join(match[0] for match in found) != flags or len(channels) > 1:
        return None
    is_wav = any(match["format"] for match in found)
    return Decoded(path, channels[0] if channels else None) if is_wav else None
