"""TFLite files, against LiteRT and against manually computed values."""

import runpy
from itertools import cycle

import numpy as np
import pytest

import quantal as qt

from model_files import TINY_MODEL, TFLiteBuilder, create_interpreter, pack_nibbles, run_interpreter
from support import assert_same, import_peer


def assert_equals_litert(path):
    model, interpreter = qt.load(path), create_interpreter(path)
    schema = import_peer("ai_edge_litert.schema_py_generated").ModelT.InitFromPackedBuf(path.read_bytes())
    tensors = schema.subgraphs[0].tensors
    stored = {t.name.decode() for t in tensors if (data := schema.buffers[t.buffer].data) is not None and len(data)}
    assert set(model) == stored
    assert model.inputs == tuple(details["name"] for details in interpreter.get_input_details())
    assert model.outputs == tuple(details["name"] for details in interpreter.get_output_details())
    for details in interpreter.get_tensor_details()[: len(tensors)]:
        name, parameters = details["name"], details["quantization_parameters"]
        scales, zero_points, axis = parameters["scales"], parameters["zero_points"], parameters["quantized_dimension"]
        assert (name in model.params) == bool(scales.size)
        if scales.size:
            assert np.ravel(model.params[name].scale).tolist() == scales.tolist()
            assert np.ravel(model.params[name].zero_point).tolist() == zero_points.tolist()
        if name in stored:
            expected = interpreter.get_tensor(details["index"])
            if scales.size:
                scale_shape = [-1 if index == axis else 1 for index in range(expected.ndim)]
                expected = (expected - zero_points.astype(np.int64).reshape(scale_shape)).astype("f4") * scales.reshape(
                    scale_shape
                )
            assert_same(qt.dequantize(model[name]), expected.astype(np.float32))


@pytest.mark.parametrize(
    "name", ["kws_ref_model", "mobilenet_v1_0.25_224_quant", "conv14", "face_detection_short_range"]
)
def test_real_models_equal_litert(models, name):
    assert_equals_litert(models / f"{name}.tflite")


def test_bias_may_have_the_quantized_dimension_of_its_weights(models):
    path = models / "person_detect.tflite"
    model = qt.load(path)
    schema = import_peer("ai_edge_litert.schema_py_generated").ModelT.InitFromPackedBuf(path.read_bytes())
    assert not model.problems
    bias = qt.dequantize(model[schema.subgraphs[0].tensors[33].name.decode()])
    assert str(bias[:3]) == "[ 0.48422217 -0.02233199 -2.0110366 ]"
    for tensor in schema.subgraphs[0].tensors:  # LiteRT rejects the file, so read it through the schema's classes.
        data, scales = schema.buffers[tensor.buffer].data, tensor.quantization and tensor.quantization.scale
        if data is not None and scales is not None:
            codes = data.view({2: np.int32, 9: np.int8}[tensor.type]).reshape(tensor.shape)
            axis = -1 if tensor.quantization.quantizedDimension else 0
            expected = np.moveaxis(np.moveaxis(codes, axis, -1).astype(np.float32) * scales, -1, axis)
            assert_same(qt.dequantize(model[tensor.name.decode()]), expected)


def test_real_blockwise_weights_equal_litert(models):
    path = models / "qwen_fc_blockwise_quantized.tflite"
    (weight,), interpreter = qt.load(path).values(), create_interpreter(path, "AUTO")
    assert (weight.shape, weight.params.block) == ((1024, 1024), (1, 32))
    for column in (0, 31, 32, 1023):
        one_hot = np.zeros(interpreter.get_input_details()[0]["shape"], np.float32)
        one_hot[..., column] = 1
        # XNNPACK rounds the scales to bfloat16, which has 8 bits.
        np.testing.assert_allclose(
            qt.dequantize(weight[:, column]), run_interpreter(interpreter, one_hot).reshape(-1, 1024)[0], 2**-7
        )


def test_example_model_matches_its_script_and_runs_in_litert():
    assert_equals_litert(TINY_MODEL)
    assert runpy.run_path(TINY_MODEL.with_name("make_tiny_model.py"))["build_model"]() == TINY_MODEL.read_bytes()
    model = qt.load(TINY_MODEL)
    image = qt.quantize(np.random.default_rng(0).random((1, 16, 16, 3)), model.params[model.inputs[0]])
    assert len(set(run_interpreter(create_interpreter(TINY_MODEL), image.codes)[0])) > 5


