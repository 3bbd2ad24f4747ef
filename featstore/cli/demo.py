import tempfile
from dataclasses import asdict

import click

from featstore.cli import options
from featstore.cli.printing import print_json, size
from featstore.native import kernel


@click.command("demo")
@options.as_json
def command(as_json: bool) -> None:
    """Write, read shuffled and convert HDF5, on generated data."""
    from featstore.commands.demo import BATCH_SIZE, EPOCHS, Demo

    with tempfile.TemporaryDirectory() as folder:
        demo = Demo(folder)
        written, epochs, converted = (
            demo.write(),
            [demo.epoch() for _ in range(EPOCHS)],
            demo.convert(),
        )
    if as_json:
        parts = {"write": asdict(written), "epochs": list(map(asdict, epochs))}
        print_json({"kernel": kernel.describe(), **parts, "convert": asdict(converted)})
        return
    ratio = written.stored_bytes / written.float32_bytes
    lines = [
        f"featstore demo ({kernel.describe()})",
        "",
        f"1. Write {written.arrays} generated utterances ({written.minutes:.0f} minutes)",
        f"   {size(written.float32_bytes)} as float32, {size(written.stored_bytes)} stored: "
        f"{32 * ratio:.1f} bits a value, at {_speed(written.values_per_second)}",
        f"   the first array's key is {written.example_key}",
        "",
        f"2. Read shuffled, padded batches of {BATCH_SIZE}, with checksums on",
        *(
            f"   epoch {number}: {_speed(epoch.values_per_second)}, "
            f"peak memory {size(epoch.peak_memory_bytes)}"
            for number, epoch in enumerate(epochs, 1)
        ),
        "",
        f"3. Convert {converted.arrays} arrays from a lilcom HDF5 file, as Lhotse writes them",
        f"   {size(converted.hdf5_bytes)} before, {size(converted.stored_bytes)} after, "
        f"largest error {converted.largest_error:g}",
        f"   h5py and lilcom read that file at {_speed(converted.stock_values_per_second)}",
        "",
        "Every value read was compared with what was written.",
    ]
    click.echo("\n".join(lines))


def _speed(values_per_second: float) -> str:
    return f"{values_per_second / 1e6:,.0f} million values/s"
