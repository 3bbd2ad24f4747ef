"""Tells the sampler which batches have reached the loop, in a loader that Accelerate built.

That loader reads ahead, and none of our code stands between it and the loop. But it calls a batch's
`to` just before it yields the batch. So the batch carries a receipt, which `to` hands in.
"""

import weakref
from typing import Any, NamedTuple

import torch

from featstore.store.batches import Batch

_receivers: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


class Receipt(NamedTuple):
    address: int
    epoch: int
    number: int  # of the batch, in its epoch
    skipped: dict[str, str]


def expect_receipts(receiver: Any) -> int:
    """Gives the address at which its `receive` gets them."""
    _receivers[id(receiver)] = receiver
    return id(receiver)


def with_receipt(batch: Any, receipt: Receipt) -> Any:
    """What a transform has made of a batch may be unable to carry one."""
    if type(batch) not in _CARRIERS:
        return batch
    if type(batch) is Batch:
        carrier = object.__new__(_Batch)
        vars(carrier).update(vars(batch))
    else:
        carrier = _CARRIERS[type(batch)](batch)
    vars(carrier)["_receipt"] = receipt
    return carrier


def _hand_in(carrier: Any) -> None:
    receipt = vars(carrier).pop("_receipt", None)
    if receipt and (receiver := _receivers.get(receipt.address)) is not None:
        receiver.receive(receipt)


def _moved(value: Any, device: Any, non_blocking: bool) -> Any:
    from accelerate.utils import send_to_device

    return send_to_device(value, device, non_blocking)


class _Batch(Batch[torch.Tensor]):
    def to(self, *args: Any, **options: Any) -> Batch[torch.Tensor]:
        _hand_in(self)
        return super().to(*args, **options)


class _Dict(dict[str, Any]):
    def to(self, device: Any, non_blocking: bool = False) -> Any:
        _hand_in(self)
        return _moved(dict(self), device, non_blocking)


class _Tuple(tuple[Any, ...]):
    def pin_memory(self) -> "_Tuple":
        """torch's own way would lose the receipt."""
        pinned = _Tuple(one.pin_memory() if hasattr(one, "pin_memory") else one for one in self)
        vars(pinned).update(vars(self))
        return pinned

    def to(self, device: Any, non_blocking: bool = False) -> Any:
        _hand_in(self)
        return _moved(tuple(self), device, non_blocking)


_CARRIERS: dict[type, Any] = {Batch: _Batch, dict: _Dict, tuple: _Tuple}
