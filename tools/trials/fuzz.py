"""Runs a fuzzer for a while. Each round depends only on its seed, which a failure prints."""

import itertools
import tempfile
import time
from functools import partial
from pathlib import Path

import click
import lilcom_extension

from featstore.native import kernel
from trials.backends import quiet_stderr
from trials.fuzz_archive import fuzz_archive
from trials.fuzz_kernel import fuzz_kernel
from trials.fuzz_packs import fuzz_packs
from trials.fuzz_rice import fuzz_rice
from trials.fuzz_rows import fuzz_rows
from trials.fuzz_samples import fuzz_samples


@click.command()
@click.argument(
    "target", type=click.Choice(["kernel", "rice", "archive", "samples", "rows", "packs"])
)
@click.option("--seconds", default=600.0, show_default=True)
@click.option("--seed", default=1000, show_default=True, help="The first round's seed.")
@click.option(
    "--isa", type=click.Choice(["scalar", "avx2", "avx512", "neon"]), help="[default: the best]"
)
def main(target: str, seconds: float, seed: int, isa: str | None) -> None:
    if isa and not kernel.native.use_instruction_set(isa):
        raise click.UsageError(f"this processor has no {isa}.")
    # Only the package is silenced: the sanitizers report on stderr too.
    lilcom_extension.decompress_float = quiet_stderr()(lilcom_extension.decompress_float)
    with tempfile.TemporaryDirectory() as folder:
        run = {
            "kernel": fuzz_kernel,
            "rice": fuzz_rice,
            "archive": partial(fuzz_archive, folder=Path(folder)),
            "samples": partial(fuzz_samples, folder=Path(folder)),
            "rows": fuzz_rows,
            "packs": partial(fuzz_packs, folder=Path(folder)),
        }[target]
        deadline, cases = time.monotonic() + seconds, 0
        for current in itertools.count(seed):
            try:
                cases += run(current)
            except BaseException:
                print(f"Failed at seed {current}.")
                raise
            if time.monotonic() > deadline:
                break
    print(f"{target}, {kernel.describe()} from {kernel.native.__file__}")
    print(f"{cases:,} cases from seeds {seed} to {current} in {seconds:g} s: no finding")


if __name__ == "__main__":
    main()
