"""Caches three layers of a language model with its top logits, and trains a draft head on them.

Run it as `python cache_hidden_states.py TEXTS STORE [MODEL]`, where the file TEXTS has a text on
each line. A second run computes only the lines that have changed, and then trains.
"""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import featstore
import featstore.torch

TOP, MOST_TOKENS, EPOCHS = 64, 512, 4
SETTINGS = {
    "hidden": {"relative_error": 0.025},
    "top_logits": {"codec": "grid"},  # A softmax needs a small step, whatever the size of a logit.
}


def read_texts(path: str) -> Iterator[tuple[str, str]]:
    with open(path, encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            if text := line.strip():
                yield f"line{number}", text


@torch.inference_mode()
def encode(tokenizer: Any, model: Any, texts: list[str]) -> list[dict[str, Any]]:
    inputs = tokenizer(
        texts, padding=True, truncation=True, max_length=MOST_TOKENS, return_tensors="pt"
    ).to(model.device)
    output = model(**inputs, output_hidden_states=True)
    layers, top = output.hidden_states, output.logits.topk(TOP)
    batch = {
        "hidden": torch.stack([layers[2], layers[len(layers) // 2], layers[-4]], dim=2),
        "top_logits": top.values,
        "top_ids": top.indices,
        "tokens": inputs.input_ids,
    }
    return featstore.unpad(batch, inputs.attention_mask)


def train(store: featstore.Store, model: Any) -> None:
    """From a token's states and the next token, the head learns the logits of that next token."""
    stats = featstore.stats(store, "hidden", skip=1)  # The first token's states are outsized.
    mean, std = torch.from_numpy(stats.mean).float(), torch.from_numpy(stats.std).float()
    embeddings = model.get_input_embeddings().weight.detach().float().cpu()
    outputs = model.get_output_embeddings().weight.detach().float().cpu()
    width = embeddings.shape[1]

    torch.manual_seed(0)
    head = torch.nn.Sequential(
        torch.nn.Linear(4 * width, width), torch.nn.SiLU(), torch.nn.Linear(width, width)
    )
    optimiser = torch.optim.AdamW(head.parameters(), lr=0.001)
    loader = featstore.torch.loader(store, max_frames=MOST_TOKENS, masks=True)
    for epoch in range(EPOCHS):
        total, count = 0.0, 0
        for batch in loader:
            has_next = batch["tokens_mask"][:, 2:]
            if not has_next.any():
                continue
            states = (batch["hidden"][:, 1:-1][has_next] - mean) / std
            tokens, top_ids, top_logits = (
                batch[name][:, 2:][has_next] for name in ("tokens", "top_ids", "top_logits")
            )
            drafted = head(torch.cat([states.flatten(1), embeddings[tokens]], dim=1))
            logits = torch.einsum("tw,tkw->tk", drafted, outputs[top_ids])
            loss = torch.nn.functional.cross_entropy(logits, top_logits.float().softmax(-1))
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            total, count = total + loss.item() * len(tokens), count + len(tokens)
        print(f"epoch {epoch}: loss {total / count:.3f}")


def main(texts: str, folder: str, name: str = "HuggingFaceTB/SmolLM2-135M") -> None:
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="right")
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    report = featstore.extract(
        read_texts(texts),
        partial(encode, tokenizer, model),
        folder,
        jobs=0,
        batch_size=8,
        fields=SETTINGS,
        attrs={"model": name, "top": TOP, "most_tokens": MOST_TOKENS},  # A rerun must match these.
        sync=True,  # Computes the lines that were edited again.
        prune=True,  # Removes the lines that were deleted.
    )
    print(report)
    if report.failed:
        sys.exit("Some texts could not be encoded.")
    train(featstore.open(folder), model)


if __name__ == "__main__":
    main(*sys.argv[1:])
