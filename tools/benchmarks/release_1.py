"""Release 1, built from the repository's history, as a baseline."""

import subprocess
import sys
import tempfile
from pathlib import Path

COMMIT = "3a4e4b2"
_ROOT = Path(__file__).parents[2]


def release_1() -> Path:
    """The folder that holds its package. Only the first call builds it."""
    folder = _ROOT / "build" / "release-1"
    if not folder.exists():
        with tempfile.TemporaryDirectory() as source:
            files = subprocess.check_output(["git", "-C", _ROOT, "archive", COMMIT])
            subprocess.run(["tar", "-x", "-C", source], input=files, check=True)
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
            subprocess.run([*pip, "--target", folder, source], check=True)
    command = [sys.executable, "-m", "featstore", "--version"]
    version = subprocess.check_output(command, cwd=folder, text=True)
    # Its build goes on without the kernel if that fails to compile, which would flatter a ratio.
    assert (folder / "featstore").is_dir() and "native kernel" in version, f"{folder}: {version}"
    return folder
