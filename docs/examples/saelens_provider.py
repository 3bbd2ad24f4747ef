"""Caches activations for SAELens, and feeds them to its trainer, shuffled across the whole cache.

source = CacheActivationsRunner(config).activations_store
cache(source, config.model_name, 100_000, "activations", relative_error=0.025)
batches = provider(featstore.open("activations"), trainer_config.train_batch_size_samples)
SAETrainer(trainer_config, sae, batches).fit()
"""

from itertools import count

import torch

import featstore
import featstore.torch


def cache(source, model_name, sequences, folder, **settings):
    """Stores the activations of an `ActivationsStore`'s first sequences. A rerun resumes."""

    def run_model(rows):
        return source.get_activations(torch.stack(rows))

    rows = (row for _ in count() for row in source.get_batch_tokens())
    items = zip(map(str, range(sequences)), rows, strict=False)
    attrs = {  # A rerun with other values is refused.
        "model": model_name,
        "hook": source.hook_name,
        "head": source.hook_head_index,
        "positions": list(source.seqpos_slice),
    }
    size = source.store_batch_size_prompts
    report = featstore.extract(
        items, run_model, folder, jobs=0, batch_size=size, attrs=attrs, **settings
    )
    if report.failed:
        raise RuntimeError(f"{len(report.failed)} sequences failed: {report.failed[0].cause}")


def provider(store, batch_size, step=0, **options):
    """Yields batches of tokens without end. To resume, pass the trainer's `n_training_steps`."""
    # The first token's activations are outliers, so they are skipped.
    options = {"skip": 1, "drop_last": True, "dtype": torch.float32} | options
    epoch, batch = divmod(step, len(featstore.torch.frame_loader(store, batch_size, **options)))
    loader = featstore.torch.frame_loader(
        store, batch_size, epoch=epoch, start_batch=batch, **options
    )
    while True:
        yield from loader
