"""Runs the manual's full examples for samples."""

import re
import runpy
from pathlib import Path

import pytest
import torch

import featstore

EXAMPLES = Path(__file__).parents[1] / "docs" / "examples"


@pytest.fixture(autouse=True)
def _one_thread():
    """On a busy machine, torch's threads spend far longer waiting than these models take."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


def test_the_ctc_model_learns_from_features_and_transcripts(tmp_path, capsys):
    runpy.run_path(str(EXAMPLES / "train_ctc.py"))["main"](str(tmp_path / "speech"))
    first, *_, last = losses(capsys.readouterr().out)
    assert 0 < last < first / 5
    assert featstore.open(tmp_path / "speech").fields == ("features", "text")


def test_the_cache_holds_the_models_own_bits_and_trains_a_head(tmp_path, capsys):
    example = runpy.run_path(str(EXAMPLES / "cache_hidden_states.py"))
    example["main"](str(tmp_path))
    output = capsys.readouterr().out
    first, *_, last = losses(output)
    assert "64 written" in output and 0 < last < first / 5

    dataset, model = featstore.torch.Dataset(featstore.open(tmp_path)), example["load_model"]()
    for position, (_, chat) in enumerate(example["conversations"]()):
        for name, expected in example["encode"](chat, model).items():
            torch.testing.assert_close(dataset[position][name], expected, rtol=0, atol=0)
    assert dataset[0]["hidden"].dtype == torch.bfloat16

    example["main"](str(tmp_path))
    again = capsys.readouterr().out
    assert "0 written, 64 skipped" in again and losses(again) == losses(output)
