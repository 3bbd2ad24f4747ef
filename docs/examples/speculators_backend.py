"""Runs the trainer of speculators with its hidden states in a cache that fills itself.

torchrun speculators_backend.py --hidden-states-backend featstore --data-path data ...
"""

import runpy

import datasets
import torch
from hs_connectors import FileBackend, FileTransfer, HiddenStatesBackend

import featstore
import featstore.torch

# The trainer computes its target logits from the last layer, which therefore needs a smaller error.
FIELDS = {"lower": {"relative_error": 0.025}, "last": {"relative_error": 0.002}}


class FeatstoreTransfer(FileTransfer):
    def __init__(self, path, args, fields=FIELDS):
        super().__init__(path)
        self.rows = datasets.load_from_disk(args.data_path).with_format(None)
        self.states = featstore.FeatureCache(
            path.with_name(f"{path.name}-cache"),
            fields=fields,
            store_attrs={"model": args.verifier_name_or_path, "layers": args.target_layer_ids},
        )

    def get_cached(self, file_idx):
        # After a miss, the dataset calls `get_generated` for this same sample.
        row, file = self.rows[file_idx], self.hidden_states_path / f"hs_{file_idx}.safetensors"
        self.id, self.tokens = str(file_idx), row["input_ids"]
        self.version = self.tokens, row.get("messages"), file
        if stored := self.states.get(self.id, version=self.version):
            return as_sample(stored)
        return self.keep(super().get_cached(file_idx))

    def get_generated(self, hs_transfer_params):
        return self.keep(super().get_generated(hs_transfer_params))

    def keep(self, sample):
        if sample is None:
            return None
        states, tokens = sample["hidden_states"], sample["token_ids"]
        if tokens.tolist() != self.tokens or not states.isfinite().all():
            return sample  # The dataset reports a bad sample, and the cache must not keep it.
        value = {"lower": states[:, :-1], "last": states[:, -1:], "tokens": tokens}
        return as_sample(self.states.get(self.id, lambda: value, version=self.version))


def as_sample(stored):
    stored = featstore.torch.as_tensors(stored)
    states = torch.cat([stored["lower"], stored["last"]], dim=1)
    return {"hidden_states": states, "token_ids": stored["tokens"]}


@HiddenStatesBackend.register("featstore")
class FeatstoreBackend(FileBackend):
    @staticmethod
    def from_train_args(args, data_path):
        files = FileBackend.from_train_args(args, data_path)
        return FeatstoreTransfer(files.hidden_states_path, args)


if __name__ == "__main__":
    runpy.run_module("speculators.train", run_name="__main__")
