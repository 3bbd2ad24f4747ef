"""The other ways to store features, each used as its documentation advises.

Each class writes the arrays under a folder. `open()` gives a function that reads a padded batch.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import h5py
import kaldi_native_io
import lance
import lhotse
import numpy as np
import pyarrow
import tensorstore
import zarr
import zipnn
from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter
from pysz import sz, szConfig, szErrorBoundMode
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import featstore
from benchmarks.corpus import STEP, pad
from benchmarks.models import as_numpy, as_torch
from featstore.format.layout import Array

Read = Callable[[Sequence[int]], Array]


class Format:
    name = ""
    tolerance = 0.0

    def __init__(self, arrays: Sequence[Array], folder: Path) -> None:
        folder.mkdir()
        self.folder, self.path, self.bins = folder, folder / "data", arrays[0].shape[1]
        ends = np.cumsum([len(array) for array in arrays]).tolist()
        self.spans = list(map(slice, [0, *ends], ends))
        self.longest, self.values = max(map(len, arrays)), ends[-1] * self.bins
        self.write(arrays)

    def files(self) -> list[Path]:
        return [path for path in self.folder.rglob("*") if path.is_file()]

    def size(self) -> int:
        return sum(path.stat().st_size for path in self.files())

    def open_cold(self) -> Read:
        """Without reading any values."""
        return self.open()

    def batch_memory(self) -> Array:
        """Room for any batch of 32 in float32."""
        return np.empty(32 * self.longest * self.bins, np.float32)

    def unpack(self, data: bytes | pyarrow.Buffer) -> Array:
        return np.frombuffer(data, np.float32).reshape(-1, self.bins)


class Featstore(Format):
    name, tolerance = "featstore, lilcom", STEP / 2
    options: ClassVar[dict[str, Any]] = {"tick_power": -5}

    def write(self, arrays: Sequence[Array]) -> None:
        with featstore.Writer(self.path, **self.options) as writer:
            self.keys = [writer.write(f"{n:016d}", array) for n, array in enumerate(arrays)]

    def open(self, **options: Any) -> Read:
        reader = featstore.Reader(f"{self.path}.lca")
        return lambda batch: reader.read_batch([self.keys[n] for n in batch], **options)[0]


class FeatstoreGrid(Featstore):
    name = "featstore, grid"
    options: ClassVar = {"codec": "grid", "tick_power": -5}


class FeatstoreLossless(Featstore):
    name, tolerance = "featstore, lossless", 0.0
    options: ClassVar = {"codec": "lossless"}


class LilcomChunky(Format):
    name, tolerance = "Lhotse `lilcom_chunky`", STEP / 2 + 1e-4

    def write(self, arrays: Sequence[Array]) -> None:
        with lhotse.LilcomChunkyWriter(self.path) as writer:
            self.keys = [writer.write("", array.copy()) for array in arrays]

    def open(self) -> Read:
        reader = lhotse.LilcomChunkyReader(f"{self.path}.lca")
        return lambda batch: pad([reader.read(self.keys[n]) for n in batch])


class Lance(Format):
    name = "Lance"

    def write(self, arrays: Sequence[Array]) -> None:
        column = pyarrow.array((array.tobytes() for array in arrays), pyarrow.large_binary())
        lance.write_dataset(pyarrow.table({"features": column}), self.path)

    def open(self) -> Read:
        dataset = lance.dataset(self.path)
        return lambda batch: pad([self.unpack(row.as_buffer()) for row in dataset.take(batch)[0]])


class ArrayRecord(Format):
    name = "ArrayRecord"

    def write(self, arrays: Sequence[Array]) -> None:
        writer = ArrayRecordWriter(str(self.path), "group_size:1")
        for array in arrays:
            writer.write(array.tobytes())
        writer.close()

    def open(self) -> Read:
        reader = ArrayRecordReader(str(self.path), "readahead_buffer_size:0")
        return lambda batch: pad(list(map(self.unpack, reader.read(list(batch)))))


class Zarr(Format):
    name = "Zarr 3"

    def write(self, arrays: Sequence[Array]) -> None:
        shapes = {"chunks": (500, self.bins), "shards": (500_000, self.bins)}
        zarr.create_array(self.path, data=np.concatenate(arrays), **shapes)

    def open(self) -> Read:
        frames = zarr.open_array(self.path, mode="r")
        return lambda batch: pad([frames[self.spans[n]] for n in batch])


class ZarrTensorStore(Zarr):
    name = "Zarr 3 through TensorStore"

    def open(self) -> Read:
        # The pool keeps the shards' indexes, and is too small to hold the decoded chunks.
        spec = {
            "driver": "zarr3",
            "kvstore": {"driver": "file", "path": str(self.path)},
            "context": {"cache_pool": {"total_bytes_limit": 2**20}},
            "recheck_cached_data": False,
        }
        frames = tensorstore.open(spec, read=True).result()

        def read(batch: Sequence[int]) -> Array:
            with tensorstore.Batch() as together:
                futures = [frames[self.spans[n]].read(batch=together) for n in batch]
            return pad([future.result() for future in futures])

        return read


class Blobs(Format):
    """For a codec with no container: one file, mapped, with no index counted in its size."""

    def write(self, arrays: Sequence[Array]) -> None:
        blobs = [bytes(self.compress(array)) for array in arrays]
        self.path.write_bytes(b"".join(blobs))
        ends = np.cumsum(list(map(len, blobs))).tolist()
        self.places = list(map(slice, [0, *ends], ends))

    def open(self) -> Read:
        data = np.asarray(np.memmap(self.path, mode="c"))
        return lambda batch: pad([self.decompress(data[self.places[n]], n) for n in batch])


class Sz3(Blobs):
    name, tolerance = "SZ3", STEP / 2

    def compress(self, array: Array) -> Array:
        config = szConfig()
        config.errorBoundMode, config.absErrorBound = szErrorBoundMode.ABS, self.tolerance
        return sz.compress(array.copy(), config)[0]

    def decompress(self, blob: Array, number: int) -> Array:
        span = self.spans[number]
        return sz.decompress(blob, np.float32, (span.stop - span.start, self.bins))[0]


class ZipNn(Blobs):
    name, codec = "ZipNN", zipnn.ZipNN(bytearray_dtype="float32", threads=1)

    def compress(self, array: Array) -> bytes:
        return self.codec.compress(bytearray(array.tobytes()))  # It overwrites its input.

    def decompress(self, blob: Array, number: int) -> Array:
        return self.unpack(self.codec.decompress(blob.data))


class Safetensors(Format):
    name = "safetensors"

    def write(self, arrays: Sequence[Array]) -> None:
        self.dtype = arrays[0].dtype
        save_file({str(n): as_torch(array.copy()) for n, array in enumerate(arrays)}, self.path)

    def open(self, memory: Array | None = None) -> Read:
        """Its fastest use: every tensor is looked up once, and kept as a view of a memory map."""
        views = {int(name): as_numpy(tensor) for name, tensor in load_file(self.path).items()}
        return lambda batch: pad([views[n] for n in batch], self.dtype, memory)

    def open_lazily(self) -> Read:
        """As for a store with too many tensors to keep a view of each."""
        file = safe_open(self.path, "pt")
        return lambda batch: pad([as_numpy(file.get_tensor(str(n))) for n in batch], self.dtype)

    open_cold = open_lazily  # Looking every tensor up would bring the whole file into the cache.


class KaldiCompressed(Format):
    name, tolerance = "Kaldi compressed", 0.3

    def write(self, arrays: Sequence[Array]) -> None:
        specifier = f"ark,scp:{self.path}.ark,{self.path}.scp"
        with kaldi_native_io.CompressedMatrixWriter(specifier) as writer:
            for number, array in enumerate(arrays):
                writer.write(str(number), array, kaldi_native_io.CompressionMethod.kSpeechFeature)

    def open(self) -> Read:
        reader = kaldi_native_io.RandomAccessFloatMatrixReader(f"scp:{self.path}.scp")
        # The reader reuses its matrix, so each is copied out.
        return lambda batch: pad([np.copy(reader[str(n)]) for n in batch])


class Hdf5(Format):
    name = "Plain HDF5"

    def write(self, arrays: Sequence[Array]) -> None:
        with h5py.File(self.path, "w") as file:
            file.update({str(number): array for number, array in enumerate(arrays)})

    def open(self) -> Read:
        file = h5py.File(self.path)
        return lambda batch: pad([file[str(n)][()] for n in batch])


class NpyFiles(Format):
    name = "One `.npy` for each array"

    def write(self, arrays: Sequence[Array]) -> None:
        for number, array in enumerate(arrays):
            np.save(f"{self.path}{number}.npy", array)

    def open(self) -> Read:
        return lambda batch: pad([np.load(f"{self.path}{n}.npy") for n in batch])


class Float32Map(Format):
    name, dtype = "float32 memory map", np.float32

    def write(self, arrays: Sequence[Array]) -> None:
        np.save(self.path, np.concatenate(arrays, dtype=self.dtype))

    def open(self, memory: Array | None = None) -> Read:
        frames = np.asarray(np.load(f"{self.path}.npy", mmap_mode="r"))
        return lambda batch: pad([frames[self.spans[n]] for n in batch], memory=memory)


class ReusingMap(Float32Map):
    name = "float32 memory map, reused batch"

    def open(self) -> Read:
        return super().open(self.batch_memory())


class Float16Map(Float32Map):
    name, dtype, tolerance = "float16 memory map", np.float16, 2.0**-7


FORMATS = (
    FeatstoreGrid,
    Featstore,
    FeatstoreLossless,
    LilcomChunky,
    Sz3,
    ZipNn,
    Lance,
    ArrayRecord,
    Zarr,
    ZarrTensorStore,
    KaldiCompressed,
    Hdf5,
    NpyFiles,
    Safetensors,
    Float16Map,
    Float32Map,
    ReusingMap,
)
