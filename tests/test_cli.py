import json
import subprocess
import sys

import pytest

from featstore.cli import COMMANDS
from featstore.codecs import kernel
from samples import run_cli, run_python

WITHOUT_EXTRAS = """
import sys
for name in "torch lhotse scipy soundfile soxr aiohttp s3fs matplotlib pyarrow ray yaml".split():
    sys.modules[name] = None
from featstore.cli import main
main()
"""


def test_the_demo_runs_all_three_uses_without_any_extra():
    result = run_python(WITHOUT_EXTRAS, "demo", "--json")
    report = json.loads(result.stdout)
    assert report["write"]["stored_bytes"] < report["write"]["float32_bytes"] / 4
    assert len(report["epochs"]) == 5 and report["convert"]["arrays"] == 48


def test_a_missing_extra_gets_one_line(tmp_path):
    result = run_python(WITHOUT_EXTRAS, "extract", "a.wav", "-o", tmp_path / "store")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "pip install '.[audio]'" in result.stderr


def test_version_says_which_decoder_is_in_use():
    command = [sys.executable, "-m", "featstore", "--version"]
    text = subprocess.run(command, capture_output=True, text=True).stdout
    assert ("native kernel" in text) == kernel.available != ("fallback" in text)


@pytest.mark.parametrize("command", COMMANDS)
def test_wrong_usage_exits_2(command):
    assert run_cli(command, "--help").exit_code == 0
    assert run_cli(command, "--no-such-flag").exit_code == 2
