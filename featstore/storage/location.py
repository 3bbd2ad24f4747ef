"""Where a file is: a local path, or a URL with its options."""

import os
import re
from collections.abc import Mapping
from typing import Any

from featstore.errors import UnsupportedError, UsageError

PathLike = str | os.PathLike[str]
Options = Mapping[str, Any] | None

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(::.*)?://")
# A password may hold slashes. A colon may also start a port, or join a chain of URLs.
_PASSWORD = re.compile(r"(?<=://)[^/\s:@\[]*:(?!:|\d+[/?#])[^\s@]*(?:@[^/\s@]*)*@")
# On the web a bare user may be a token. Elsewhere it is part of the name, as Azure's container is.
_WEB_USER = re.compile(r"(https?://)[^/\s]*@", re.IGNORECASE)
_WEB_QUERY = re.compile(r"(https?://[^\s?#]*)[?#]\S*", re.IGNORECASE)
# A question mark with no equals sign after it is a glob's.
_QUERY = re.compile(r"(://[^\s?]*)\?(?!versionId=[^&\s]*(?:\s|$))[^\s=/]*=\S*")
_VERSION_MARK = "?versionId="
_HTTP = re.compile(r"https?://", re.IGNORECASE)


def is_url(path: str) -> bool:
    return "://" in path and bool(_URL.match(path)) and not path.startswith("file://")


def is_relative(path: str) -> bool:
    """Whether it means something only together with a folder."""
    return not os.path.isabs(path) and not is_url(path)


def redact(text: str) -> str:
    """The text without the passwords and signatures of the URLs in it."""
    if "://" in text:
        text = _PASSWORD.sub("", text)
        for pattern in (_WEB_USER, _WEB_QUERY, _QUERY):
            text = pattern.sub(r"\1", text)
    return text


def _local_path(text: str) -> str:
    """A file that is really named `~`, or with a percent sign, is still found."""
    from urllib.parse import unquote

    literal = re.sub("^file://(localhost(?=/))?", "", text)
    meant = (
        os.path.expanduser(text) if literal == text else unquote(literal, errors="surrogateescape")
    )
    return literal if "\0" in meant or (meant != literal and os.path.lexists(literal)) else meant


class Location:
    """Making one costs next to no I/O. `path` may hold secrets: messages use `str(location)`.

    `is_remote` and `is_http` say how it is spelt, and are for this package. Others ask its backend.
    """

    __slots__ = ("is_http", "is_remote", "key", "name", "options", "path")

    def __init__(self, path: PathLike, options: Options = None) -> None:
        try:
            text = os.fsdecode(path)
        except TypeError:
            raise UnsupportedError(
                f"expected a path or a URL, not {type(path).__name__}."
            ) from None
        if not text or "\0" in text:
            raise UsageError(f"{text!r} is not a path.")
        self.is_remote = is_url(text)
        self.is_http = self.is_remote and bool(_HTTP.match(text))
        self.options = dict(options) if options and self.is_remote else {}
        if self.is_remote:
            self.path = text
            self.name = redact(text).partition("?")[0] if self.is_http else redact(text)
        else:
            self.name = _local_path(text) if text.startswith(("~", "file://")) else text
            # Absolute, so that a later change of directory does not change the file.
            self.path = self.name if self.name[:1] == "/" else os.path.join(os.getcwd(), self.name)
        # Two sets of credentials never share a handle.
        self.key = f"{self.path}\0{sorted(self.options.items())}" if self.options else self.path

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"Location({self.name!r})"

    @property
    def given(self) -> str:
        """What opens it again under the same name. It may hold secrets."""
        return self.path if self.is_remote else self.name

    @property
    def scheme(self) -> str:
        """Of a URL, in lower case. That of a chain has all up to its first `://`."""
        return self.path.partition("://")[0].lower()

    @property
    def version_id(self) -> str | None:
        """Of the one version of an S3 object that the URL names."""
        head, mark, version = self.path.partition(_VERSION_MARK)
        return version if mark and head.startswith(("s3://", "s3a://")) else None

    @property
    def inner(self) -> str:
        """The part of a chained URL that its file system takes as the path."""
        return self._stem().rpartition("::")[2]

    @property
    def basename(self) -> str:
        name = (redact(self._stem()) if self.is_remote else os.path.abspath(self.path)).rstrip("/")
        name = name.rpartition("/")[2]
        if self.is_http:
            from urllib.parse import unquote

            return unquote(name)
        return name

    @property
    def parent(self) -> "Location":
        if self.is_remote:
            folder = self._stem().rstrip("/").rpartition("/")[0]
            is_versioned = self.version_id is not None  # A version holds for one object alone.
            return Location(folder, self.options) if is_versioned else self._edited(folder)
        return self._local(os.path.dirname(self.name) or ".", os.path.dirname(self.path))

    def join(self, relative: str) -> "Location":
        if not self.is_remote:
            return self._local(os.path.join(self.name, relative), os.path.join(self.path, relative))
        if self.is_http:
            from urllib.parse import quote

            relative = quote(relative)
        return self._edited(f"{self._stem().rstrip('/')}/{relative}")

    def with_suffix(self, suffix: str) -> "Location":
        """Adds the suffix where the name lacks it."""
        if (self._stem() if self.is_remote else self.name).endswith(suffix):
            return self
        if self.is_remote:
            return self._edited(self._stem().rstrip("/") + suffix)
        return self._local(self.name.rstrip("/") + suffix, self.path.rstrip("/") + suffix)

    def _stem(self) -> str:
        """A URL up to its query, or in a chain such as `zip://a::s3://b`, up to the outer file."""
        if self.version_id is not None:
            return self.path.partition(_VERSION_MARK)[0]
        head, scheme, rest = self.path.partition("://")
        return head + scheme + rest.partition("?" if self.is_http else "::")[0]

    def _edited(self, stem: str) -> "Location":
        """Keeps the query, since a token for a folder holds for the files in it."""
        return Location(stem + self.path[len(self._stem()) :], self.options)

    @staticmethod
    def _local(name: str, path: str) -> "Location":
        location = Location(path)
        location.name = name
        return location
