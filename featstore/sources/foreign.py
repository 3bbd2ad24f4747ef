"""Recognises formats that featstore does not read, so that they fail instead of being ignored."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache

from featstore.errors import CorruptError
from featstore.format.dtypes import DType
from featstore.groups import LeftOut
from featstore.sources.files import is_gzip, open_bytes
from featstore.storage.access import exists
from featstore.storage.location import Location
from featstore.storage.source import Source

# Kinds of data, in the words that messages use.
TORCH, PICKLE = "a PyTorch file", "a pickle, which is never loaded"
MISNAMED = "damaged, or not what its name says"
RAW_FLOATS = "raw bytes that do not name their type, as bfloat16 and float8 are saved"
_SAFETENSORS, _ARROW = "a safetensors file", "an Arrow file"
_ZARR, _LANCE, _TAR, _PACKED = "a Zarr store", "a Lance dataset", "a tar file", "a compressed file"
_ZIPPED, _OF_SHAR = "a file inside a zip file", "a tar file of Lhotse Shar, without its cuts"
_MAGICS = {
    TORCH: rb"\x80[\x02-\x05](?:\x95.{8})?\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19",
    _SAFETENSORS: rb'.{4}\x00{4}\{\s*["}]',
    _TAR: rb".{257}ustar[\x00 ]",
    PICKLE: rb"\x80[\x02\x03][]}(c)X]|\x80[\x04\x05]\x95.{4}\x00{4}",
    _ARROW: rb"ARROW1|FEA1|\xff{4}.{2}\x00\x00[\x04-\x20]\x00\x00\x00",
    "a GGUF file": rb"GGUF[\x01-\x03]\x00",
    "a MATLAB file from before version 7.3": rb"MATLAB 5\.0 MAT",
    "a classic netCDF file": rb"CDF[\x01\x02\x05]",
    "an SQLite database": rb"SQLite format 3\x00",
    "an LMDB database": rb".{16}\xde\xc0\xef\xbe",
    "an Avro file": rb"Obj\x01",
    "a FITS file": rb"SIMPLE  = ",
    _PACKED: rb"BZh\d1AY&SY|\xfd7zXZ\x00|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18",
}
# The starts of the three of these formats that `convert` reads. Feather version 1 is not Arrow's.
PYTORCH_START = rb"PK\x03\x04.{26}[^\0]*?data\.pkl|" + _MAGICS[TORCH]
SAFETENSORS_START = _MAGICS[_SAFETENSORS]
ARROW_START = b"(?!FEA1)(?:%b)" % _MAGICS[_ARROW]
_GZIPPED = rb"\x93NUMPY|\x89HDF|PK\x03\x04|PAR1|\x00B"
_NAMES = {
    TORCH: "pt pth ckpt",
    _SAFETENSORS: "safetensors",
    _TAR: "tar tgz",
    PICKLE: "pkl pickle joblib",
    _ARROW: "arrow arrows feather",
    _LANCE: "lance",
    "a TFRecord file": "tfrecord tfrecords",
    "a MATLAB file": "mat",
    "a netCDF file": "nc",
    "an LMDB database": "mdb lmdb",
    "a MosaicML shard": "mds",
    "an ORC file": "orc",
    "an HTK file": "htk mfc",
    "a file of search vectors": "fvecs ivecs bvecs fbin faiss",
    "a file of raw values, with no shape or dtype": "bin f16 f32 f64 memmap mmap",
    _PACKED: "bz2 xz zst 7z rar lz4",
    MISNAMED: "lca h5 hdf5 hdf npy npz llc ark parquet zip",
}
_SUFFIXES = {suffix: kind for kind, names in _NAMES.items() for suffix in names.split()}
_SHAR = re.compile(r"\w+\.\d{6}\.tar")
# A folder's suffix, and the files that mark it.
_FOLDERS = {
    _ZARR: (".zarr", ("zarr.json", ".zarray", ".zgroup")),
    _LANCE: (".lance", ("_latest.manifest", "_versions")),
}


def kind_by_magic(start: bytes) -> str | None:
    return next((k for k, magic in _MAGICS.items() if re.match(magic, start, re.DOTALL)), None)


def kind_by_name(name: str) -> str | None:
    return _SUFFIXES.get(os.path.splitext(name.lower().removesuffix(".gz"))[1][1:])


def kind_in_zip(name: str) -> str | None:
    """Returns the kind of a zip file's member that is not a NumPy array, by its name."""
    kind = kind_by_name(name)
    return _ZIPPED if kind == MISNAMED and not name.endswith(".npy") else kind


