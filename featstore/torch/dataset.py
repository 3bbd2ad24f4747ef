"""A dataset of single items, for a DataLoader of the user's own."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch.utils import data

from featstore.arguments import as_integer, as_position, as_positions
from featstore.errors import UsageError
from featstore.reading.requests import DTypeLike
from featstore.sampler import follow_accelerate
from featstore.store.options import ReadOptions, choose_fields
from featstore.store.store import Store, samples_of
from featstore.store.tables import StoreSequence
from featstore.torch.tensors import as_tensors, prepare_worker


class Dataset(data.Dataset[dict[str, Any]]):
    """A map-style dataset whose items are `{"id": str, "features": Tensor}`, unpadded.

    For samples, they have the `fields`, by default all, in place of "features".
    A DataLoader reads each of its batches with one call, which counts once toward `reopen_every`.
    `dtype` casts each array, as in `store.read`.
    """

    def __init__(
        self, store: Store, *, dtype: DTypeLike = None, fields: Iterable[str] | None = None
    ) -> None:
        self.store, samples = store, samples_of(store)
        chosen = choose_fields(samples.fields, ReadOptions(dtype=dtype, fields=fields))[0]
        if "id" in chosen:
            raise UsageError(
                "an item has its id under 'id', so it cannot have the field 'id' too. Leave that "
                "out with fields=, or give it another name with featstore.join."
            )
        self._values = StoreSequence(samples, chosen)

    def __len__(self) -> int:
        return len(self.store)

    def __getitem__(self, position: int) -> dict[str, Any]:
        position = as_integer("a position", position, -(2**64))
        return self._items([as_position(position, len(self._values))], is_single=True)[0]

    def __getitems__(self, positions: Sequence[int]) -> list[dict[str, Any]]:
        return self._items(as_positions(positions, len(self._values)).tolist(), is_single=False)

    def set_epoch(self, epoch: int) -> None:
        """For Accelerate, which calls this where it cannot reach the sampler."""
        follow_accelerate(len(self), epoch)

    def __repr__(self) -> str:
        return f"<Dataset of {self.store!r}>"

    def _items(self, positions: list[int], is_single: bool) -> list[dict[str, Any]]:
        prepare_worker()
        values = self._values.read(positions, is_single)
        ids = samples_of(self.store).first.ids_at(positions)
        return [
            {"id": id, **as_tensors(value if isinstance(value, dict) else {"features": value})}
            for id, value in zip(ids, values, strict=True)
        ]
