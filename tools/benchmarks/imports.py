"""The time that `import featstore` takes, which every spawned worker pays."""

import os
import statistics
import subprocess
import sys

import click

from benchmarks.measure import print_machine, print_table

CODE = "import time; t = time.perf_counter(); import {}; print(time.perf_counter() - t)"


@click.command()
def main() -> None:
    """Importing featstore against importing NumPy, each in a new process."""
    print_machine()
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    times: dict[str, list[float]] = {"numpy": [], "featstore": []}
    for _ in range(21):
        for name, seconds in times.items():
            command = [sys.executable, "-c", CODE.format(name)]
            seconds.append(float(subprocess.check_output(command, env=environment)))
    numpy, ours = (statistics.median(seconds[1:]) for seconds in times.values())
    row = f"{1000 * numpy:.0f} ms", f"{1000 * ours:.0f} ms", f"{ours / numpy:.2f}×"
    print_table(("`import numpy`", "`import featstore`", "Ratio"), [row])
