"""A dataset of single items, for a DataLoader of the user's own."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch.utils import data

from featstore.arguments import as_positions
from featstore.errors import UsageError
from featstore.loading.batch import LoadOptions
from featstore.loading.sampler import follow_accelerate
from featstore.reading.casts import DTypeLike
from featstore.store.store import Store, arrays_of, samples_of, view_of
from featstore.torch.shared_memory import prepare_worker
from featstore.torch.tensors import as_tensors


class Dataset(data.Dataset[dict[str, Any]]):
    """A map-style dataset whose items are `{"id": str, "features": Tensor}`, unpadded.

    For samples, they have the `fields`, by default all, in place of "features".
    A DataLoader reads each of its batches with one call, which counts once toward `reopen_every`.
    `dtype` casts each array, as in `store.read`.
    """

    def __init__(
        self, store: Store, *, dtype: DTypeLike = None, fields: Iterable[str] | None = None
    ) -> None:
        self.store, self._options = store, LoadOptions(dtype=dtype, fields=fields)
        arrays_of(store).check(self._options)
        if "id" in (self._options.fields or store.fields):
            raise UsageError(
                "an item has its id under 'id', so it cannot have the field 'id' too. Leave that "
                "out with fields=, or give it another name with featstore.join."
            )
        self._contents = arrays_of(store).contents

    def __len__(self) -> int:
        return len(self.store)

    def __getitem__(self, position: int) -> dict[str, Any]:
        return self._read([position], is_single=True)[0]

    def __getitems__(self, positions: Sequence[int]) -> list[dict[str, Any]]:
        return self._read(positions, is_single=False)

    def set_epoch(self, epoch: int) -> None:
        """For Accelerate, which calls this where it cannot reach the sampler."""
        follow_accelerate(len(self), epoch)

    def _read(self, positions: Sequence[int], is_single: bool) -> list[dict[str, Any]]:
        prepare_worker()
        view, options = view_of(self.store), self._options
        chosen = as_positions(positions, len(view)).tolist()
        if samples := samples_of(self.store):
            items = samples.read_each(
                samples.by_position(chosen, self._contents), options, is_single
            )
        else:
            read = view.read_one if is_single else view.read_each
            arrays = read(view.by_position(chosen, self._contents), options.dtype)
            items = [{"features": array} for array in arrays]
        ids = view.ids_at(chosen)
        return [{"id": id, **as_tensors(item)} for id, item in zip(ids, items, strict=True)]

    def __repr__(self) -> str:
        return f"<Dataset of {self.store!r}>"
