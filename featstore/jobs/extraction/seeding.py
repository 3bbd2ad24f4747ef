"""Gives each item of an extraction random states of its own.

Forked workers would otherwise all continue from the parent's state, and repeat each other's draws.
"""

import hashlib
import os
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

# Where the 624 words of the Mersenne Twister lie in the state of torch's CPU generator.
_TWISTER_WORDS, _TWISTER_OFFSET = 624, 24


class ItemSeeds:
    """Derives the global random states of Python, NumPy and torch from the caller's and an id.

    Each library's state depends only on the caller's state of the same library, so seeding the one
    that a function uses repeats a run. Making this object draws no number and imports no torch.
    """

    def __init__(self) -> None:
        self._caller = os.getpid()
        self._python = _digest(repr(random.getstate()).encode())
        with np.printoptions(threshold=sys.maxsize):
            self._numpy = _digest(repr(np.random.get_state(legacy=False)).encode())
        states = [generator.get_state().numpy().tobytes() for generator in _torch_generators()]
        self._torch = _digest(states[0] if states else self._numpy + self._python)

    def seed(self, ids: Sequence[str]) -> None:
        """Seeds the global generators for one call of the function, on one item or a batch."""
        name = repr(list(ids)).encode()
        random.seed(int.from_bytes(_digest(b"python" + self._python + name), "little"))
        np.random.seed(np.frombuffer(_digest(b"numpy" + self._numpy + name), "<u4"))
        for generator in _torch_generators():
            _seed_torch(generator, b"torch" + self._torch + name)

    @contextmanager
    def keeping_callers_states(self) -> Iterator[None]:
        """Restores the states afterwards, if the items run in the caller's own process."""
        if os.getpid() != self._caller:
            yield
            return
        python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
        torch_states = [(generator, generator.get_state()) for generator in _torch_generators()]
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            for generator, state in torch_states:
                generator.set_state(state)


def _digest(data: bytes, size: int = 16) -> bytes:
    return hashlib.shake_128(data).digest(size)


def _torch_generators() -> list[Any]:
    """The CPU's generator, then one for each GPU once CUDA is in use. Empty without torch."""
    torch = sys.modules.get("torch")
    return [torch.default_generator, *torch.cuda.default_generators] if torch else []


def _seed_torch(generator: Any, key: bytes) -> None:
    generator.manual_seed(int.from_bytes(_digest(key, 8), "little") >> 1)
    if generator.device.type == "cpu":
        # It uses only 32 bits of a seed, so about 200 of a million items would share their draws.
        state = generator.get_state()
        words = np.ndarray(_TWISTER_WORDS, np.uint64, state.numpy(), _TWISTER_OFFSET)
        words[:] = np.frombuffer(_digest(key, 4 * _TWISTER_WORDS), "<u4")
        generator.set_state(state)
