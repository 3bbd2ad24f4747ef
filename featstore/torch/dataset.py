"""A dataset of single items, for a DataLoader of the user's own."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch.utils import data

from featstore.arguments import as_positions
from featstore.errors import UsageError
from featstore.reading.assembly import as_values
from featstore.reading.requests import DTypeLike
from featstore.sampler import follow_accelerate
from featstore.store.options import ReadOptions, choose_fields
from featstore.store.store import Store, samples_of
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
        self._fields = choose_fields(samples.fields, ReadOptions(dtype=dtype, fields=fields))[0]
        if "id" in self._fields:
            raise UsageError(
                "an item has its id under 'id', so it cannot have the field 'id' too. Leave that "
                "out with fields=, or give it another name with featstore.join."
            )
        self._contents = samples.contents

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
        samples = samples_of(self.store)
        chosen = as_positions(positions, len(samples)).tolist()
        locate = samples.by_position(chosen, self._contents)
        found = samples.read(locate, self._fields, as_values, is_single=is_single)
        columns = {name or "features": values for name, (values, _) in found.items()}
        return [
            {"id": id} | {name: as_tensors(values[item]) for name, values in columns.items()}
            for item, id in enumerate(samples.first.ids_at(chosen))
        ]

    def __repr__(self) -> str:
        return f"<Dataset of {self.store!r}>"
