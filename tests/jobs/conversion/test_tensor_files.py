"""safetensors in and out, and PyTorch files."""

import os

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import featstore
from featstore.format.dtypes import to_array
from samples import assert_same, run_cli

DTYPES = "bool uint8 int16 int64 float16 bfloat16 float32 float64 float8_e4m3fn float8_e5m2"
TENSORS = {name: (torch.rand(3, 5) * 9).to(getattr(torch, name)) for name in DTYPES.split()}
TENSORS |= {"a/scalar": torch.tensor(3), "empty": torch.zeros(0, 4)}


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_holds(store, tensors):
    assert set(store.ids) == set(tensors)
    for name, tensor in tensors.items():
        assert_same(store[name], to_array(tensor))


def test_safetensors_go_in_and_out_bit_for_bit(server):
    save_file(TENSORS, "t.safetensors", {"layer": "9"})
    assert not featstore.convert(f"{server.url}/t.safetensors", "store").failed
    assert_holds(store := featstore.open("store"), TENSORS)
    assert store.info("bool").attrs == {"layer": "9"}
    report = featstore.export("store", "back.safetensors", to="safetensors")
    assert (report.written, report.other_dtype) == (len(TENSORS), 0)
    assert_holds(store, load_file("back.safetensors"))


def test_a_pytorch_files_fields_keep_their_order():
    torch.save({"hidden": torch.ones(9, 2), "embedding": torch.ones(4)}, "a.pt")
    featstore.convert("a.pt", "store", samples="/", trust_pt=True)
    assert featstore.open("store").lengths.tolist() == [9]


def test_a_file_for_each_sample():
    os.mkdir("in")
    for n in range(2):
        save_file(
            {"hidden": torch.ones(n + 1, 2), "n": torch.tensor(n)},
            f"in/{n}.safetensors",
            {"text": "é"},
        )
    featstore.convert("in", "store", samples="/")
    sample = featstore.open("store")["1"]
    assert (sample["hidden"].shape, sample["n"], sample["text"]) == ((2, 2), 1, "é")
    featstore.export("store", "back", to="safetensors")
    with safe_open("back", "np") as file:
        assert file.get_tensor("1/text").tobytes().decode() == "é" and len(file.keys()) == 6


@pytest.mark.parametrize("fault", ["cut short", "more follows", "header"])
def test_a_damaged_safetensors_file_fails(fault):
    save_file({"a": torch.ones(99), "b": torch.ones(99)}, "t.safetensors")
    with open("t.safetensors", "r+b") as file:
        if fault == "cut short":
            file.truncate(os.path.getsize("t.safetensors") - 1)
        else:
            file.seek(*((0, os.SEEK_END) if fault == "more follows" else (14,)))
            file.write(b"\1" * 99 if fault == "more follows" else b"[")
    report = featstore.convert("t.safetensors", "store")
    assert (
        report.failed and report.written == {"cut short": 1, "more follows": 2, "header": 0}[fault]
    )


@pytest.mark.parametrize("is_zip", [True, False])
def test_pytorch_files_need_the_flag_that_the_error_names(is_zip, monkeypatch):
    os.mkdir("in")
    # torch cannot load its own float8 from the older format.
    tensors = {name: one for name, one in TENSORS.items() if is_zip or "float8" not in name}
    strided = torch.rand(4, 6, requires_grad=True).T[1:]
    for name, value in (("one", strided), ("many", {"x": tensors, "y": [strided], "step": 5})):
        torch.save(value, f"in/{name}.pt", _use_new_zipfile_serialization=is_zip)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "load", None)
        result = run_cli("convert", "in", "-o", "store")
    assert result.exit_code == 1 and "--trust-pt" in result.stderr
    assert run_cli("convert", "in", "-o", "store", "--trust-pt").exit_code == 0
    expected = {f"many/x/{name}": tensor for name, tensor in tensors.items()}
    assert_holds(store := featstore.open("store"), expected | {"one": strided, "many/y/0": strided})
    assert store.info("many/y/0").attrs == {"step": 5}


class Planted:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_even_a_trusted_file_runs_no_code(monkeypatch):
    torch.save({"x": Planted()}, "t.pt")
    assert "tensors alone" in featstore.convert("t.pt", "store", trust_pt=True).failed[0].cause
    assert not os.path.exists("ran")
    monkeypatch.setattr(torch, "__version__", "2.9.1")
    with pytest.raises(featstore.MissingExtraError, match=r"2\.10"):
        featstore.convert("t.pt", "store", trust_pt=True)


def test_a_tensor_file_gives_way_to_a_numpy_file_of_its_name():
    os.mkdir("in")
    torch.save(torch.ones(2), "in/a.pt")
    np.save("in/a.npy", [7])
    report = featstore.convert("in", "store", trust_pt=True)
    assert [f.id for f in report.failed] == ["in/a.pt"] and featstore.open("store")["a"] == [7]
