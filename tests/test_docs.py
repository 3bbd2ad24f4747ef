"""Runs the examples of the README and the manual, each page in a folder of its own."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import lhotse
import pytest

import featstore
from featstore.cli import COMMANDS
from recipes import cuts_with_features
from samples import fbank, run_python, write_audio, write_hdf5
from tiny_model import save_tiny_model

DOCS = Path(__file__).parents[1] / "docs"
PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]
EXAMPLE = re.compile(r"(<!-- not run.*\n *)?```(python|sh)\n((?s:.*?))```")


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(
    "page", [p for p in PAGES if EXAMPLE.search(p.read_text("utf-8"))], ids=lambda p: p.name
)
def test_examples_run(page, tmp_path, monkeypatch, server, lhotse_state):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "3")
    for number in range(4):
        write_audio(Path(f"audio/{number}.wav"), 40_000 + 999 * number, seed=number)
    write_hdf5("legacy.h5", {"a": fbank(90), "b": fbank(700)})
    os.makedirs("data/train")
    for name, line in {
        "wav.scp": "{0} audio/{0}.wav",
        "segments": "u{0} {0} 0.5 2",
        "text": "u{0} a cat",
        "utt2spk": "u{0} anna",
    }.items():
        Path("data/train", name).write_text("\n".join(map(line.format, range(4))))
    cuts = cuts_with_features("data/old", "chunked_lilcom_hdf5")
    lhotse.CutSet.from_cuts(cuts).to_file("data/cuts.jsonl.gz")
    if page.name == "hidden-states.md":
        save_tiny_model()
    names = {}
    if page.name == "frameworks.md":  # They change the whole process.
        result = run_python(
            "\n".join(code for _, _, code in EXAMPLE.findall(page.read_text("utf-8")))
        )
        assert result.returncode == 0 and "FeatstoreWarning" not in result.stderr, result.stderr
        return
    for is_left_out, language, code in EXAMPLE.findall(page.read_text("utf-8")):
        code = code.replace("https://example.org", f"{server.url}/www")
        if featstore.system.START_METHOD == "spawn" and "\nclass " in code:
            code = code.replace("num_workers=2", "num_workers=0")  # They cannot import a page.
        if language == "python" and not is_left_out:
            exec(code, names)
        elif not is_left_out:
            for command in commands_of(code):
                result = subprocess.run(command, capture_output=True, encoding="utf-8")
                told = result.stderr.replace("Warning: keys into", "")  # `compact` always says so.
                assert result.returncode == 0 and "Warning" not in told, result.stderr


def commands_of(script):
    """Without bash, as on Windows, each line must be a plain call of featstore."""
    if shutil.which("bash"):
        return [["bash", "-ec", script]]
    lines = [shlex.split(line, comments=True) for line in script.splitlines()]
    if re.search("[|&>$]", script) or any(words[:1] != ["featstore"] for words in lines):
        pytest.skip("the rest of this page needs a POSIX shell")
    return [[sys.executable, "-m", *words] for words in lines]


@pytest.mark.parametrize("page", [*PAGES, *DOCS.parent.glob("spec/**/*.md")], ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        file = page.parent / target if target else page
        assert file.exists()
        if anchor:
            headings = re.findall("^#+ (.*)", file.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_reference_names_everything_public():
    text = (DOCS / "reference.md").read_text("utf-8")
    names = [*set(featstore.__all__) - {"__version__"}, *(f"featstore {name}" for name in COMMANDS)]
    assert [name for name in names if f"`{name}" not in text] == []


@pytest.mark.parametrize("page", ["architecture.md", "kernel.md"])
def test_the_files_that_the_architecture_names_exist(page):
    root = Path(__file__).parents[1]
    paths = [
        path for top in ("featstore", "tests", "tools", "spec") for path in (root / top).rglob("*")
    ]
    existing = "\n".join([*map(Path.as_posix, [*paths, root / "setup.py"]), ""])
    named = re.findall(r"`([a-z_\d/]+\.(?:py|h|cpp))`", (root / "docs" / page).read_text("utf-8"))
    assert named and [name for name in named if f"/{name}\n" not in existing] == []
