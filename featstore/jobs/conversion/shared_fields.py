"""Stops a conversion before it writes, unless all that it would store has one set of fields."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from featstore.errors import FeatstoreError, UsageError
from featstore.format.fields import Fields, difference
from featstore.sources.items import Listed, SourceRows, SourceSample
from featstore.sources.parquet.tables import ArrowRows
from featstore.storage.handles import default_cache
from featstore.storage.location import Location
from featstore.store.catalog import Catalog
from featstore.store.members import Scope
from featstore.store.view import View

_ADVICE = (
    "Everything in a store has the same fields: convert them to separate stores, and use "
    "featstore.join to read those together. Or choose the fields, with --datasets or --columns."
)


class SharedFields:
    def __init__(self) -> None:
        self.fields: Fields = ()
        self.has_tables = False
        self._first = ""  # the origin of the item that they come from

    def watch(self, items: Iterable[Listed]) -> Iterator[Listed]:
        for item in items:
            fields = item.fields if isinstance(item, SourceSample) else ()
            fields = item.table.fields if isinstance(item, SourceRows) else fields
            self.has_tables |= isinstance(item, SourceRows) and isinstance(item.table, ArrowRows)
            if not self._first:
                self.fields, self._first = fields, item.origin
            elif fields != self.fields and (
                problem := difference(fields, self.fields, self._first)
            ):
                raise UsageError(f"{item.origin} {problem}. {_ADVICE}")
            yield item

    def check_destination(self, dest: Location) -> None:
        """The job would refuse it too, for having other sources, but could not name the field."""
        problem = None
        if self.fields:
            # The job reports, or repairs, whatever keeps it from being opened.
            with suppress(FeatstoreError):
                held = View(Catalog(Scope(dest), is_live=True), default_cache())
                if len(held):
                    problem = difference(self.fields, held.fields, str(dest))
        if problem:
            raise UsageError(f"{self._first} {problem}. {_ADVICE}")
