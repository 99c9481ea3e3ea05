"""qt.save, and loading its files."""

import itertools
import json
import os

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import quantal as qt
from quantal.models import streaming

from support import assert_same

RNG = np.random.default_rng(0)
VALUES = RNG.normal(size=(3, 7)).astype(np.float32)
BLOCKS = qt.QParams("int4", RNG.random((3, 2)), RNG.integers(-8, 8, (3, 2)), block=(1, 4))
PARAMS = {
    **{dtype: qt.QParams(dtype, 0.25) for dtype in ("uint8", "int8", "uint16", "int16", "int32", "int4", "uint4")},
    **{dtype: qt.QParams(dtype, 0.25) for dtype in ("float8_e4m3fn", "float8_e5m2", "float4_e2m1fn")},
    "last axis": qt.QParams("int8", np.linspace(-1, 1, 7), np.arange(7), axis=-1),
    "blocks": BLOCKS,
    "narrow": qt.QParams("int8", 0.01, qmin=-127, qmax=100),
    "fractional": qt.QParams("uint8", 0.1, 12.5),
    "offset that is no code": qt.QParams("qasymm8", 0.1, -300),
}


def save_and_load(tmp_path, tensors):
    qt.save(tmp_path / "t.safetensors", tensors)
    model = qt.load(tmp_path / "t.safetensors")
    assert list(model) == list(tensors)
    return model


def assert_same_tensor(actual, expected):
    assert (actual.params, actual.shape) == (expected.params, expected.shape)
    assert actual.codes.tobytes() == expected.codes.tobytes()
    assert_same(qt.dequantize(actual), qt.dequantize(expected))


@pytest.mark.parametrize("kind", PARAMS)
def test_quantized_tensor_and_its_slices_round_trip(tmp_path, kind):
    tensor = qt.quantize(VALUES, PARAMS[kind])
    tensors = {
        "whole": tensor,
        "inner": tensor[1:, 1:6],
        "reversed": tensor[::-1],
        "none": tensor[:0],
        "one": tensor[0, 0],
    }
    model = save_and_load(tmp_path, tensors)
    for name, expected in tensors.items():
        assert_same_tensor(model[name], expected)


def test_decode_only_code_types_round_trip(tmp_path):
    tensors = {
        "int64": qt.QTensor(np.int64([2**40]), qt.QParams("int64", 0.5)),
        "fp8 as bytes": qt.QTensor(np.uint8([0x38, 0xC0]), qt.QParams("float8_e4m3fn", 2)),
        "gguf": qt.QTensor(RNG.integers(0, 60, (2, 144), np.uint8), qt.BlockFormat("Q4_K"), shape=(2, 256)),
    }
    for name, tensor in save_and_load(tmp_path, tensors).items():
        assert_same_tensor(tensor, tensors[name])


def test_arrays_in_any_layout(tmp_path):
    tensors = {"t": VALUES.T, "bool": VALUES > 0, "bf16": VALUES.astype(ml_dtypes.bfloat16), "0-d": np.float64(2)}
    tensors |= {"empty": VALUES[:0], "l.qweight": np.int32([[1]]), "l.scales": VALUES}
    for name, array in save_and_load(tmp_path, tensors).items():
        assert_same(array, tensors[name])
    assert_same(save_and_load(tmp_path, {"big-endian": VALUES.astype(">f4")})["big-endian"], VALUES)


def test_names_may_collide_with_parameter_names(tmp_path):
    tensor = qt.quantize(VALUES, BLOCKS)
    model = save_and_load(tmp_path, {"w": tensor, "w.scale": VALUES, "w.scale#2": tensor, "": tensor, "é\n": VALUES})
    assert_same(model["w.scale"], VALUES)
    for name in ("w", "w.scale#2", ""):
        assert_same_tensor(model[name], tensor)


