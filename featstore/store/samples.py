"""The samples of a store, or of several that are joined by id. `Store` is the public face."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from featstore.errors import FeatstoreWarning, quoted
from featstore.format.blocks import crc32c
from featstore.format.fields import IDS, LENGTHS_SUFFIX, Field, FieldKind
from featstore.format.layout import Array
from featstore.loading.batch import BatchRequest, Loaded, LoadOptions
from featstore.loading.fields import Crops, choose_fields
from featstore.native.kernel import Memory
from featstore.reading.padded import BatchOptions, MisfitError
from featstore.reading.requests import Requests
from featstore.reading.samples import FieldBatch, FieldRead, read_fields, read_fields_padded
from featstore.storage.handles import count_read
from featstore.store.catalog import changed_error
from featstore.store.index.reader import Positions
from featstore.store.info import ArrayInfo, SampleInfo
from featstore.store.view import View, without_errors


class FieldGroup(NamedTuple):
    """The fields that one store gives."""

    view: View
    fields: dict[str, Field | None]  # None stands for the store's plain arrays
    contents: int | None = None  # of the store, when a join lined its positions up with others'

    def view_of(self, name: str) -> View:
        return self.view.of_field(self.fields[name])


LookUp = Callable[[FieldGroup], Requests]


class Samples:
    """A position means the same id in every group. Threads may share one."""

    def __init__(self, groups: Sequence[FieldGroup]) -> None:
        self.groups, self._first = tuple(groups), groups[0].view
        self._group_of = {name: group for group in groups for name in group.fields}
        self.kinds = {
            name: field.kind if field else FieldKind.ARRAY
            for group in groups
            for name, field in group.fields.items()
        }
        self._lengths: dict[str, Array] = {}

    @classmethod
    def of(cls, view: View) -> "Samples":
        return cls([FieldGroup(view, {field.name: field for field in view.fields})])

    def __reduce__(self) -> tuple[Any, ...]:
        return Samples, (self.groups,)

    @property
    def lengths(self) -> Array:
        return self._lengths_of(self._leading(list(self.kinds)))

    @property
    def leading(self) -> View:
        """The first array field, or else the first field."""
        return self.field(self._leading(list(self.kinds)))

    @property
    def ids_checksum(self) -> int:
        return self._first.ids_checksum

    @property
    def contents(self) -> int:
        each = [group.view.contents for group in self.groups]
        return each[0] if len(each) == 1 else crc32c(np.array(each, "<u4").tobytes())

    def field(self, name: str) -> View:
        return self._group_of[name].view_of(name)

    def select(self, positions: Array) -> "Samples":
        return Samples([group._replace(view=group.view.select(positions)) for group in self.groups])

    def by_id(self, ids: Sequence[str]) -> LookUp:
        return lambda group: group.view.by_id(ids)

    def by_position(self, positions: Positions, contents: int, crops: bool = False) -> LookUp:
        if self.contents != contents:
            raise changed_error(self._first.catalog.scope.root)
        return lambda group: group.view.by_position(
            positions, contents if len(self.groups) == 1 else group.contents, is_cropped=crops
        )

    def read_each(
        self, look_up: LookUp, options: LoadOptions, is_single: bool = False
    ) -> list[dict[str, Any]]:
        """Unpadded. It counts toward `reopen_every` as a single read, or else as a batch."""
        chosen = choose_fields(self.kinds, options)[0]
        columns: dict[str, list[Any]] = {}
        try:
            for group in self.groups:
                if reads := [
                    FieldRead(name, field, BatchOptions(dtype=chosen[name].dtype))
                    for name, field in group.fields.items()
                    if name in chosen
                ]:
                    values = read_fields(look_up(group), reads, group.view.handles)
                    columns.update(zip((read.name for read in reads), values, strict=True))
        finally:
            self._count(is_single)
        rows = zip(*map(columns.__getitem__, chosen), strict=True)
        return [dict(zip(chosen, row, strict=True)) for row in rows]

    def read_batch(self, ids: list[str], options: LoadOptions, threads: int) -> dict[str, Any]:
        return {IDS: ids, **self._read_padded(self.by_id(ids), len(ids), options, threads)[0]}

    def info(self, id: str) -> SampleInfo:
        """Where joined stores have attributes of one name, the first one's counts."""
        paths = []
        arrays: dict[str, ArrayInfo] = {}
        attrs: dict[str, Any] = {}
        for group in self.groups:
            if group.view.fields:
                location, sample = without_errors(group.view.describe_samples([id]))[0]
                records = {
                    n: sample.record(f.slot) for n, f in group.fields.items() if f and f.is_array
                }
                attrs = sample.attrs | attrs
            else:
                location, record = group.view.describe_all([id])[0]
                records, attrs = dict.fromkeys(group.fields, record), record.attrs | attrs
            arrays |= {name: ArrayInfo.of(location, one) for name, one in records.items() if one}
            paths.append(str(location))
        return SampleInfo(id, paths[0], attrs, arrays)

    def check(self, options: LoadOptions) -> None:
        crops = choose_fields(self.kinds, options)[1]
        if advice := crops and crops.advice():
            warnings.warn(advice, FeatstoreWarning, stacklevel=4)

    def measure(self, positions: Array, options: LoadOptions) -> tuple[int, Array | None]:
        chosen, crops = choose_fields(self.kinds, options)
        leading = self._leading(list(chosen))
        longest = int(self._lengths_of(leading)[positions].max(initial=1))
        if crops is None:
            return longest, None
        lengths = {name: self._lengths_of(name)[positions] for name in crops.sizes}
        return min(longest, crops.sizes.get(leading, longest)), crops.choices(lengths)

    def load(self, request: BatchRequest, options: LoadOptions, memory: Memory | None) -> Loaded:
        positions, places, skipped = request.positions, request.starts, {}
        if places is not None and (is_misaligned := places < 0).any():
            crops = choose_fields(self.kinds, options)[1]
            assert crops
            for position in positions[is_misaligned].tolist():
                skipped.update(self._misaligned(position, crops, options.on_error == "skip"))
            positions, places = positions[~is_misaligned], places[~is_misaligned]
        look_up = self.by_position(positions, request.contents, places is not None)
        batch, lost = self._read_padded(
            look_up, len(positions), options, 1, places, request.longest, memory
        )
        size = sum(getattr(v, "nbytes", None) or sum(map(len, v)) for v in batch.values() if len(v))
        padded = [v.nbytes for name, v in batch.items() if self.kinds.get(name) is FieldKind.ARRAY]
        if options.ids or lost:
            ids = self._first.ids_at(positions)
            skipped.update({ids[item]: cause for item, cause in lost.items()})
            if options.ids:
                batch = {
                    IDS: [id for n, id in enumerate(ids) if n not in lost] if lost else ids,
                    **batch,
                }
        frames = max(len(positions) * request.longest, 1)
        return Loaded(batch, skipped, -(-size // frames), tuple(-(-n // frames) for n in padded))

    def _read_padded(
        self,
        look_up: LookUp,
        count: int,
        options: LoadOptions,
        threads: int,
        places: Array | None = None,
        frames_if_empty: int = 0,
        memory: Memory | None = None,
    ) -> tuple[dict[str, Any], dict[int, str]]:
        chosen, crops = choose_fields(self.kinds, options)
        skips = options.on_error == "skip"
        found: dict[str, tuple[FieldBatch, dict[int, str]]] = {}
        lost: dict[int, str] = {}
        try:
            for group in self.groups:
                reads = []
                for name, (pad_value, dtype) in chosen.items():
                    if name in group.fields:
                        size = crops.sizes.get(name) if crops else None
                        ends = (
                            crops.ends(name, places)
                            if crops and size and places is not None
                            else ()
                        )
                        empty = size or frames_if_empty
                        dtypes = dtype, options.floats.get(name)
                        own = BatchOptions(pad_value, None, threads, memory, skips, empty, *dtypes)
                        reads.append(FieldRead(name, group.fields[name], own, *ends))
                if reads:
                    batches, left_out = read_fields_padded(
                        look_up(group), reads, group.view.handles
                    )
                    found.update(
                        {r.name: (b, left_out) for r, b in zip(reads, batches, strict=True)}
                    )
                    lost = left_out | lost
        finally:
            self._count(False)
        batch = {}
        for name in chosen:
            values, lengths = _without(*found[name], lost, count)
            batch[name] = values
            if lengths is not None:
                batch[name + LENGTHS_SUFFIX] = lengths
        return batch, lost

    def _misaligned(self, position: int, crops: Crops, skips: bool) -> dict[str, str]:
        (id,) = self._first.ids_at([position])
        lengths = {name: int(self._lengths_of(name)[position]) for name in crops.sizes}
        cause = f"{self._first.catalog.scope.root}: sample {quoted(id)}: "
        cause += crops.misalignment(lengths)
        if not skips:
            raise MisfitError(cause)
        return {id: cause}

    def _leading(self, names: list[str]) -> str:
        return next((name for name in names if self.kinds[name] is FieldKind.ARRAY), names[0])

    def _lengths_of(self, name: str) -> Array:
        if name not in self._lengths:
            self._lengths[name] = self.field(name).lengths
        return self._lengths[name]

    def _count(self, is_single: bool) -> None:
        for handles in {
            id(group.view.handles): group.view.handles for group in self.groups
        }.values():
            count_read(handles) if is_single else handles.end_batch()


def _without(
    batch: FieldBatch, own: dict[int, str], lost: dict[int, str], count: int
) -> FieldBatch:
    """Drops the samples that only another of the joined stores has lost."""
    if len(own) == len(lost):
        return batch
    rows = [
        row for row, item in enumerate(n for n in range(count) if n not in own) if item not in lost
    ]
    if isinstance(batch.values, list):
        return FieldBatch([batch.values[row] for row in rows], None)
    if batch.lengths is None:
        return FieldBatch(batch.values[rows], None)
    lengths = batch.lengths[rows]
    return FieldBatch(batch.values[rows, : lengths.max() if rows else None], lengths)
