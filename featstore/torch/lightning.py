"""Resumes Lightning's Trainer in mid-epoch on another number of ranks."""

from typing import Any

from featstore.errors import UsageError
from featstore.loading.shares import Share


def move_to_ranks(checkpoint: dict[str, Any], world_size: int) -> None:
    """Call it in a LightningModule's `on_load_checkpoint`, with `self.trainer.world_size`.

    The Trainer ends an epoch by its own count of steps. This sets that count to what it would be
    had the epoch run on `world_size` ranks from the start.
    """
    loop = checkpoint.get("loops", {}).get("fit_loop", {})
    for state in loop.get("state_dict", {}).get("combined_loader", ()):
        if "epoch_batches" in state and state.get("ranks", world_size) != world_size:
            count = state["epoch_batches"] + len(state.get("tail_cuts", ()))
            cuts_tail = not (state["shuffle"] or state.get("drop_last"))
            share = Share(0, world_size, cuts_tail=cuts_tail)
            first = state["batch"] * state["world_size"] + state.get("extra_batches", 0)
            has_ended = count - first < (1 if cuts_tail else state["ranks"])
            left = 0 if has_ended else len(share.numbers(first, count))
            steps = loop["epoch_loop.batch_progress"]["current"]
            change = len(share.numbers(0, count)) - left - steps["ready"]
            steps.update({name: max(value + change, 0) for name, value in steps.items()})
            loop["epoch_loop.batch_progress"]["is_last_batch"] |= not left
            state["ranks"] = world_size


def other_ranks_error(before: int, now: int) -> UsageError:
    return UsageError(
        f"the checkpoint is from the middle of an epoch on {before} ranks, and there are now "
        f"{now}. Lightning would end the epoch at the wrong step. In the module's "
        "on_load_checkpoint, call featstore.torch.move_to_ranks(checkpoint, "
        "self.trainer.world_size)."
    )
