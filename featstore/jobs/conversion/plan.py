"""The items that a conversion will store, and the checks that run before it writes any."""

import io
import math
import pickle
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from featstore.codecs.arrays import TemporaryChunks
from featstore.errors import FeatstoreError, UsageError
from featstore.format import zstd
from featstore.format.dtypes import is_float
from featstore.format.fields import PLAIN_FIELDS, Fields, describe_fields, difference
from featstore.groups import Group, LeftOut, Scan, layout_of
from featstore.jobs.history import History
from featstore.jobs.report import ConversionReport, Failure, Report, report_failure
from featstore.runs import PAGE_BYTES, PAGE_RECORDS
from featstore.sources.foreign import cannot_read
from featstore.storage.location import Location

_DRY_RUN_ITEMS = 10_000  # A dry run describes this many items, and only counts the rest.
# A pickler keeps all its objects alive, so a large page costs much in garbage collection.
_LEAST_PAGE_BYTES = 2**14
_UNKNOWN_BYTES = 2**20  # of a value whose size shows only when it is read, as lilcom features do
_SAME_FIELDS_ADVICE = (
    "Everything in a store has the same fields: convert them to separate stores, and use "
    "featstore.join to read those together. Or choose the fields, with --datasets or --columns."
)


class Plan:
    """The groups of a scan, kept in a temporary file. It can be iterated many times.

    This way the sources are scanned once, memory stays bounded, and no source is open when the
    workers fork. The file has no name, so only our own pickles are ever loaded from it.
    """

    def __init__(self, scan: Scan, report: Report, puts_largest_first: bool) -> None:
        """Runs the scan. What it leaves out goes into the report.

        A sample's length is that of its first array. Where the order of the fields means nothing,
        `puts_largest_first` makes that the field with the most bytes in all the samples.
        """
        self._puts_largest_first = puts_largest_first
        self._bytes_by_field: Counter[str] = Counter()
        self.item_count = 0
        self.is_ordered = False  # whether any group is
        self._first: Group | None = None
        self._pages = TemporaryChunks(None)
        try:
            for page in _pickled_pages(self._checked_groups(scan, report)):
                self._pages.append(zstd.compress(page))
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> Iterator[Group]:
        for page in self._pages:
            unpickler = pickle.Unpickler(io.BytesIO(zstd.decompress(page, 0, 2**40)))
            while (group := unpickler.load()) is not None:
                yield replace(group, fields=self.fields) if self._bytes_by_field else group

    @property
    def fields(self) -> Fields:
        """The fields that all the items have."""
        fields = self._first.fields if self._first else PLAIN_FIELDS
        largest = [name for name, _ in self._bytes_by_field.most_common(1)]
        return tuple(sorted(fields, key=lambda field: field.name not in largest))

    def example_field(self) -> str:
        """Returns a field for advice on rounding to name: the largest that holds floats."""
        sizes = {}
        for field in self.fields:
            if self._first and field.is_array:
                layout = self._first.column(field).layout(0)
                if layout is None or is_float(layout.dtype):
                    sizes[field.name] = layout.nbytes if layout else 0
        return max(sizes, key=sizes.__getitem__, default="NAME")

    def check_destination(self, dest: Location) -> None:
        """Refuses items whose fields differ from those of the store.

        The job would refuse them too, for coming from other sources, but could not name the field.
        """
        stored_fields = None
        with suppress(FeatstoreError):  # The job reports or repairs a store that does not open.
            stored_fields = History.of(dest).fields
        if self._first and stored_fields:
            _check_same_fields(self._first, stored_fields, str(dest))

    def describe(self, report: ConversionReport) -> None:
        """Fills in the report of a dry run."""
        for group in self:
            layouts = [group.column(f).common_layout for f in group.fields if f.is_array]
            if len(report.planned) >= _DRY_RUN_ITEMS and all(layouts):
                row_values = sum(math.prod(layout.shape) for layout in layouts if layout)
                report.values += len(group) * row_values
                continue
            for item in range(len(group)):
                try:
                    _describe_item(group, item, report)
                except FeatstoreError as error:
                    report_failure(report, group.id(item), str(error))

    def close(self) -> None:
        self._pages.close()

    def _checked_groups(self, scan: Scan, report: Report) -> Iterator[Group]:
        for group in scan:
            if isinstance(group, LeftOut):
                _report_left_out(report, group)
                continue
            if self._first is None:
                self._first = group
            elif group.fields != self._first.fields:
                _check_same_fields(
                    group, self._first.fields, self._first.describe(self._first.id(0))
                )
            for field in group.fields if self._puts_largest_first else ():
                if field.is_array:
                    layouts = map(group.column(field).layout, range(len(group)))
                    sizes = (layout.nbytes if layout else _UNKNOWN_BYTES for layout in layouts)
                    self._bytes_by_field[field.name] += sum(sizes)
            self.item_count += len(group)
            self.is_ordered |= group.is_ordered
            yield group


def _report_left_out(report: Report, left_out: LeftOut) -> None:
    origin, reason, advice = left_out.origin, left_out.reason, left_out.advice
    if left_out.is_failure:
        report_failure(report, origin, reason)
    elif left_out.holds_numbers:
        report_failure(report, origin, cannot_read(origin, reason, advice, bool(left_out.id)))
    else:
        report.left_out.append(Failure(origin, f"{reason}. {advice}." if advice else reason))


def _pickled_pages(groups: Iterator[Group]) -> Iterator[bytes]:
    """Yields pages that each hold the pickles of some groups, and then that of None.

    A page has one pickler, so an object that its groups share is stored once and stays shared.
    """
    for first in groups:
        buffer = io.BytesIO()
        pickler = pickle.Pickler(buffer, pickle.HIGHEST_PROTOCOL)
        pickler.dump(first)
        # The first group does not count: it may carry something large that the others refer to.
        limit = buffer.tell() + min(PAGE_BYTES, buffer.tell() + _LEAST_PAGE_BYTES)
        for group in islice(groups, PAGE_RECORDS - 1):
            pickler.dump(group)
            if buffer.tell() >= limit:
                break
        pickler.dump(None)
        yield buffer.getvalue()


def _check_same_fields(group: Group, fields: Fields, owner: str) -> None:
    if problem := difference(group.fields, fields, owner):
        raise UsageError(f"{group.describe(group.id(0))} {problem}. {_SAME_FIELDS_ADVICE}")


def _describe_item(group: Group, item: int, report: ConversionReport) -> None:
    layouts = {f.name: layout_of(group.column(f), item) for f in group.fields if f.is_array}
    report.values += sum(math.prod(layout.shape) for layout in layouts.values())
    if len(report.planned) >= _DRY_RUN_ITEMS:
        return
    arrays: dict[str, dict[str, Any]] = {
        name: {"shape": layout.shape, "dtype": str(layout.dtype), "bytes": layout.nbytes}
        for name, layout in layouts.items()
    }
    size = sum(layout.nbytes for layout in layouts.values())
    report.planned.append(
        {"id": group.id(item), **describe_fields(group.fields, arrays), "bytes": size}
    )
