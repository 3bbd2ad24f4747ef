"""Caches a language model's bfloat16 hidden states with their tokens, and trains a head on them.

Run it as `python cache_hidden_states.py STORE`. The model is tiny and has random weights: put your
own in its place. A second run finds the cache filled, and only trains.
"""

import sys
from collections.abc import Iterator

import torch

import featstore
import featstore.torch

VOCABULARY, WIDTH, WINDOW, EPOCHS = 100, 64, 32, 8


class LanguageModel(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(VOCABULARY, WIDTH)
        self.layer = torch.nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, batch_first=True)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        future = torch.ones(len(tokens), len(tokens), dtype=torch.bool).triu(1)
        return self.layer(self.embedding(tokens), future)


def load_model() -> torch.nn.Module:
    torch.manual_seed(0)
    return LanguageModel().to(torch.bfloat16).eval()


def conversations() -> Iterator[tuple[str, tuple[list[int], list[int]]]]:
    """Each id, with the tokens of a prompt and of its answer, which counts on from the prompt."""
    for number in range(64):
        tokens = [(7 * number + step) % VOCABULARY for step in range(20 + number)]
        yield f"chat{number}", (tokens[:8], tokens[8:])


def encode(chat: tuple[list[int], list[int]], model: torch.nn.Module) -> dict[str, torch.Tensor]:
    prompt, answer = chat
    tokens = torch.tensor(prompt + answer, dtype=torch.int32)
    with torch.inference_mode():
        hidden = model(tokens)
    return {"hidden": hidden, "tokens": tokens, "mask": torch.arange(len(tokens)) >= len(prompt)}


def main(folder: str) -> None:
    # Every field is kept bit for bit. To make the cache smaller, add
    # fields={"hidden": {"relative_error": 0.025}}.
    report = featstore.extract(conversations(), encode, folder, jobs=0, model=load_model)
    print(report)

    store = featstore.open(folder)
    sampler = featstore.BatchSampler(store.lengths, batch_size=8, seed=0)
    loader = featstore.torch.loader(
        store, sampler, crop=WINDOW, dtype={"hidden": torch.bfloat16, "tokens": torch.int64}
    )
    torch.manual_seed(0)
    head = torch.nn.Linear(WIDTH, VOCABULARY)
    optimiser = torch.optim.Adam(head.parameters(), lr=0.01)
    for epoch in range(EPOCHS):
        losses = []
        for batch in loader:
            # Each state predicts the next token. The mask is False in the prompt and the padding.
            counts = batch["mask"][:, 1:]
            scores = head(batch["hidden"][:, :-1][counts].float())
            loss = torch.nn.functional.cross_entropy(scores, batch["tokens"][:, 1:][counts])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
        print(f"epoch {epoch}: loss {sum(losses) / len(losses):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