def test_example_model_loads_without_optional_packages():
    model = qt.load(TINY_MODEL)
    assert (model.format, model.inputs, model.outputs) == ("TFLite", ("image",), ("logits",))
    assert model.params["image"] == qt.QParams("int8", 1 / 255, -128)
    assert (model["depthwise/weights"].shape, model.params["depthwise/weights"].axis) == ((1, 3, 3, 8), 3)
    assert not model["conv/weights"].codes.flags.writeable
    assert "image" not in model and model.get("image") is None
    with pytest.raises(qt.QuantalError, match="no tensor named 'image'"):
        model["image"]


@pytest.mark.parametrize("scale", [[0.5], [0.5, 2, 4]])
def test_odd_count_of_int4_codes_equals_litert(tmp_path, scale):
    builder = TFLiteBuilder()
    codes = builder.add_tensor("w", "int4", (3, 3), pack_nibbles(range(-4, 5)), scale=scale)
    builder.add_operator("DEQUANTIZE", [codes], builder.add_tensor("y", "float32", (3, 3)), version=6)
    path = builder.write(tmp_path / "m.tflite")
    assert_same(qt.dequantize(qt.load(path)["w"]), run_interpreter(create_interpreter(path)))


def test_int2_codes_are_widened_to_bytes(tmp_path):
    builder = TFLiteBuilder()
    builder.add_tensor("w", "int2", (5,), np.uint8([0b11100100, 0b10]), scale=[0.5])
    tensor = qt.load(builder.write(tmp_path / "m.tflite"))["w"]
    assert tensor.params == qt.QParams("int8", 0.5, qmin=-2, qmax=1)
    assert qt.dequantize(tensor).tolist() == [0, 0.5, -1, -0.5, -1]


@pytest.mark.parametrize("blocks", [{"blockSize": 2}, {"blockShape": [1, 2]}])
def test_blocks_with_zero_points(tmp_path, blocks):
    builder = TFLiteBuilder()
    builder.add_blockwise_tensor(
        "w",
        np.int8([[1, 2, 3, 4], [-1, -2, -3, -8]]),
        np.float16([[1, 2], [4, 8]]),
        np.int8([[0, 1], [-1, 0]]),
        **blocks,
    )
    model = qt.load(builder.write(tmp_path / "m.tflite"))
    assert list(model) == ["w"]
    assert qt.dequantize(model["w"]).tolist() == [[1, 2, 4, 6], [0, -4, -24, -64]]


SPARSE_LAYOUTS = {
    "rows": ([0, 1], [], [4, ([0, 2, 2, 3, 4], [0, 3, 1, 2])], 4),
    "columns": ([1, 0], [], [4, ([0, 1, 1, 3, 4], [3, 0, 2, 1])], 4),
    "both": ([0, 1], [], [([0, 2], [1, 3]), ([0, 1, 3], [2, 0, 1])], 3),
    "blocks": ([0, 1, 2, 3], [0, 1], [2, ([0, 1, 2], [1, 0]), 2, 2], 8),
    "row blocks": ([0, 1, 2], [1], [4, ([0, 1, 1, 3, 3], [1, 0, 1]), 2], 6),
}


@pytest.mark.parametrize("dtype", ["int8", "float32"])
@pytest.mark.parametrize("layout, index", [*zip(SPARSE_LAYOUTS, cycle(["Int32Vector", "Uint16Vector", "Uint8Vector"]))])
def test_sparse_tensors_equal_litert(tmp_path, layout, index, dtype):
    builder, (*description, count) = TFLiteBuilder(), SPARSE_LAYOUTS[layout]
    scale = [0.5] if dtype == "int8" else None
    sparsity = builder.create_sparsity(*description, index)
    sparse = builder.add_tensor("w", dtype, (4, 4), np.arange(1, count + 1, dtype=dtype), scale, sparsity=sparsity)
    builder.add_operator("DENSIFY", [sparse], builder.add_tensor("y", dtype, (4, 4), scale=scale))
    path = builder.write(tmp_path / "m.tflite")
    tensor = qt.load(path)["w"]
    assert_same(tensor.codes if scale else tensor, run_interpreter(create_interpreter(path)))


