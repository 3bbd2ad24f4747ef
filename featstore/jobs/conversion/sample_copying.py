"""Converts a task's samples: each field as a plain array would be, and then all in one write."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import NamedTuple

from featstore.codecs.arrays import Encoded
from featstore.codecs.samples import EncodedSample, small_slot
from featstore.codecs.spool import Spool
from featstore.errors import FeatstoreError, placed, quoted
from featstore.format.fields import Field
from featstore.format.text import encode_attrs
from featstore.jobs import worker
from featstore.jobs.conversion import copying
from featstore.jobs.conversion.copying import (
    FetchedItem,
    Ready,
    Spooled,
    bytes_in_memory,
    costing_only,
)
from featstore.jobs.conversion.field_recoding import FieldRecoding
from featstore.jobs.output import JobWriter
from featstore.runs import bounded_runs
from featstore.sources.items import SourceItem, SourceSample

_SPOOLED_BYTES = 2**18  # A field of a large sample is worth a temporary file from this size on.


class _FetchedSample(NamedTuple):
    sample: SourceSample
    fetched: Mapping[str, FetchedItem]


class _ReadySample(NamedTuple):
    sample: SourceSample
    made: Mapping[str, Ready | Spooled]


@dataclass
class SampleConversion(worker.Work):
    recoding: FieldRecoding
    uses_thread_pools = False

    def tasks(self, items: Iterator[worker.Item]) -> Iterator[worker.Task]:
        return bounded_runs(
            items, lambda pair: bytes_in_memory(pair[1]), copying.TASK_ITEMS, copying.PIECE_BYTES
        )

    def run(self, task: worker.Task, output: JobWriter) -> None:
        for is_large, samples in groupby((sample for _, sample in task), _is_large):
            group = []
            for sample in samples:
                with costing_only(sample, output):
                    if is_large:
                        self._stream(sample, output)
                    else:
                        fetched = {f.name: self._fetch(f, item) for f, item in self._items(sample)}
                        group.append(_FetchedSample(sample, fetched))
            for ready in worker.together_or_alone(
                partial(_prepare, output),
                copying.unchanged(group, lambda one: one.sample, output),
                lambda one: costing_only(one.sample, output),
            ):
                with worker.costing_only(ready.sample.id, output):
                    _write(ready, output)

    def _items(self, sample: SourceSample) -> Iterator[tuple[Field, SourceItem]]:
        for field in sample.fields:
            if isinstance(item := sample.values[field.name], SourceItem):
                axis = self.recoding.time_axis(field.name)
                yield field, item if axis is None else item._replace(time_axis=axis)

    def _fetch(self, field: Field, item: SourceItem) -> FetchedItem:
        with _naming(field.name):
            whole = item.fetch(None, None)._replace(place=item.origin)
        return FetchedItem(item, whole, self.recoding.of(field), field.name)

    def _stream(self, sample: SourceSample, output: JobWriter) -> None:
        made: dict[str, Ready | Spooled] = {}
        with ExitStack() as spools:
            for field, item in self._items(sample):
                if (item.nbytes or 0) < _SPOOLED_BYTES or item.time_axis is not None:
                    (made[field.name],) = _prepare_field(output, self._fetch(field, item))
                    continue
                with _naming(field.name):
                    first, recoding = item.fetch(0, 0), self.recoding.of(field)
                    made[field.name] = one = copying.spool(
                        item, first, recoding, output, field.name
                    )
                spools.enter_context(one.record)
            _write(_ReadySample(sample, made), output, is_streamed=True)


def _is_large(sample: SourceSample) -> bool:
    return sum(item.nbytes or 0 for item in sample.items().values()) > 2 * copying.PIECE_BYTES


def _prepare(output: JobWriter, group: Sequence[_FetchedSample]) -> list[_ReadySample]:
    arrays = [fetched for one in group for fetched in one.fetched.values()]
    if len(group) > 1:
        made = iter(copying.prepare(output, arrays))
    else:  # An error can then name its field.
        made = (ready for fetched in arrays for ready in _prepare_field(output, fetched))
    return [_ReadySample(one.sample, {name: next(made) for name in one.fetched}) for one in group]


def _prepare_field(output: JobWriter, fetched: FetchedItem) -> list[Ready]:
    with _naming(fetched.field):
        return copying.prepare(output, [fetched])


def _write(ready: _ReadySample, output: JobWriter, is_streamed: bool = False) -> None:
    sample, made = ready
    slots: list[bytes | Encoded | Spool] = [b""] * len(sample.fields)
    for name, _, slot in sample.fields:
        value = sample.values[name]
        slots[slot] = made[name].record if isinstance(value, SourceItem) else small_slot(value)

    def read_back(keys: dict[str, str]) -> None:
        errors = [one.read_back(output, keys[name]) for name, one in made.items()]
        if is_streamed:
            copying.check_unchanged(sample)
        for own in errors:
            output.report.note_error(sample.id, *own)

    encoded = EncodedSample(sample.fields, slots, {})
    output.add_sample(sample.id, encode_attrs(sample.attrs), encoded, read_back)


@contextmanager
def _naming(field: str | None) -> Iterator[None]:
    try:
        yield
    except FeatstoreError as error:
        if f"field {quoted(field)}" in str(error):
            raise
        raise placed(error, f"field {quoted(field)}") from None
