"""Where a file is: a local path or a URL with its options, and the cache to read it through."""

import os
import re
import time
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from featstore import system
from featstore.arguments import as_integer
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
    """Returns whether the path is neither absolute nor a URL."""
    return not (os.path.isabs(path) or path.startswith("/") or is_url(path))


def redact(text: str) -> str:
    """Returns the text without the passwords and signatures of the URLs in it."""
    if "://" in text:
        text = _PASSWORD.sub("", text)
        for pattern in (_WEB_USER, _WEB_QUERY, _QUERY):
            text = pattern.sub(r"\1", text)
    return text


def _local_path(text: str) -> str:
    """Expands `~` and `file://`, unless a file really has the literal name."""
    if text.startswith("~"):
        literal, meant = text, os.path.expanduser(text)
    else:
        literal = system.path_in_url(re.sub("^file://(localhost(?=/))?", "", text))
        meant = unquote(literal, errors="surrogateescape")
    return literal if "\0" in meant or (meant != literal and os.path.lexists(literal)) else meant


class Location:
    """A local path or a URL. Its `path` may hold secrets, so messages use `str(location)`.

    Creating one does almost no I/O. A file that `is_local` is on a disk or a mount of this machine.
    It has a path that other libraries can use, can be locked, grows in place, and is cheap to look
    at. Any other is written elsewhere and appears whole, and its requests are retried.
    """

    __slots__ = ("is_direct", "is_http", "is_local", "key", "name", "options", "path")

    def __init__(self, path: PathLike, options: Options = None) -> None:
        try:
            text = os.fsdecode(path)
        except TypeError:
            raise UnsupportedError(
                f"expected a path or a URL, not {type(path).__name__}."
            ) from None
        if not text or "\0" in text:
            raise UsageError(f"{text!r} is not a path.")
        self.is_local = not is_url(text)
        self.is_direct = self.is_local  # whether the kernel reads it, with no cache in between
        self.is_http = not self.is_local and bool(_HTTP.match(text))
        self.options = dict(options) if options and not self.is_local else {}
        if not self.is_local:
            self.path = text
            self.name = redact(text).partition("?")[0] if self.is_http else redact(text)
        else:
            self.name = _local_path(text) if text.startswith(("~", "file://")) else text
            # Absolute, so that a later change of directory does not change the file.
            self.path = system.absolute(self.name)
        # Two sets of credentials never share a handle.
        self.key = f"{self.path}\0{sorted(self.options.items())}" if self.options else self.path

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"Location({self.name!r})"

    @property
    def given(self) -> str:
        """The text that opens the file again under the same name. It may hold secrets."""
        return self.name if self.is_local else self.path

    @property
    def scheme(self) -> str:
        """A URL's scheme in lower case. For a chain of URLs, everything before the first `://`."""
        return self.path.partition("://")[0].lower()

    @property
    def version_id(self) -> str | None:
        """The version of an S3 object that the URL names, if any."""
        head, mark, version = self.path.partition(_VERSION_MARK)
        return version if mark and head.startswith(("s3://", "s3a://")) else None

    @property
    def inner(self) -> str:
        """The part of a chained URL that its file system takes as the path."""
        return self._stem().rpartition("::")[2]

    @property
    def basename(self) -> str:
        if self.is_local:
            return os.path.basename(os.path.abspath(self.path))
        name = redact(self._stem()).rstrip("/").rpartition("/")[2]
        return unquote(name) if self.is_http else name

    @property
    def parent(self) -> "Location":
        if not self.is_local:
            folder = self._stem().rstrip("/").rpartition("/")[0]
            # A version identifies one object, so the parent must not keep it.
            is_versioned = self.version_id is not None
            return Location(folder, self.options) if is_versioned else self._with_stem(folder)
        return self._local(os.path.dirname(self.name) or ".", os.path.dirname(self.path))

    def join(self, relative: str) -> "Location":
        if self.is_local:
            name = self.in_own_style(os.path.join(self.name, relative))
            return self._local(name, os.path.join(self.path, relative))
        if self.is_http:
            relative = quote(relative)
        return self._with_stem(f"{self._stem().rstrip('/')}/{relative}")

    def in_own_style(self, path: str) -> str:
        """Spells a local path with backslashes only if this one has them, and they separate."""
        return path.replace("/", os.sep) if "\\" in self.name else system.with_slashes(path)

    def with_suffix(self, suffix: str) -> "Location":
        """Adds the suffix where the name lacks it."""
        if (self.name if self.is_local else self._stem()).endswith(suffix):
            return self
        if not self.is_local:
            return self._with_stem(self._stem().rstrip("/") + suffix)
        name, path = self.name.rstrip(system.SEPARATORS), self.path.rstrip(system.SEPARATORS)
        return self._local(name + suffix, path + suffix)

    def _stem(self) -> str:
        """Returns a URL without its query, or the first link of a chain like `zip://a::s3://b`."""
        if self.version_id is not None:
            return self.path.partition(_VERSION_MARK)[0]
        head, scheme, rest = self.path.partition("://")
        return head + scheme + rest.partition("?" if self.is_http else "::")[0]

    def _with_stem(self, stem: str) -> "Location":
        """Replaces the stem but keeps the query, since a folder's token also covers its files."""
        return Location(stem + self.path[len(self._stem()) :], self.options)

    @staticmethod
    def _local(name: str, path: str) -> "Location":
        location = Location(path)
        location.name = name
        return location


class CacheOptions(NamedTuple):
    """The settings of a disk cache."""

    folder: str
    limit: int | None  # in bytes
    since: float  # Files read since this time are in use, and are not evicted.

    @classmethod
    def of(cls, cache: PathLike | None, cache_bytes: int | None) -> "CacheOptions | None":
        if cache is None:
            if cache_bytes is not None:
                raise UsageError("cache_bytes goes with cache=, the folder to keep the cache in.")
            return None
        if not (folder := Location(cache)).is_local:
            raise UsageError(f"{folder}: a cache is a folder on this machine.")
        limit = None if cache_bytes is None else as_integer("cache_bytes", cache_bytes, 0)
        return cls(os.path.normpath(folder.path), limit, time.time())


class CachedLocation(Location):
    """A file that is read through a cache. Derived locations, such as its parent, have none."""

    __slots__ = ("cache", "origin", "store")

    def __init__(self, origin: Location, cache: CacheOptions, store: Location) -> None:
        """The files of one `store` do not evict each other."""
        for name in Location.__slots__:
            setattr(self, name, getattr(origin, name))
        self.key, self.is_direct = f"{origin.key}\0{cache}", False
        self.origin, self.cache, self.store = origin, cache, store


def through(cache: CacheOptions | None, file: Location, store: Location | None = None) -> Location:
    """Returns the file's location as read through the cache, if there is one."""
    return file if cache is None else CachedLocation(file, cache, store or file.parent)
