"""The steps of a batch: plan, fetch, check, decode and assemble.

A step never raises for one item. It notes the failure, and goes on with the others.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from featstore.errors import FeatstoreError
from featstore.format.dtypes import DType
from featstore.format.layout import Array
from featstore.reading.files import OpenFile
from featstore.reading.requests import Form, Requests
from featstore.storage.source import Source

Failures = dict[int, FeatstoreError]  # by item


class Measures(NamedTuple):
    """The entries of an item that has failed mean nothing."""

    lengths: Any  # a list or an array of integers, as is `form_of`
    forms: list[Form]  # each once
    form_of: Any  # a place in `forms`


class Fetcher(Protocol):
    """Files and items are numbered as in the requests that it was made from."""

    def begin(self, file: int, opened: OpenFile) -> None:
        """Plans the reads of a file's items, and forgets any earlier ones."""

    def read(self, file: int, source: Source, must_wait: bool) -> bool:
        """Fetches from a local file. True if it has asked the disk, and must be called again."""

    def wanted(self, file: int) -> Sequence[tuple[int, int]]:
        """The offset and size of each range to fetch next, for one who fetches them itself."""

    def feed(self, file: int, answers: Sequence[bytes]) -> None: ...

    def take_failures(self) -> Failures:
        """Those since the last call."""


class Pipeline(Fetcher, Protocol):
    def can_cast(self, dtype: DType, to: DType) -> bool:
        """Whether `decode` can give the second dtype for items of the first."""

    def measure(self) -> Measures: ...

    def decode_joined(self, joined: Array, items: Sequence[int]) -> None:
        """The items' frames follow each other in `joined`, of their dtype or as `can_cast` lets."""

    def decode(
        self,
        batch: Array | None,
        rows: Sequence[int],
        padding: Array | None,
        apart: dict[int, Array],
        cast_to: DType | None = None,
    ) -> None:
        """Row n of `batch` gets item `rows[n]` and its padding, or for -1, nothing.

        Each array of `apart` gets its item, and has just its shape and dtype. With no batch, all
        may have the dtype `cast_to` instead, where `can_cast` allows it.
        """


class Fetched(Protocol):
    """What decoding needs of a `Fetching`."""

    @property
    def requests(self) -> Requests: ...

    @property
    def pipeline(self) -> Pipeline: ...

    @property
    def errors(self) -> Failures: ...

    def settle(self) -> bool: ...

    def raise_first(self, items: Iterable[int] | None = None) -> None: ...
