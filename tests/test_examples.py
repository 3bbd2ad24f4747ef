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
    assert featstore.open(tmp_path / "speech").fields == ("fbank", "text")