def kind_by_content(source: Source) -> str | None:
    start = b""
    with suppress(CorruptError), open_bytes(source) as stream:
        start = stream.read(512)
    if is_gzip(source) and re.match(_GZIPPED, start):
        return _PACKED
    kind = kind_by_magic(start)
    return _OF_SHAR if kind == _TAR and _SHAR.fullmatch(source.location.basename) else kind


def kind_of_zip(members: Iterable[str]) -> str | None:
    names = {member.rpartition("/")[2] for member in members}
    if "data.pkl" in names:
        return TORCH
    return None if names.isdisjoint(_FOLDERS[_ZARR][1]) else _ZARR


def foreign_folders(root: Location, names: Iterable[str]) -> dict[str, tuple[Location, str]]:
    """Returns, for each file that belongs to a Zarr or Lance dataset, its folder and its kind."""
    listed = set(names)

    @cache
    def dataset_of(folder: str) -> tuple[Location, str] | None:
        if folder and (outer := dataset_of(folder.rpartition("/")[0])):
            return outer
        at = root.join(folder) if folder else root
        for kind, (suffix, marks) in _FOLDERS.items():
            if at.basename.endswith(suffix) or any(has(folder, mark) for mark in marks):
                return at, kind
        return None

    def has(folder: str, mark: str) -> bool:
        name = os.path.join(folder, mark)
        return exists(root.join(name)) if root.is_local else name in listed

    return {name: found for name in listed if (found := dataset_of(name.rpartition("/")[0]))}


def parts_of(dtype: DType) -> list[DType]:
    """Returns the types of a compound's members, at any depth, or else only the type itself."""
    names = dtype.base.names or ()
    return [part for name in names for part in parts_of(dtype.base[name])] or [dtype.base]


def may_be_raw_floats(dtype: DType) -> bool:
    """Returns whether it may be bfloat16 or float8, of which NumPy and h5py save only the size."""
    return dtype.kind == "V" and not dtype.names and dtype.itemsize in (1, 2)


def cannot_read(origin: object, kind: str, advice: str = "", is_member: bool = False) -> str:
    """Returns the message for a file, or a member of one, of a kind that is not read."""
    advice = advice or {
        TORCH: "Loading it is unpickling, so add --trust-pt if you trust whoever made it",
        _OF_SHAR: "Give the folder that holds both",
        _LANCE: "Write its to_table() to a parquet file, and convert that",
        RAW_FLOATS: "View the bytes as their dtype, as in array.view(ml_dtypes.bfloat16), and "
        "store that with featstore.Writer",
        MISNAMED: "Check that the copy finished",
        **dict.fromkeys((_PACKED, _TAR, _ZIPPED), "Unpack it first"),
    }.get(kind, "Load its arrays yourself, and store them with featstore.Writer")
    how = "with --datasets or --exclude" if is_member else "of the sources"
    return f"{origin}: featstore cannot convert it: it is {kind}. {advice}; or leave it out {how}."


def refused(origin: object, kind: str, advice: str = "") -> LeftOut:
    """Returns the failure of a file of a kind that is not read."""
    return LeftOut(str(origin), cannot_read(origin, kind, advice), is_failure=True)
