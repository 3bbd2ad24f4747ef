"""What a conversion would store, for `--dry-run`."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from featstore.errors import FeatstoreError
from featstore.jobs.conversion.accounting import fail, taken
from featstore.jobs.packs import array_values
from featstore.jobs.report import ConversionReport
from featstore.sources.items import Convertible, Listed, SourceItem, SourceRows, SourceSample

_MAX_PLANNED = 10_000


def plan(items: Iterable[Listed], report: ConversionReport) -> None:
    for item in _singly_while_listed(items, report):
        try:
            if isinstance(item, SourceSample):
                planned, values = _planned_sample(item)
            else:
                planned = _planned_array(item)
                values = math.prod(planned["shape"])
        except FeatstoreError as error:
            fail(report, item.id, str(error))
            continue
        report.values += values
        if len(report.planned) < _MAX_PLANNED:
            report.planned.append({"id": item.id, **planned})


def _singly_while_listed(
    items: Iterable[Listed], report: ConversionReport
) -> Iterator[Convertible]:
    """Once the plan lists no more, a block only adds its values to the report."""
    for item in items:
        if not isinstance(item, SourceRows):
            yield item
        elif len(report.planned) < _MAX_PLANNED:
            yield from taken(item.each(), report)
        else:
            report.values += len(item) * array_values(item.table.fields, item.table.layouts)


def _planned_array(item: SourceItem) -> dict[str, Any]:
    if item.shape is None:
        layout = item.fetch(0, None).layout
        item = item._replace(shape=layout.shape, dtype=layout.dtype)
    return {"shape": item.shape, "dtype": str(item.dtype), "bytes": item.nbytes}


def _planned_sample(sample: SourceSample) -> tuple[dict[str, Any], int]:
    """With the number of values in its arrays."""
    arrays = {name: _planned_array(item) for name, item in sample.arrays().items()}
    fields = {f.name: {"kind": f.kind.value, **arrays.get(f.name, {})} for f in sample.fields}
    planned = {"fields": fields, "bytes": sum(array["bytes"] or 0 for array in arrays.values())}
    return planned, sum(math.prod(array["shape"]) for array in arrays.values())
