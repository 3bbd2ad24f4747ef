"""Which of an epoch's batches a rank gets. They are dealt in rounds, one to each rank."""

import sys
from typing import NamedTuple

from featstore.errors import UsageError


class Share(NamedTuple):
    rank: int | None = 0  # None for the batches of all ranks, among which a framework picks
    ranks: int = 1
    is_equal: bool = True  # A last round that is too short for all ranks is left out.

    def numbers(self, first: int, count: int) -> range:
        """Among `count` batches, of which those before `first` have been delivered."""
        stop = count - (count - first) % self.ranks * self.is_equal
        if self.rank is None:
            return range(first, stop)
        return range(first + self.rank, stop, self.ranks)


def accelerates_share(world_size: int) -> Share | None:
    """If Accelerate runs here. It is asked for while Accelerate rebuilds a loader.

    `world_size` is the sampler's own.
    """
    state = sys.modules.get("accelerate.state")
    if state is None or not state.is_initialized():
        return None
    running = state.AcceleratorState()
    # Processes that split one model between them get the same batch.
    parallelism = getattr(running, "parallelism_config", None)
    ranks = running.num_processes // (
        parallelism.tp_size * parallelism.cp_size if parallelism else 1
    )
    if ranks > 1 and world_size > 1:
        raise UsageError(
            f"the sampler has world_size={world_size}, and Accelerate would divide its batches "
            "among the ranks again, so most would never be seen. Make the sampler without rank= "
            "and world_size=, or do not pass this loader to `accelerator.prepare`."
        )
    return Share(None, ranks)


def is_lightning_loaded() -> bool:
    return "lightning.pytorch" in sys.modules or "pytorch_lightning" in sys.modules
