"""Sizes beyond the spec's limits, with checksums that hold, in 1 GB of address space."""

import struct
import sys

import numpy as np
import pytest
import zstandard

import featstore
import other_processor
from featstore.archive.scan import Scanner
from featstore.codecs.chunks import ZSTD_PLANES
from featstore.codecs.lilcom import LILCOM
from featstore.format import blocks
from featstore.format.blocks import crc32c, crc32c_at, pack_header
from featstore.format.dtypes import FLOAT32
from featstore.format.layout import Layout
from featstore.format.record import describe_payload
from featstore.native import kernel
from featstore.storage.location import Location
from featstore.storage.source import LocalSource
from samples import run_python


def record(path, shape, chunk, codec=ZSTD_PLANES, frames=2**31, attrs=b""):
    layout = Layout(shape, FLOAT32, 0, frames, codec)
    count = layout.chunk_count
    payload = describe_payload(layout, [len(chunk)] * count, [crc32c(chunk)] * count, [])
    head, *_ = kernel.native.pack_record(16, b"a", attrs, payload)
    path.write_bytes(pack_header() + head + chunk * count)
    key = f"{16 + len(head)}" + f",{len(chunk)}" * count
    return lambda: featstore.Reader(path).read(key)


def bare(path, integers, count=1):
    chunk = other_processor.pack(integers)
    path.write_bytes(chunk * count)
    return lambda: featstore.Reader(path).read("0" + f",{len(chunk)}" * count)


def zstd_claiming(size):
    return b"\x28\xb5\x2f\xfd\xe0" + struct.pack("<Q", size) + b"\x01\0\0"


def index(path, count, frame):
    rest = struct.pack("<QII", 0, 0, count) + frame + struct.pack("<Q", 16)
    block = blocks.pack_lead(16, b"I", len(rest) + 20) + rest
    path.write_bytes(pack_header() + block + struct.pack("<I", crc32c_at(16, rest)))
    return lambda: featstore.open(path)


def attributes(path, text):
    record(path, (1,), zstandard.compress(bytes(4)), attrs=text)
    return lambda: featstore.open(path).info("a")


def bomb():
    """64 MiB of zeros, in a frame that does not declare its size."""
    stream = zstandard.ZstdCompressor().compressobj()
    return stream.compress(bytes(2**26)) + stream.flush()


CASES = {
    "rank": lambda p: record(p, (1,) * 33, b"x"),
    "values": lambda p: record(p, (0, 2**40, 2**40), b"x"),
    "decoded chunk": lambda p: record(p, (2**20, 2**20), b"x"),
    "legal but too large": lambda p: record(p, (2**38,), zstd_claiming(2**30), frames=2**28),
    "zstd size": lambda p: record(p, (4,), zstd_claiming(2**40)),
    "zstd without a size": lambda p: record(p, (4,), bomb()),
    "lilcom in a record": lambda p: record(
        p, (4,), other_processor.pack([1, 0, 2**28, 0, 0]), LILCOM
    ),
    "lilcom size": lambda p: bare(p, [2, 0, 2**30, 0, 2**30, 0, 0]),
    "lilcom rank": lambda p: bare(p, [16, 0, *[1, 0] * 16, 0]),
    "lilcom step": lambda p: bare(p, [1, 99, 1, 0, 0]),
    "many large lilcom chunks": lambda p: bare(p, [1, 0, 2**28, 0, 0], 5000),
    "key count": lambda p: (
        record(p, (1,), b"x"),
        lambda: featstore.Reader(p).read("16" + ",1" * 2**21),
    )[1],
    "key size": lambda p: (
        record(p, (1,), b"x"),
        lambda: featstore.Reader(p).read("16" + f",{2**31 - 1}" * 999),
    )[1],
    "index count": lambda p: index(p, 2**32 - 1, zstandard.compress(bytes(99))),
    "index size": lambda p: index(p, 1, zstd_claiming(2**40)),
    "nesting": lambda p: attributes(p, b'{"a":' + b"[" * 10**6 + b"]" * 10**6 + b"}"),
    "attribute size": lambda p: attributes(p, b'{"a":"' + b"x" * 2**24 + b'"}'),
    "attribute digits": lambda p: attributes(p, b'{"a":' + b"9" * 10**6 + b"}"),
}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_every_oversized_claim_gets_our_error(path):
    code = """
import pathlib, resource, sys, warnings, featstore
from format import test_limits
warnings.simplefilter("ignore")
resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9))
for name, make in test_limits.CASES.items():
    use = make(pathlib.Path(sys.argv[1] + name))
    try:
        use()
    except featstore.FeatstoreError:
        print(name)
"""
    result = run_python(code, path, env={"OPENBLAS_NUM_THREADS": "1"})
    assert result.stdout.splitlines() == list(CASES), result.stderr


def test_attrs_at_the_nesting_limit_are_kept_and_deeper_ones_refused(path, writer):
    attrs = {"text": '[{\\"' * 99}
    for _ in range(63):
        attrs = {"a": attrs}
    writer.write("a", [1], attrs=attrs)
    assert featstore.open(path).info("a").attrs == attrs
    with pytest.raises(featstore.UsageError, match="nest"):
        writer.write("b", [1], attrs={"a": attrs})


@pytest.mark.parametrize(
    "filling", ["markers", "overlapping records", "overlapping indexes", "noise"]
)
def test_a_scan_reads_in_proportion_to_the_file(path, monkeypatch, filling):
    size = 2**19
    if filling.startswith("overlapping"):
        kind = b"R" if "records" in filling else b"I"
        body = b"".join(
            blocks.pack_lead(at, kind, size - at) + struct.pack("<I12x", size - at)
            for at in range(16, size - 32, 32)
        )
    else:
        marker = b"\xf5FSR" + bytes(8)
        body = (
            marker * (size // 12) if filling == "markers" else np.random.default_rng(0).bytes(size)
        )
    path.write_bytes((pack_header() + body).ljust(size, b"\0"))
    sizes, read = [], Scanner.read
    monkeypatch.setattr(Scanner, "read", lambda s, at, n: sizes.append(n) or read(s, at, n))
    found = list(Scanner(LocalSource(Location(path)), deep=True))
    assert found[-1].end >= size and sum(sizes) < 8 * size