@pytest.mark.parametrize(
    "shape, levels, message",
    [
        ((2, 2), [2, ([0, 1, 2], [0, 2])], "do not fit shape"),
        ((2, 2), [2, ([0, 2, 1], [0, 1])], "do not fit shape"),
        ((2, 2), [2, ([0, 1, 1], [0])], "sparse indices do not"),
        ((2, 2**23), [([0, 2**12], [0] * 2**12), 2**23], "more elements than"),
        ((0, 2**30), [([0, 0], []), 2**30], "more elements than"),
        ((2**20, 2**20), [2**20, ([0, 1, 2], [0, 1])], "limit is 1 in 1024"),
    ],
)
def test_invalid_sparse_indices_are_rejected(tmp_path, shape, levels, message):
    builder = TFLiteBuilder()
    builder.add_tensor("w", "float32", shape, np.float32([1, 2]), sparsity=builder.create_sparsity([0, 1], [], levels))
    with pytest.raises(qt.QuantalError, match=message):
        qt.load(builder.write(tmp_path / "m.tflite"))["w"]


def test_subgraphs_with_repeated_and_empty_names_list_every_tensor(tmp_path):
    builder = TFLiteBuilder()
    builder.graph.inputs = [builder.add_tensor("w", "int8", (1,), scale=[2.0])]
    for index, name in enumerate(["w", "", "w#2", None, b"\xff"]):
        builder.add_tensor(name, "int32", (1,), np.int32([index]))
        builder.add_subgraph()
    model = qt.load(builder.write(tmp_path / "m.tflite"))
    assert {name: array.item() for name, array in model.items()} == {"w#3": 0, "#1": 1, "w#2": 2, "#2": 3, r"\xff": 4}
    assert model.params[model.inputs[0]].scale == 2


def test_buffer_after_the_flatbuffer_equals_litert(tmp_path):
    builder = TFLiteBuilder()
    codes = builder.add_tensor("w", "int8", (3,), np.int8([0, 0, 0]), scale=[0.5])
    builder.add_operator("DEQUANTIZE", [codes], builder.add_tensor("y", "float32", (3,)), version=2)
    builder.model.buffers[1] = builder.schema.BufferT(offset=1024, size=3)
    path = builder.write(tmp_path / "m.tflite")
    with pytest.raises(qt.QuantalError, match="'w' declares bytes 1,024 to 1,027"):
        qt.load(path)
    path.write_bytes(path.read_bytes().ljust(1024, b"\0") + bytes([1, 2, 255]))
    assert_same(qt.dequantize(qt.load(path)["w"]), run_interpreter(create_interpreter(path)))


def test_buffer_in_another_file(tmp_path):
    builder = TFLiteBuilder()
    builder.add_tensor("w", "int8", (2,), scale=[0.5], externalBuffer=7)
    builder.model.externalBuffers = [builder.schema.ExternalBufferT(id=7, group=0, offset=1, length=2)]
    builder.model.externalBufferGroups = [builder.schema.ExternalBufferGroupT(name="weights.bin")]
    (tmp_path / "weights.bin").write_bytes(bytes([9, 2, 4]))
    assert qt.dequantize(qt.load(builder.write(tmp_path / "m.tflite"))["w"]).tolist() == [1, 2]


def test_undecodable_tensors_do_not_affect_others(tmp_path):
    builder = TFLiteBuilder()
    schema = builder.schema
    builder.add_tensor("shape", "int32", (1,), np.int32([7]), scale=[0.0])
    builder.add_tensor("words", "string", (1,), np.uint8([1, 2, 3]))
    builder.add_tensor("miscounted", "int8", (3,), np.int8([1, 2, 3]), scale=[1.0, 2.0])
    for scheme in ("CustomQuantization", "MultiAxisQuantization"):
        details = {
            "detailsType": getattr(schema.QuantizationDetails, scheme),
            "details": getattr(schema, f"{scheme}T")(),
        }
        builder.add_tensor(scheme, "int8", (1,), np.int8([1]), quantization=schema.QuantizationParametersT(**details))
    model = qt.load(builder.write(tmp_path / "m.tflite"))
    assert model["shape"].tolist() == [7]
    messages = {"words": "string", "miscounted": "2 scales"} | {
        k: k for k in ("CustomQuantization", "MultiAxisQuantization")
    }
    assert set(model.problems) == set(messages)
    for name, message in messages.items():
        with pytest.raises(qt.QuantalError, match=f"'{name}'.*{message}"):
            model[name]


@pytest.mark.parametrize("shape, message", [((2**30, 4), "has 4 bytes, but int8"), ((-4,), "invalid shape")])
def test_invalid_shape_is_rejected(tmp_path, shape, message):
    builder = TFLiteBuilder()
    builder.add_tensor("w", "int8", shape, np.int8([1, 2, 3, 4]))
    with pytest.raises(qt.QuantalError, match=message):
        qt.load(builder.write(tmp_path / "m.tflite"))
