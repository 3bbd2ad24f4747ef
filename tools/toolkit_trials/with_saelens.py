"""SAELens: GPT-2's activations beside its own cache, and its trainer fed by the recipe."""

from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import datasets
import saelens_provider
import torch
from sae_lens import (
    ActivationsStore,
    CacheActivationsRunner,
    CacheActivationsRunnerConfig,
    StandardTrainingSAE,
    StandardTrainingSAEConfig,
)
from sae_lens.config import SAETrainerConfig
from sae_lens.training.sae_trainer import SAETrainer

import featstore
import featstore.torch
from benchmarks.models import GPT2, gpt2_tokens
from toolkit_trials.comparing import (
    WORKERS,
    Epoch,
    Format,
    check_trained,
    check_vectors,
    print_comparison,
    weights_of,
)

HOOK, WIDTH, CONTEXT, SEQUENCES, COPIES, BATCH = "transformer.h.1", 768, 128, 16, 32, 4096
STEPS = SEQUENCES * COPIES * (CONTEXT - 1) // BATCH
CONFIG = CacheActivationsRunnerConfig(
    dataset_path="texts",
    model_name=GPT2,
    model_class_name="AutoModelForCausalLM",
    model_batch_size=8,
    hook_name=HOOK,
    d_in=WIDTH,
    training_tokens=SEQUENCES * CONTEXT,
    context_size=CONTEXT,
    new_cached_activations_path="cached",
    buffer_size_gb=1.01 * SEQUENCES * CONTEXT * WIDTH * 4 / 1e9,
    shuffle=False,
    streaming=False,
    device="cpu",
)


def open_usual(model: Any) -> Epoch:
    """Its buffer holds a quarter of the cache, as ours does."""

    def epoch() -> Any:
        source.current_row_idx = 0
        return islice(source.get_data_loader(), STEPS)

    config = replace(
        CONFIG, new_cached_activations_path="usual", model_batch_size=32, buffer_size_gb=1
    )
    source = ActivationsStore.from_cache_activations(model, config)
    source.train_batch_size_tokens, source.n_sequences_in_buffer = BATCH, SEQUENCES * COPIES // 4
    return epoch


def open_ours(folder: str) -> Epoch:
    store, quarter = featstore.open(folder).field(HOOK), SEQUENCES * COPIES * CONTEXT * WIDTH
    return lambda: islice(saelens_provider.provider(store, BATCH, buffer_bytes=quarter), STEPS)


def by_rows(tokens: torch.Tensor) -> torch.Tensor:
    return tokens.unique(dim=0)


def main() -> None:
    pages = [page[:CONTEXT] for page in gpt2_tokens() if len(page) >= CONTEXT][:SEQUENCES]
    runner = CacheActivationsRunner(CONFIG, datasets.Dataset.from_dict({"input_ids": pages}))
    source, cached = runner.activations_store, runner.run()
    wanted = cached.with_format("torch")[:][HOOK]
    for folder, settings in (
        ("small-exact", {"codec": "lossless"}),
        ("small", {"relative_error": 0.025}),
    ):
        source.reset_input_dataset()
        saelens_provider.cache(source, GPT2, SEQUENCES, folder, **settings)
        found = torch.from_numpy(featstore.open(folder).column())
        check_vectors(found, wanted, settings.get("relative_error", 0))

    # An epoch has each token once, and resuming continues the same batches.
    small = featstore.open("small-exact")
    batches = list(islice(saelens_provider.provider(small, CONTEXT - 1, num_workers=WORKERS), 40))
    assert by_rows(torch.cat(batches[:SEQUENCES])).equal(by_rows(wanted[:, 1:].flatten(0, 1)))
    resumed = saelens_provider.provider(small, CONTEXT - 1, step=21)
    assert all(next(resumed).equal(batch) for batch in batches[21:])

    sae = StandardTrainingSAE(StandardTrainingSAEConfig(d_in=WIDTH, d_sae=WIDTH))
    before = weights_of(sae)
    provider = saelens_provider.provider(featstore.open("small"), 256, num_workers=WORKERS)
    SAETrainer(SAETrainerConfig(3 * 256, 256, lr_end=3e-4), sae, provider).fit()
    provider.close()
    check_trained(before, weights_of(sae))

    datasets.concatenate_datasets([cached] * COPIES).save_to_disk("usual")
    featstore.convert("usual", "exact")
    featstore.convert("usual", "rounded", fields={HOOK: {"relative_error": 0.025}})
    formats = {
        "Its cache, Arrow in float32": Format("usual", partial(open_usual, runner.model)),
        "featstore, exact": Format("exact", partial(open_ours, "exact")),
        "featstore, 2.5% error": Format("rounded", partial(open_ours, "rounded")),
    }
    print_comparison(formats, STEPS * BATCH, "Tokens")


if __name__ == "__main__":
    main()
