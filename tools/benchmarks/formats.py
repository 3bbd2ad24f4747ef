"""The other ways to store features, each used as its documentation advises.

Each class writes the arrays under a folder. `open()` gives a function that reads a padded batch.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import h5py
import kaldi_native_io
import lance
import lhotse
import numpy as np
import pyarrow
import zarr
from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter

import featstore
from benchmarks.corpus import STEP, pad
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
        self.write(arrays)

    def files(self) -> list[Path]:
        return [path for path in self.folder.rglob("*") if path.is_file()]

    def unpack(self, data: bytes | pyarrow.Buffer) -> Array:
        return np.frombuffer(data, np.float32).reshape(-1, self.bins)


class Featstore(Format):
    name, tolerance = "featstore", STEP / 2

    def write(self, arrays: Sequence[Array]) -> None:
        with featstore.Writer(self.path) as writer:
            self.keys = [writer.write(f"{n:016d}", array) for n, array in enumerate(arrays)]

    def open(self) -> Read:
        reader = featstore.Reader(f"{self.path}.lca")
        return lambda batch: reader.read_batch([self.keys[n] for n in batch])[0]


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

    def open(self) -> Read:
        frames = np.asarray(np.load(f"{self.path}.npy", mmap_mode="r"))
        return lambda batch: pad([frames[self.spans[n]] for n in batch])


class Float16Map(Float32Map):
    name, dtype, tolerance = "float16 memory map", np.float16, 2.0**-7


FORMATS = (
    Featstore,
    LilcomChunky,
    Lance,
    ArrayRecord,
    Zarr,
    KaldiCompressed,
    Hdf5,
    NpyFiles,
    Float16Map,
    Float32Map,
)
