"""An input strategy that reads a batch of cuts with one call."""

from contextlib import suppress
from typing import Any

import lhotse
import numpy as np
import torch
from lhotse.dataset import PrecomputedFeatures
from lhotse.utils import LOG_EPSILON, fastcopy

from featstore.errors import UsageError
from featstore.format.layout import Array
from featstore.lhotse.mixing import Mix, NotOursError, Span, fill, mix_into, mix_of, span_of
from featstore.lhotse.readers import (
    LILCOM_TYPES,
    FeatstoreReader,
    reader_options,
    use_featstore_readers,
)
from featstore.reader import read_apart, read_batch
from featstore.storage.disk_cache.options import CacheOptions, through
from featstore.storage.handles import HandleCache
from featstore.storage.location import Location, Options, PathLike


class BatchedFeatures(PrecomputedFeatures):  # type: ignore[misc]
    """Takes the place of `PrecomputedFeatures`, and reads a batch's arrays with one call.

    Tensors are equal, or within 1e-4 for cuts that are mixed, joined or padded on the left. Other
    storage types go by Lhotse's own path, in which archives are still read by featstore.
    """

    def __init__(
        self,
        *args: Any,
        threads: int = 1,
        handles: HandleCache | None = None,
        storage_options: Options = None,
        cache: PathLike | None = None,
        cache_bytes: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(*args, **options)
        self._cache = CacheOptions.of(cache, cache_bytes)
        given = {"handles": handles, "storage_options": storage_options}
        self._options = {"threads": threads} | {k: v for k, v in given.items() if v is not None}

    def __call__(self, cuts: Any, pad_direction: str | None = "right") -> tuple[Any, Any]:
        members = list(cuts)
        if members and all(cut.has_features for cut in members):
            lengths = [cut.num_frames for cut in members]
            # Arrays that no batch can hold, such as complex ones or those of several widths.
            with suppress(UsageError):
                batch = self._collate(members, max(lengths), pad_direction)
                return torch.from_numpy(batch), torch.tensor(lengths, dtype=torch.int32)
        checked = lhotse.CutSet.from_cuts(map(_checked, members))
        return super().__call__(checked, pad_direction)  # type: ignore[no-any-return]

    def _collate(self, cuts: list[Any], frames: int, direction: str | None) -> Array:
        def padded(cut: Any) -> Any:
            return cut.pad(num_frames=frames, direction=direction)

        plans: list[Span | Mix | None] = []
        for cut in cuts:
            span = span_of(cut) if direction == "right" else None
            plans.append(span or span_of(whole := padded(cut)) or mix_of(whole))
        if not any(plans):
            raise UsageError("no cut is in a file that featstore reads.")
        shape, spans = (len(cuts), frames, cuts[0].num_features), _spans_of(plans)
        if all(isinstance(plan, Span) for plan in plans):
            batch, found = self._read_into_batch(spans, shape)
        else:
            batch, found = np.empty(shape, np.float32), self._read_apart(spans)
        arrays, rest = dict(zip(spans, found, strict=True)), iter(found)
        for row, cut, plan in zip(batch, cuts, plans, strict=True):
            try:
                if isinstance(plan, Span):
                    fill(row, plan, next(rest))
                elif plan:
                    mix_into(row, plan, arrays)
                else:
                    raise NotOursError
            except NotOursError:
                row[...] = padded(_checked(cut)).load_features()
        return batch

    def _read_into_batch(
        self, spans: list[Span], shape: tuple[int, int, int]
    ) -> tuple[Array, list[Array]]:
        items, starts, stops = self._ranges(spans)
        options: dict[str, Any] = reader_options | self._options
        batch, counts = read_batch(items, starts, stops, LOG_EPSILON, dtype=np.float32, **options)
        if batch.shape[2:] != shape[2:]:
            raise UsageError("the arrays' frames are not those of the manifest.")
        found = [row[:count] for row, count in zip(batch, counts.tolist(), strict=True)]
        return batch if batch.shape == shape else np.empty(shape, np.float32), found

    def _read_apart(self, spans: list[Span]) -> list[Array]:
        items, starts, stops = self._ranges(spans)
        options: dict[str, Any] = reader_options | self._options
        found = read_apart(
            items, starts, stops, options.get("handles"), options.get("storage_options")
        )
        if any(array.dtype.kind == "c" for array in found):
            raise UsageError("no batch holds complex arrays.")
        return found

    def _ranges(self, spans: list[Span]) -> tuple[Any, Any, Any]:
        """The items, their starts and their stops."""
        items, starts, stops, _, _ = zip(*spans, strict=True)
        if self._cache:
            options: Any = (reader_options | self._options).get("storage_options")
            paths = {path for path, _ in items}
            files = {path: through(self._cache, Location(path, options)) for path in paths}
            items = tuple((files[path], key) for path, key in items)
        return items, starts, stops

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return self.__dict__, reader_options

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
        """A spawned worker reads as the process that made this does."""
        self.__dict__.update(state[0])
        if state[1]:
            use_featstore_readers(**state[1])


def _spans_of(plans: list[Span | Mix | None]) -> list[Span]:
    """One for each cut that is a span, in order, and then those of the mixes, once each."""
    mixed = {span: None for plan in plans if isinstance(plan, Mix) for span in plan.spans()}
    return [*(plan for plan in plans if isinstance(plan, Span)), *mixed]


def _checked(cut: Any) -> Any:
    """A copy that Lhotse loads through our reader, since its own would not notice damage."""
    if isinstance(cut, lhotse.cut.MixedCut):
        return fastcopy(cut, tracks=[fastcopy(t, cut=_checked(t.cut)) for t in cut.tracks])
    features = getattr(cut, "features", None)
    if features is None or features.storage_type not in LILCOM_TYPES:
        return cut
    return fastcopy(cut, features=fastcopy(features, storage_type=FeatstoreReader.name))
