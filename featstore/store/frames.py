"""A store as one table of frames, with a column for each field."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from featstore.errors import UsageError, quoted
from featstore.format.dtypes import DType, common_dtype
from featstore.format.fields import FieldKind
from featstore.format.layout import Array
from featstore.loading.batch import LoadOptions
from featstore.loading.fields import choose_fields
from featstore.loading.frame_order import Runs
from featstore.loading.frame_plan import Columns
from featstore.loading.lengths import BLOCK, blocks, common_length
from featstore.once import cached_property
from featstore.reading.casts import DTypeLike
from featstore.reading.joined import read_forms, read_joined
from featstore.reading.padded import BatchOptions
from featstore.reading.requests import Ends, Form
from featstore.reading.samples import FieldRead
from featstore.storage.access import backend_of
from featstore.store.floats import float_dtype
from featstore.store.samples import FieldGroup, Samples
from featstore.store.view import View

_PLAIN = "features"
_SAMPLE = 32  # arrays that tell a column's form


class _Survey(NamedTuple):
    forms: dict[str, Form]
    chunk_frames: int  # of the widest field
    floats: dict[str, DType | None]  # see `float_dtype`


class StoreFrames:
    """The `Frames` of plain arrays or of samples. Threads may share one, and it pickles small."""

    def __init__(
        self, source: Samples | View, fields: Iterable[str] | None, dtype: DTypeLike
    ) -> None:
        options = LoadOptions(dtype=dtype, fields=fields)
        self.is_plain = isinstance(source, View)
        if isinstance(source, View):
            source.check(options)
            self._samples = Samples([FieldGroup(source, {_PLAIN: source.field})])
            self._asked = {_PLAIN: options.dtype}
        else:
            self._samples, self._asked = source, _choose(source, options)
        kinds = self._samples.kinds
        self._arrays = [name for name in self._asked if kinds[name] is FieldKind.ARRAY]
        self._leading = self._samples.field((self._arrays or list(self._asked))[0])
        self._contents = self._samples.contents
        for name in self._arrays[1:]:
            self._check_lengths(name)

    @property
    def lengths(self) -> Array:
        return self._leading.lengths

    @property
    def requests_at_once(self) -> int:
        roots = (group.view.catalog.scope.root for group in self._samples.groups)
        return max(backend_of(root).requests_at_once for root in roots)

    @cached_property
    def frame_bytes(self) -> int:
        return max(sum(map(_frame_bytes, self._survey.forms.values())), 1)

    @property
    def chunk_frames(self) -> int:
        return self._survey.chunk_frames

    @cached_property
    def dtypes(self) -> dict[str, DType]:
        forms = self._survey.forms
        return {n: forms[n].dtype if dtype is None else dtype for n, dtype in self._asked.items()}

    def read(self, runs: Runs) -> Columns:
        look_up = self._samples.by_position(runs.positions, self._contents, True)
        ends, floats = _ends(runs, self.lengths), self._survey.floats
        columns: Columns = {}
        for group in self._samples.groups:
            if reads := [
                FieldRead(
                    name, field, BatchOptions(dtype=self._asked[name], floats=floats.get(name))
                )
                for name, field in group.fields.items()
                if name in self._asked
            ]:
                if ends:
                    reads = [
                        FieldRead(*r[:3], *ends) if r.name in self._arrays else r for r in reads
                    ]
                try:
                    found = read_joined(
                        look_up(group), reads, self._survey.forms, group.view.handles
                    )
                finally:
                    group.view.handles.end_batch()
                columns.update(zip((read.name for read in reads), found, strict=True))
        return {
            name: columns[name] if name in self._arrays else columns[name].repeat(runs.lengths)
            for name in self._asked
        }

    @cached_property
    def _survey(self) -> _Survey:
        """From arrays all over the store. There must be some frames."""
        positions = _spread(self.lengths)
        ids = self._leading.ids_at(positions)
        forms, chunks, floats = {}, {}, {}
        for name in self._asked:
            view = self._samples.field(name)
            if name in self._arrays:
                layouts = [record.locator.layout for _, record in view.describe_all(ids)]
                found = list(map(Form.of, layouts))
                floats[name] = float_dtype(view)
                chunks[name] = Counter(one.chunk_frames for one in layouts).most_common(1)[0][0]
            else:
                read = FieldRead(name, view.field, BatchOptions())
                found = read_forms(view.by_id(ids), read, view.handles)
            shape = Counter(form.frame_shape for form in found).most_common(1)[0][0]
            dtypes = [form.dtype for form in found]
            if (usual := floats.get(name)) is not None:
                dtypes.append(usual)
            forms[name] = Form(common_dtype(dtypes), shape)
        widest = max(chunks, key=lambda name: _frame_bytes(forms[name]), default="")
        return _Survey(forms, max(chunks.get(widest, 1), 1), floats)

    def _check_lengths(self, name: str) -> None:
        wanted, lengths = self.lengths, self._samples.field(name).lengths
        if (length := common_length(wanted)) is not None and length == common_length(lengths):
            return
        for number, pair in enumerate(zip(blocks(wanted), blocks(lengths), strict=True)):
            if len(places := np.flatnonzero(pair[0] != pair[1])):
                at = number * BLOCK + int(places[0])
                raise UsageError(
                    f"{self._leading.catalog.scope.root}: in the sample "
                    f"{quoted(self._leading.ids_at([at])[0])}, the field {quoted(self._arrays[0])} "
                    f"has {wanted[at]:,} frames and {quoted(name)} has {lengths[at]:,}, so their "
                    "frames do not pair up. Choose fields of equal length with fields=."
                )


def _choose(samples: Samples, options: LoadOptions) -> dict[str, DType | None]:
    """The fields to read, each with the dtype that is asked for."""
    chosen = choose_fields(samples.kinds, options)[0]
    kinds = FieldKind.ARRAY, FieldKind.NUMBER
    asked = {name: own.dtype for name, own in chosen.items() if samples.kinds[name] in kinds}
    if not asked or (options.fields is not None and len(asked) < len(chosen)):
        name = next(name for name in chosen if name not in asked)
        raise UsageError(
            f"the field {quoted(name)} is {samples.kinds[name].phrase}, which has no frames. "
            "Choose arrays and numbers with fields=."
        )
    return asked


def _ends(runs: Runs, lengths: Array) -> tuple[Ends, Ends] | None:
    """None for whole arrays, which are read faster, and which may be 0-d."""
    stops = runs.starts + runs.lengths
    if (is_whole := runs.lengths == lengths[runs.positions]).all():
        return None
    return runs.starts.tolist(), np.where(is_whole, np.array(None), stops).tolist()


def _spread(lengths: Array) -> list[int]:
    """Of arrays that have frames, the first in each of some equal parts of the store."""
    size = -(-len(lengths) // _SAMPLE)
    found = []
    for start in range(0, len(lengths), size):
        for number, block in enumerate(blocks(lengths[start : start + size])):
            if block.any():
                found.append(start + number * BLOCK + int((block > 0).argmax()))
                break
    return found


def _frame_bytes(form: Form) -> int:
    return math.prod(form.frame_shape) * form.dtype.itemsize
