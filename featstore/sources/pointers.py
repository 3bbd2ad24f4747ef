"""Files that stand in for data which was never downloaded. What they name is never fetched."""

import re

from featstore.errors import WrongKindError
from featstore.storage.source import Source

POINTER = "pointer"  # their kind
_MAX_BYTES = 1024  # by Git LFS's specification
_STARTS = (b"version ", b"/annex/objects/", b"\xef\xbb\xbfversion ")
_LFS = re.compile(rb"version \S+\s+(?:ext-\S+ \S+\s+)*oid sha256:")


def pointer_cause(source: Source) -> str | None:
    """Returns an error message if the file is a Git LFS or git-annex pointer, and else None."""
    if source.size > _MAX_BYTES or not source.start.startswith(_STARTS):
        return None
    if source.start.startswith(b"/annex/"):
        tool, command = "git-annex", "git annex get"
    elif _LFS.search(source.read(0, _MAX_BYTES)):
        tool, command = "Git LFS", "git lfs pull"
    else:
        return None
    return (
        f"{source.location}: this is a {tool} pointer, not the data that it stands for. Run "
        f"`{command}` in its repository."
    )


def refuse_pointer(source: Source) -> None:
    if cause := pointer_cause(source):
        raise WrongKindError(cause)
