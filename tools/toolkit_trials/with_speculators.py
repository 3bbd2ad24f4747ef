"""speculators: its loader beside safetensors files, and a step of its EAGLE-3 model.

Its trainer and vLLM need a GPU. So this builds the model and the loaders as the trainer does, and
hands `get_generated` a file as vLLM does.
"""

import argparse
import os
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import torch
from hs_connectors import FileTransfer, FP8Transfer, HiddenStatesBackend
from hs_connectors.fp8_utils import SCALES_KEY, quantize_tensor_to_fp8
from safetensors.torch import load_file, save_file
from speculators.models.eagle3 import Eagle3DraftModel
from speculators.models.eagle3.data import shift_batch
from speculators.train.cli import build_draft_model
from speculators.train.config import TrainConfig
from speculators.train.dataloader import create_train_val_loaders
from speculators_backend import FeatstoreTransfer

import featstore
from toolkit_trials.comparing import (
    WORKERS,
    Epoch,
    Format,
    check_close,
    check_trained,
    check_vectors,
    print_comparison,
    weights_of,
)

MODEL, LAYERS, WIDTH, COPIES = "HuggingFaceTB/SmolLM2-135M", [2, 15, 27, 30], 576, 4


def write_samples() -> None:
    """Writes a prepared data set, and its states as `generate_offline_data` leaves them."""
    from transformers import AutoTokenizer  # Spawned workers need neither of these.

    from benchmarks.models import as_torch, stacked_states, texts

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = [tokenizer(text).input_ids for text in texts(64)] * COPIES
    states = [as_torch(all_layers)[:, LAYERS] for all_layers in stacked_states(MODEL, 64)] * COPIES
    columns = {
        "input_ids": tokens,
        "loss_mask": [[True] * len(ids) for ids in tokens],
        "seq_len": list(map(len, tokens)),
    }
    datasets.Dataset.from_dict(columns).with_format("torch").save_to_disk("data")
    os.mkdir("data/hidden_states")
    os.mkdir("fp8")
    for number, (ids, hidden) in enumerate(zip(tokens, states, strict=True)):
        sample = {"token_ids": torch.tensor(ids), "hidden_states": hidden.contiguous()}
        save_file(sample, f"data/hidden_states/hs_{number}.safetensors")
        sample["hidden_states"], sample[SCALES_KEY] = quantize_tensor_to_fp8(hidden.contiguous())
        save_file(sample, f"fp8/hs_{number}.safetensors")


def loader_of(transfer: Any, tokens: int = 2048, workers: int = 0) -> Any:
    return create_train_val_loaders(
        data_path="data",
        total_seq_len=tokens,
        hidden_states_dtype=torch.bfloat16,
        transfer=transfer,
        vllm_endpoint="http://127.0.0.1:1",
        on_missing="raise",
        verifier_name_or_path=MODEL,
        request_timeout=None,
        max_retries=0,
        generation_validation_retries=0,
        max_consecutive_generation_failures=1,
        hidden_size=WIDTH,
        num_target_layers=len(LAYERS) - 1,
        num_workers=workers,
        prefetch_factor=2,
        preprocess=shift_batch,
        train_data_ratio=0.999,
    )[0]


def open_epochs(make_transfer: Any) -> Epoch:
    return loader_of(make_transfer()).__iter__


def check_batches(transfer: Any, errors: tuple[float, float], workers: int = 0) -> int:
    """Compares an epoch with that of the safetensors files, and returns its number of tokens.

    `errors` holds the relative errors allowed in the lower layers and in the last layer.
    """
    usual, tokens = loader_of(FileTransfer(Path("data/hidden_states"))), 0
    for wanted, found in zip(usual, loader_of(transfer, workers=workers), strict=True):
        for name, error in zip(
            ("hidden_states", "verifier_last_hidden_states"), errors, strict=True
        ):
            check_vectors(*(one[name].view(-1, WIDTH) for one in (found, wanted)), error)
        check_close(found["input_ids"], wanted["input_ids"])
        tokens += int((found["document_ids"] >= 0).sum())
    return tokens


def check_changed_sources(args: argparse.Namespace) -> None:
    """Checks that the cache follows a rewritten file and new tokens, and refuses other layers."""
    os.mkdir("changing")
    file = shutil.copy("data/hidden_states/hs_0.safetensors", "changing")
    transfer = FeatstoreTransfer(Path("changing"), args, None)
    sample = transfer.get_cached(0)
    sample["hidden_states"] *= 2
    save_file(sample, file)
    check_close(transfer.get_cached(0)["hidden_states"], load_file(file)["hidden_states"])

    datasets.load_from_disk("data").select([1]).save_to_disk("prepared-again")
    prepared_again = argparse.Namespace(**vars(args) | {"data_path": "prepared-again"})
    transfer = FeatstoreTransfer(Path("changing"), prepared_again, None)
    transfer.get_cached(0)  # The file has the old tokens, so it must not be cached as new.
    os.unlink(file)
    assert transfer.get_cached(0) is None

    other_layers = argparse.Namespace(**vars(args) | {"target_layer_ids": [1, 2, 3]})
    try:
        FeatstoreTransfer(Path("changing"), other_layers, None)
    except featstore.UsageError:
        return
    raise AssertionError("the cache was opened with other layers")


def train_one_step(args: argparse.Namespace, transfer: Any) -> None:
    model = build_draft_model(args, Eagle3DraftModel, None, None, 49_152)
    before, options = weights_of(model), model.get_trainer_kwargs(**vars(args))[0]
    _, loss, _ = model(**next(iter(loader_of(transfer, tokens=256))), **options)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    check_trained(before, weights_of(model))


def main() -> None:
    write_samples()
    flags = f"--verifier-name-or-path {MODEL} --data-path data --hidden-states-backend featstore"
    flags += " --speculator-type eagle3 --draft-attn-impl sdpa --loss-implementation eager"
    flags += " --ttt-steps 1 --num-layers 1"
    args = argparse.Namespace(**TrainConfig.resolve(flags.split()).flatten())
    backend = HiddenStatesBackend.registry[args.hidden_states_backend]
    make_ours = partial(backend.from_train_args, args, args.data_path)
    tokens = check_batches(make_ours(), (0.025, 0.002), WORKERS)  # The workers fill the cache.

    os.symlink("data/hidden_states", "exact")
    make_exact = partial(FeatstoreTransfer, Path("exact"), args, None)
    check_batches(make_exact(), (0, 0))
    os.unlink("exact")  # From here on, a miss would be an error.
    check_batches(make_exact(), (0, 0))
    check_changed_sources(args)

    online = FeatstoreTransfer(Path("online"), args, None)
    assert online.get_cached(3) is None
    generated = online.get_generated({"hidden_states_path": "data/hidden_states/hs_3.safetensors"})
    check_close(online.get_cached(3)["hidden_states"], generated["hidden_states"])
    check_close(make_exact().get_cached(3)["hidden_states"], generated["hidden_states"])

    os.rename("data/hidden_states", "files")
    train_one_step(args, make_ours())
    transfers = {
        "safetensors, bfloat16": ("files", partial(FileTransfer, Path("files"))),
        "safetensors, float8": ("fp8", partial(FP8Transfer, Path("fp8"))),
        "featstore, exact": ("exact-cache", make_exact),
        "featstore, rounded": ("data/hidden_states-cache", make_ours),
    }
    formats = {
        name: Format(folder, partial(open_epochs, make))
        for name, (folder, make) in transfers.items()
    }
    print_comparison(formats, tokens, "Tokens")


if __name__ == "__main__":
    main()
