"""Reads items from several stores as one batch, for `featstore.concat`.

The stores may hold a field in different slots, so each gets a pipeline of its own.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from featstore.format.dtypes import DType
from featstore.format.fields import Field
from featstore.format.layout import Array, Layout
from featstore.reading.fetching import Failures
from featstore.reading.pipeline import Items, ItemsFailed, Pipeline
from featstore.reading.requests import Ends, FieldRead, Form, Measures, Requests
from featstore.runs import stretches
from featstore.storage.handles import HandleCache


class Link(NamedTuple):
    """The items of a read that are in one store."""

    items: Array  # ascending
    requests: Requests
    fields: Mapping[str, Field]  # as this store has them, by the name of the field that is read
    handles: HandleCache


class ChainedRequests(Requests):
    """The items of such a read. Each store's own lookup follows the items that have moved."""

    def __init__(self, links: Sequence[Link], usual_form: Callable[[Field], Form | None]) -> None:
        super().__init__((), (), [""] * sum(len(link.items) for link in links))
        self.links, self._usual_form = links, usual_form
        self.link_of, self.number_in_link = np.empty((2, len(self.keys)), np.int64)
        for number, link in enumerate(links):
            self.link_of[link.items] = number
            self.number_in_link[link.items] = np.arange(len(link.items))

    def locate(self, item: int) -> tuple[int, int]:
        return int(self.link_of[item]), int(self.number_in_link[item])

    def was_replaced(self, item: int) -> bool:
        link, own = self.locate(item)
        return self.links[link].requests.was_replaced(own)

    def usual_form(self, field: Field) -> Form | None:
        return self._usual_form(field)

    def origin(self, item: int, field: Field | None = None) -> str:
        link, own = self.locate(item)
        _, requests, fields, _ = self.links[link]
        return requests.origin(own, field and fields.get(field.name, field))


class ChainedPipeline:
    """Several pipelines, behind those methods of a `Pipeline` that assembly calls."""

    number = 0

    def __init__(
        self, requests: ChainedRequests, fields: Sequence[FieldRead], threads: int
    ) -> None:
        self.requests = requests
        self._pipelines = [
            Pipeline(link.requests, [_for_link(one, link) for one in fields], link.handles, threads)
            for link in requests.links
        ]
        self._gather_errors()

    def confirm(self) -> None:
        """Asks every pipeline, since an item that has failed unnoticed cannot be decoded again."""
        has_failed = False
        for pipeline in self._pipelines:
            try:
                pipeline.confirm()
            except ItemsFailed:
                has_failed = True
        if has_failed:
            self._gather_errors()
            raise ItemsFailed

    def reject(self, failures: Failures) -> NoReturn:
        for item, error in failures.items():
            link, own = self.requests.locate(item)
            self._pipelines[link].errors[own] = error
        self._gather_errors()
        raise ItemsFailed

    def measure(self) -> Measures:
        lengths, form_of = np.empty((2, len(self.requests.keys)), np.int64)
        numbers: dict[Form, int] = {}
        for pipeline, places, _ in self._parts(None):
            lengths[places], forms, own = pipeline.measure()
            merged = [numbers.setdefault(form, len(numbers)) for form in forms]
            form_of[places] = np.array([*merged, -1])[own]
        self._lengths = lengths
        return Measures(lengths, list(numbers), form_of)

    def values(
        self, items: Items | None, dtype: DType | None, as_bytes: bool, is_pooled: bool
    ) -> list[Any]:
        found: dict[int, Any] = {}
        try:
            for pipeline, places, own in self._parts(items):
                values = pipeline.values(own, dtype, as_bytes, is_pooled)
                found.update(zip(places.tolist(), values, strict=True))
        finally:
            self._gather_errors()
        return [found[place] for place in range(len(found))]

    def decode_joined(self, joined: Array, items: Items | None = None) -> None:
        """Decodes each run of items from one store with one call. `measure` must come first."""
        links, lengths = self.requests, self._lengths
        chosen = np.arange(len(lengths)) if items is None else np.asarray(items, np.int64)
        link_of, own = links.link_of[chosen], links.number_in_link[chosen]
        starts = np.append(0, lengths[chosen].cumsum()).tolist()
        for first, stop in stretches(np.diff(link_of), len(link_of)):
            frames = joined[starts[first] : starts[stop]]
            self._pipelines[link_of[first]].decode_joined(frames, own[first:stop])

    def decode_padded(self, batch: Array, rows: Items, padding: Array, pads_left: bool) -> None:
        for pipeline, places, own in self._parts(rows):
            own_rows = np.full(len(rows), -1)
            own_rows[places] = own
            pipeline.decode_padded(batch, own_rows, padding, pads_left)

    def layout_of(self, item: int) -> Layout | None:
        link, own = self.requests.locate(item)
        self._pipelines[link].number = self.number
        return self._pipelines[link].layout_of(own)

    def _parts(self, items: Items | None) -> Iterator[tuple[Pipeline, Array, Array]]:
        """Groups items by store. Yields the pipeline, their indices, and their numbers in it."""
        links = self.requests
        chosen = np.arange(len(links.link_of)) if items is None else np.asarray(items, np.int64)
        link_of = np.where(chosen < 0, -1, links.link_of[chosen])
        for number, pipeline in enumerate(self._pipelines):
            if len(places := np.flatnonzero(link_of == number)):
                pipeline.number = self.number
                yield pipeline, places, links.number_in_link[chosen[places]]

    def _gather_errors(self) -> None:
        self.errors = {
            int(link.items[own]): error
            for link, pipeline in zip(self.requests.links, self._pipelines, strict=True)
            for own, error in pipeline.errors.items()
        }


Fetched = Pipeline | ChainedPipeline


def _for_link(read: FieldRead, link: Link) -> FieldRead:
    def own(ends: Ends) -> Ends:
        return ends and [ends[item] for item in link.items.tolist()]

    field = link.fields[read.field.name]
    return read._replace(field=field, starts=own(read.starts), stops=own(read.stops))
