"""Which of an epoch's batches a rank gets. They are dealt in rounds, one to each rank."""

import sys
from typing import NamedTuple

from featstore.errors import UsageError


class DefaultWorldSize(int):
    """Tells a `world_size` that was left out from an explicit `world_size=1`."""


DEFAULT_WORLD_SIZE = DefaultWorldSize(1)


class Share(NamedTuple):
    rank: int | None = 0  # None for the batches of all ranks, among which a framework picks
    ranks: int = 1
    is_equal: bool = True  # All ranks should get equally many batches.
    # They do so because the last batches are cut smaller. Otherwise a short last round is left out.
    cuts_tail: bool = False
    is_default: bool = (
        False  # Neither the program nor a framework has said how many ranks there are.
    )

    def numbers(self, first: int, count: int) -> range:
        """Among `count` batches, of which those before `first` have been delivered."""
        stop = count
        if self.is_equal and not self.cuts_tail:
            stop -= (count - first) % self.ranks
        if self.rank is None:
            return range(first, stop)
        return range(first + self.rank, stop, self.ranks)


def too_few_arrays_message(ranks: int) -> str:
    return (
        f"there are too few arrays to give {ranks} ranks equally many batches, so some get one "
        "batch fewer. A loop that waits for all ranks at each step would hang. Use larger batches "
        "or fewer ranks."
    )


def process_group_size() -> int:
    """The number of ranks in `torch.distributed`'s default group, or 1. It imports no torch."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_world_size())
    return 1


def refuse_in_process_group(maker: str) -> None:
    """For shuffled batches that are not divided among ranks. `maker` names what takes the ranks."""
    if (ranks := process_group_size()) > 1:
        raise UsageError(
            f"this process is one of {ranks} ranks, and all of them would get the same batches. "
            f"Give {maker} rank=torch.distributed.get_rank() and world_size={ranks}. If the ranks "
            "should get the same batches, give world_size=1."
        )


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
