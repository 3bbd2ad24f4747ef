"""A generated source for each layout that `convert` knows, with its options and its arrays."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import h5py
import kaldi_native_io
import lilcom
import numpy as np
import pyarrow
import pyarrow.parquet

from featstore.format.layout import Array

LENGTHS = np.array([3, 9, 1, 12])
NAMES = ["a", "b é", "c/1", "d"]
MATRIX = np.random.default_rng(0).normal(size=(LENGTHS.sum(), 5)).astype(np.float32)
PARTS = np.split(MATRIX, np.cumsum(LENGTHS)[:-1])
NAMED = dict(zip(NAMES, PARTS, strict=True))
KEYED = {f"utt{n}": part for n, part in enumerate(PARTS)}


class Case(NamedTuple):
    sources: list[Path]
    options: str
    expected: dict[str, Array]
    is_suggested: bool = False  # by a dry run


LAYOUTS: dict[str, Callable[[Path], Case]] = {}


def layout(make: Callable[[Path], Case]) -> Callable[[Path], Case]:
    LAYOUTS[make.__name__] = make
    return make


def hdf5(path: Path, datasets: dict[str, object], **options: object) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w", **options) as file:
        file.update(datasets)
    return path


@layout
def espnet_scp(folder: Path) -> Case:
    path = hdf5(folder / "my feats.h5", {f"k/{key}": part for key, part in KEYED.items()})
    lines = [f"id-{key} {path}:k/{key}\n" for key in reversed(KEYED)]
    (folder / "feats.scp").write_text("".join(lines))
    return Case([folder / "feats.scp"], "", {f"id-{key}": KEYED[key] for key in reversed(KEYED)})


@layout
def file_per_utterance(folder: Path) -> Case:
    for key, part in KEYED.items():
        hdf5(folder / "dump" / f"{key}.h5", {"feats": part, "wave": np.ones(3)})
    return Case([folder / "dump"], "--id-from stem --datasets feats", KEYED, True)


@layout
def group_per_item(folder: Path) -> Case:
    halves = {name: part.astype(np.float16) for name, part in NAMED.items()}
    datasets = {f"{name}/keypoints": part for name, part in halves.items()} | {"a/score": [1]}
    return Case(
        [hdf5(folder / "g", datasets)], "--id-from group --datasets keypoints", halves, True
    )


@layout
def named_rows(folder: Path) -> Case:
    datasets = {"audio_name": np.array([n.encode() for n in NAMES]), "x": MATRIX[:4], "y": LENGTHS}
    expected = {f"{name}/{k}": datasets[k][n, ...] for k in "xy" for n, name in enumerate(NAMES)}
    return Case([hdf5(folder / "r.h5", datasets)], "--rows --names audio_name", expected, True)


@layout
def unnamed_rows(folder: Path) -> Case:
    expected = {f"data/{n}": row for n, row in enumerate(MATRIX)}
    return Case([hdf5(folder / "r.h5", {"data": MATRIX.astype(">f4")})], "--rows", expected, True)


@layout
def returnn_lengths(folder: Path) -> Case:
    datasets = {"inputs": MATRIX, "seqLengths": np.c_[LENGTHS * 2, LENGTHS], "seqTags": NAMES}
    options = "--datasets inputs --lengths seqLengths --length-column 1 --names seqTags"
    return Case([hdf5(folder / "r.h5", datasets)], options, NAMED, True)


@layout
def start_and_end_pairs(folder: Path) -> Case:
    ends = np.cumsum(LENGTHS)
    datasets = {"features": MATRIX, "pos": np.c_[ends - LENGTHS, ends][::-1]}
    expected = {f"features/{n}": part for n, part in enumerate(PARTS[::-1])}
    return Case(
        [hdf5(folder / "p.h5", datasets)], "--datasets features --bounds pos", expected, True
    )


@layout
def h5features_ends(folder: Path) -> Case:
    datasets = {"f/features": MATRIX, "f/index": np.cumsum(LENGTHS) - 1, "f/items": NAMES}
    options = "--datasets f/features --ends f/index --inclusive-ends --names f/items"
    return Case([hdf5(folder / "x.features", datasets)], options, NAMED, True)


@layout
def vlen_numbers_and_audio_bytes(folder: Path) -> Case:
    flac = np.frombuffer(b"fLaC and so on", np.uint8)
    with h5py.File(folder / "v.h5", "w") as file:
        numbers = file.create_dataset("v", (4,), h5py.vlen_dtype(np.float32))
        for n, part in enumerate(PARTS):
            numbers[n] = part[:, 0]
        file.create_dataset("audio", (1,), h5py.vlen_dtype(np.uint8))[0] = flac
        file["opaque"] = np.void(flac.tobytes())
    return Case(
        [folder / "v.h5"], "", {"audio/0": flac} | {f"v/{n}": p[:, 0] for n, p in enumerate(PARTS)}
    )


@layout
def matlab(folder: Path) -> Case:
    with h5py.File(folder / "m.mat", "w", userblock_size=512) as file:
        file["s/x"], file["title"] = MATRIX.T, np.array([[104], [105]], np.uint16)
        file["title"].attrs["MATLAB_class"] = np.bytes_("char")
        file["#refs#/a"] = np.ones((1, 2))
        file["cell"] = np.array([[file["#refs#/a"].ref]], h5py.ref_dtype)
    with open(folder / "m.mat", "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    return Case([folder / "m.mat"], "--transpose", {"cell/0": np.ones((2, 1)), "s/x": MATRIX}, True)


def kaldi_case(kind: str, is_text: bool, use_scp: bool) -> Callable[[Path], Case]:
    def make(folder: Path) -> Case:
        ark, scp = folder / "a.ark", folder / "a.scp"
        mode = "ark,t,scp" if is_text else "ark,scp"
        with getattr(kaldi_native_io, f"{kind}Writer")(f"{mode}:{ark},{scp}") as writer:
            for number, (key, part) in enumerate(KEYED.items()):
                if kind == "CompressedMatrix":
                    writer.write(key, part, kaldi_native_io.CompressionMethod((1, 1, 3, 5)[number]))
                elif kind == "Int32Vector":
                    writer.write(key, (part[1:, 0] * 99).astype(int).tolist())
                else:
                    values = part[:, 0].copy() if "Vector" in kind else part
                    writer.write(key, values.astype("f8" if "Double" in kind else "f4"))
        read_as = kind.replace("Compressed", "Float")
        dtype = np.int32 if kind == "Int32Vector" else None
        with getattr(kaldi_native_io, f"Sequential{read_as}Reader")(f"ark:{ark}") as reader:
            expected = {key: np.array(values, dtype) for key, values in reader}
        return Case([scp if use_scp else ark], "", expected)

    return make


for _kind in (
    "FloatMatrix",
    "DoubleMatrix",
    "FloatVector",
    "DoubleVector",
    "CompressedMatrix",
    "Int32Vector",
):
    for _form in ("binary", "text") if _kind.startswith(("Float", "Int")) else ("binary",):
        for _file in ("ark", "scp"):
            LAYOUTS[f"kaldi_{_kind}_{_form}_{_file}"] = kaldi_case(
                _kind, _form == "text", _file == "scp"
            )


@layout
def numpy_folder(folder: Path) -> Case:
    (root := folder / "in" / "deep").mkdir(parents=True)
    np.save(root / "f.npy", np.asfortranarray(MATRIX))
    np.save(root / "one.npy", np.int8(3))
    np.savez_compressed(root / "z.npz", x=LENGTHS, text=np.array(["no"]))
    np.save(root / "names.npy", np.array(["no"]))
    (root / "l.llc").write_bytes(chunk := lilcom.compress(MATRIX.copy()))
    (root / "README").write_text("Some words.\n")
    expected = {
        "f": MATRIX,
        "l": lilcom.decompress(chunk),
        "one": np.array(3, np.int8),
        "z/x": LENGTHS,
    }
    return Case([folder / "in"], "", {f"deep/{name}": array for name, array in expected.items()})


@layout
def npz_file(folder: Path) -> Case:
    np.savez(folder / "a.npz", **KEYED)
    return Case([folder / "a.npz"], "", KEYED)


@layout
def embeddings_with_parquet(folder: Path) -> Case:
    for name in ("img_emb", "metadata"):
        (folder / "dump" / name).mkdir(parents=True)
    for number, rows in ((10, range(7, 25)), (9, range(7))):
        np.save(
            folder / "dump" / "img_emb" / f"img_emb_{number:04d}.npy", MATRIX[rows].astype("f2")
        )
        table = pyarrow.table(
            {"key": [f"k{n}" for n in rows], "width": list(rows), "x": list(rows)}
        )
        pyarrow.parquet.write_table(
            table, folder / "dump" / "metadata" / f"metadata_{number}.parquet", row_group_size=4
        )
    expected = {f"k{n}": row.astype("f2") for n, row in enumerate(MATRIX)}
    return Case([folder / "dump"], "--id-column key --attr-column width", expected)