def test_the_file_is_as_documented_and_the_safetensors_library_reads_it(tmp_path):
    save_and_load(tmp_path, {"w": qt.QTensor([1, -2, 3], qt.QParams("int4", 0.5, 1))})
    with safe_open(tmp_path / "t.safetensors", "numpy") as file:
        metadata, names = file.metadata(), file.keys()
        assert {name: file.get_tensor(name).tolist() for name in names} == {
            "w": [0xE1, 3],
            "w.scale": 0.5,
            "w.zero_point": 1,
        }
    record = {"dtype": "int4", "shape": [3], "axis": None, "block": None, "limits": None}
    assert json.loads(metadata["quantal.tensors"]) == {"w": record | {"scale": "w.scale", "zero_point": "w.zero_point"}}
    assert metadata["quantal.version"] == "1"


def test_a_model_can_overwrite_its_own_file(tmp_path):
    model = save_and_load(tmp_path, {"w": (expected := qt.quantize(VALUES, BLOCKS))})
    assert_same_tensor(save_and_load(tmp_path, model)["w"], expected)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="There are no named pipes.")
@pytest.mark.parametrize("force", [False, True])
def test_named_pipe_is_never_replaced(tmp_path, force):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(qt.QuantalError, match="a device, a pipe"):
        qt.save(pipe, {"w": VALUES}, force=force)
    assert pipe.is_fifo()


def test_the_file_of_another_program_is_replaced_only_with_force(tmp_path):
    save_file({"foreign": VALUES}, path := tmp_path / "model.safetensors")
    with pytest.raises(qt.QuantalError, match="force=True"):
        qt.save(path, {"saved": VALUES})
    assert list(qt.load(path)) == ["foreign"]
    qt.save(path, {"saved": VALUES}, force=True)
    assert list(qt.load(path)) == ["saved"]


@pytest.mark.parametrize(
    "tensors, cause",
    [
        ([VALUES], "Pass a dict"),
        ({1: VALUES}, "tensor's name"),
        ({"\ud800": VALUES}, "tensor's name"),
        ({"__metadata__": VALUES}, "reserves"),
        ({"a": np.array(["text"])}, "safetensors does not support"),
    ],
)
def test_invalid_tensors_leave_no_file(tmp_path, tensors, cause):
    with pytest.raises(qt.QuantalError, match=cause):
        qt.save(tmp_path / "t.safetensors", tensors)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "version, records, cause",
    [
        ("2", "{}", "Upgrade Quantal"),
        ("1", '{"w": {}}', "incomplete"),
        ("1", '{"w": 3}', "incomplete"),
        ("1", '{"w": {"shape": [3, 7], "block": null, "axis": null, "limits": [1]}}', "incomplete"),
        ("1", "", "JSON"),
    ],
)
def test_newer_or_corrupt_file_is_rejected(tmp_path, version, records, cause):
    save_file({"w": VALUES}, tmp_path / "t.safetensors", {"quantal.version": version, "quantal.tensors": records})
    with pytest.raises(qt.QuantalError, match=cause):
        qt.load(tmp_path / "t.safetensors")


@pytest.mark.parametrize("shape", [(37, 7), (5, 3, 32), (640,)])
def test_chunks_of_two_tensors_are_the_same_rows(tmp_path, monkeypatch, shape):
    values = RNG.normal(size=shape).astype(np.float32)
    options = [{}, {"axis": 0}, {"axis": -1}, {"block": (3, *[2] * (len(shape) - 1))}]
    params = [qt.calibrate(values, "int4", **option) for option in options]
    params += [qt.BlockFormat("Q4_0")] * (shape[-1] % 32 == 0)
    model = save_and_load(tmp_path, {str(index): qt.quantize(values, item) for index, item in enumerate(params)})
    monkeypatch.setattr(streaming, "CHUNK_ELEMENTS", 50)
    for first, second in itertools.pairwise(model):
        pairs = list(streaming.read_paired_chunks(model, first, model, second))
        assert len(pairs) > 1 or len(shape) == 3
        assert all(left.shape == right.shape for left, right in pairs)
        for name, chunks in zip((first, second), zip(*pairs, strict=True), strict=True):
            assert_same(np.concatenate([qt.dequantize(chunk) for chunk in chunks]), qt.dequantize(model[name]))
