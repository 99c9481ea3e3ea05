"""QTensor's array interface: attributes, transposition, reshaping, comparison and NumPy's functions."""

import itertools
import math
import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import quantal as qt

import samples
from samples import generate_tensor
from support import assert_same, import_peer

SHAPE = (4, 3, 10)
GRANULARITIES = [{}, {"axis": 0}, {"axis": -2}, {"axis": 2}, {"block": (1, 1, 5)}, {"block": (2, 3, 4)}]
parametrize_formats = pytest.mark.parametrize(
    "name, granularity", list(itertools.product(["uint8", "int4"], GRANULARITIES)), ids=str
)


def assert_has_values(tensor, expected):
    """Both directly, and after a round trip through its public fields."""
    assert_same(qt.dequantize(tensor), expected)
    assert_same(qt.dequantize(qt.QTensor(tensor.codes, tensor.params, shape=tensor.shape)), expected)


def create_q8_0_tensor():
    blocks = np.zeros(4, [("scale", "<f2"), ("codes", "i1", 32)])
    blocks["scale"], blocks["codes"] = [1, 2, 3, 4], np.arange(32)
    values = np.float32(blocks["scale"][:, None] * blocks["codes"]).reshape(2, 64)
    return qt.QTensor(blocks.tobytes(), qt.BlockFormat("Q8_0"), shape=(2, 64)), values


@parametrize_formats
def test_transposing_moves_the_scales_with_their_axes(name, granularity, rng):
    tensor, values = generate_tensor(rng, name, SHAPE, **granularity)

    assert_has_values(tensor.T, values.T)
    for axes in [(1, 0, 2), (2, 0, 1), (0, -1, 1)]:
        assert_has_values(tensor.transpose(*axes), values.transpose(axes))
        assert_has_values(tensor[1:, :, 3:].transpose(axes)[1:], values[1:, :, 3:].transpose(axes)[1:])
    assert tensor.T.T.params.scale.shape == tensor.params.scale.shape


def find_block(scale_indices):
    """By exhaustive search, whether blocks describe an array that holds each element's index into the scales."""
    shape = scale_indices.shape
    for block in itertools.product(*(range(1, extent + 1) for extent in shape)):
        grid = [-(-extent // size) for extent, size in zip(shape, block, strict=True)]
        coordinates = [index // size for index, size in zip(np.indices(shape), block, strict=True)]
        if np.array_equal(np.ravel_multi_index(coordinates, grid), scale_indices):
            return block
    return None


@parametrize_formats
def test_reshaping_keeps_the_values_or_raises_where_no_blocks_describe_the_scales(name, granularity, rng):
    tensor, values = generate_tensor(rng, name, SHAPE, **granularity)
    grid = tensor.params.scale.shape
    numbering = qt.QParams("int8", np.arange(1, math.prod(grid) + 1).reshape(grid), **granularity)
    scale_indices = qt.dequantize(qt.QTensor(np.ones(SHAPE, np.int8), numbering)).astype(int) - 1

    for shape in [
        (120,),
        (12, 10),
        (4, 30),
        (2, 2, 3, 10),
        (4, 3, 2, 5),
        (1, 4, 1, 3, 10),
        (3, 4, 10),
        (8, 15),
        (6, 20),
    ]:
        if find_block(scale_indices.reshape(shape)):
            assert_has_values(tensor.reshape(shape), values.reshape(shape))
        else:
            with pytest.raises(qt.QuantalError, match="describe no axis or blocks"):
                tensor.reshape(shape)


def test_reshaping_keeps_a_channel_axis_and_shares_the_codes(rng):
    tensor, _ = generate_tensor(rng, "int8", SHAPE, axis=2)

    reshaped = tensor.reshape(-1, 10)

    assert (reshaped.shape, reshaped.params.axis) == ((12, 10), 1)
    assert np.shares_memory(reshaped.codes, tensor.codes)


@pytest.mark.parametrize("name", ["int8", "int4"])
def test_reshaping_a_view(name, rng):
    tensor, values = generate_tensor(rng, name, (5, 7))

    assert_has_values(tensor.T.reshape(-1), values.T.reshape(-1))
    assert_has_values(tensor[1:3].reshape(7, 2), values[1:3].reshape(7, 2))


@parametrize_formats
def test_reshaping_an_empty_tensor(name, granularity, rng):
    tensor, values = generate_tensor(rng, name, SHAPE, **granularity)

    for shape in [(0,), (0, 30), (1, 3, 0, 10)]:
        assert_has_values(tensor[:0].reshape(shape), values[:0].reshape(shape))


def test_a_block_format_transposes_and_reshapes_in_whole_blocks():
    tensor, values = create_q8_0_tensor()

    assert_same(qt.dequantize(tensor.T), values.T)
    assert_has_values(tensor.reshape(4, 32), values.reshape(4, 32))
    assert_has_values(tensor[::-1, 32:], values[::-1, 32:])
    with pytest.raises(qt.QuantalError, match="whole blocks of 32"):
        tensor.reshape(8, 16)
    with pytest.raises(qt.QuantalError, match="splits blocks"):
        tensor.T.codes  # noqa: B018


def test_dtype_and_nbytes():
    tensors = [qt.QTensor([1, 2, 3], qt.QParams(name, 1)) for name in ("int16", "int4")] + [create_q8_0_tensor()[0]]

    assert [(tensor.dtype, tensor.nbytes) for tensor in tensors] == [("int16", 6), ("int4", 2), ("Q8_0", 136)]


def test_float_of_one_element():
    tensor = qt.QTensor([[3, 5]], qt.QParams("int4", [0.5, 2], 1, axis=1))

    assert (float(tensor[0, 0]), float(tensor[:, 1:])) == (1, 8)
    with pytest.raises(TypeError, match=r"shape is \(1, 2\)"):
        float(tensor)


def test_repr_shows_the_first_values():
    params = qt.QParams("int8", 0.5)

    assert repr(qt.QTensor(np.arange(40, dtype=np.int8).reshape(4, 10), params)) == (
        f"QTensor([[0.0, 0.5, 1.0, 1.5, 2.0, 2.5, ...], ...], shape=(4, 10), params={params})"
    )
    assert repr(qt.QTensor([[1, 2], [3, 4]], params)).startswith("QTensor([[0.5, 1.0], [1.5, 2.0]], ")
    assert repr(qt.QTensor(3, params)).startswith("QTensor(1.5, ")


@pytest.mark.parametrize("name", ["int8", "int4", "float8_e4m3fn"])
def test_tensors_are_equal_if_shapes_parameters_and_codes_are(name):
    params = qt.QParams(name, [1, 2, 3], axis=0)
    tensor = qt.quantize([1, 2, 6], params)
    others = [qt.quantize([1, 2, 3], params), tensor[:2], qt.QTensor(tensor.codes, qt.QParams(name, 1), shape=(3,))]

    for copy in (tensor, pickle.loads(pickle.dumps(tensor)), tensor[::-1][::-1]):
        assert tensor == copy and np.array_equal(tensor, copy) and hash(tensor) == hash(copy)
    for other in others:
        assert tensor != other and not np.array_equal(tensor, other)


def test_equality_compares_the_parameters_of_each_block_in_any_spelling():
    codes = np.int8([[1, 2], [3, 4]])
    tensor = qt.QTensor(codes, qt.QParams("int8", [1, 2], [0, 5], axis=-2))

    assert tensor == tensor.T.T == tensor[...] == tensor.reshape(4).reshape(2, 2)
    assert tensor == qt.QTensor(codes, qt.QParams("int8", [[1], [2]], [[0], [5]], block=(1, 32)))
    assert tensor != qt.QTensor(codes, qt.QParams("int8", [1, 2], [0, 5], axis=-1))
    assert tensor != qt.QTensor(codes, qt.QParams("int8", [1, 2], [0, 5], axis=0, qmin=-127))


def test_equality_ignores_the_unused_half_of_the_last_byte():
    params = qt.QParams("uint4", 1)

    assert qt.QTensor(b"\x01", params, shape=(1,)) == qt.QTensor(b"\xf1", params, shape=(1,))


@pytest.mark.parametrize(
    "function",
    [
        np.transpose,
        np.matrix_transpose,
        np.squeeze,
        lambda a: np.transpose(a, axes=(1, 2, 0)),
        lambda a: np.swapaxes(a, 0, 1),
        lambda a: np.moveaxis(a, 0, -1),
        lambda a: np.reshape(a, (4, 2, -1)),
        lambda a: np.expand_dims(a, 0),
        np.ravel,
        np.linalg.matrix_transpose,
        lambda a: np.concatenate([a[0], a[0]], axis=None),
        lambda a: a.transpose(np.argsort([2, 0, 1])),
        lambda a: a.reshape(np.array([4, 6])),
    ],
)
def test_numpy_shape_functions_work(function, rng):
    tensor, values = generate_tensor(rng, "int8", (4, 1, 6), axis=0)

    assert_has_values(function(tensor), function(values))
    assert (np.shape(tensor), np.ndim(tensor), np.size(tensor, 2)) == ((4, 1, 6), 3, 6)


@pytest.mark.parametrize(
    "function",
    [
        np.flip,
        np.sum,
        np.abs,
        lambda a: np.stack([a, a]),
        lambda a: np.ravel(a, "F"),
        lambda a: np.reshape(a, 2, copy=True),
        lambda a: np.array_equal(a, 0),
        lambda a: np.concatenate([a, a], dtype="float32"),
        lambda a: np.zeros_like(a, np.float32),
    ],
)
def test_other_numpy_functions_raise(function):
    with pytest.raises(qt.QuantalError):
        function(qt.QTensor([[1, 2]], qt.QParams("int8", 1)))


@pytest.mark.parametrize("granularity", [{}, {"scale": [0.5, 1, 2, 4], "axis": 1}], ids=["per tensor", "per axis"])
def test_dask_maps_quantize_over_chunks_lazily(granularity):
    dask_array, computed_chunks = import_peer("dask.array"), []
    x, params = np.arange(24, dtype=np.float32).reshape(6, 4), qt.QParams("int8", **{"scale": 0.5} | granularity)
    chunks = dask_array.from_array(x, (2, 4)).map_blocks(lambda chunk: computed_chunks.append(1) or chunk, meta=x[:0])

    lazy = chunks.map_blocks(qt.quantize, params, dtype="int8")

    assert not computed_chunks
    assert lazy.compute() == qt.quantize(x, params)
    assert_same(lazy.map_blocks(qt.dequantize, dtype="float32").compute(), qt.dequantize(qt.quantize(x, params)))


def test_numpy_concatenate_and_zeros_like_accept_tensors():
    tensor = qt.QTensor([[1, 2]], qt.QParams("int8", 0.5, 3))

    zeros = np.zeros_like(tensor, np.int8, "C")

    assert np.concatenate([tensor, zeros]) == qt.QTensor([[1, 2], [3, 3]], tensor.params)


@pytest.mark.slow
def test_zeros_like_keeps_the_array_library():
    torch = import_peer("torch")

    assert torch.equal(np.zeros_like(qt.quantize(torch.ones(2), qt.QParams("int8", 1, 3))).codes, torch.tensor([3, 3]))


@pytest.mark.parametrize("name", [*samples.CODE_TYPES, "int64"])
@pytest.mark.parametrize("buffer_type", [bytes, bytearray, memoryview])
def test_raw_bytes_with_a_shape(name, buffer_type, rng):
    tensor, values = generate_tensor(rng, name, (3, 5))
    data = tensor.codes.tobytes()

    assert_same(qt.dequantize(qt.QTensor(buffer_type(data), tensor.params, shape=(3, 5))), values)
    with pytest.raises(qt.QuantalError, match=f"Got {len(data) - 1} bytes"):
        qt.QTensor(buffer_type(data[1:]), tensor.params, shape=(3, 5))


@pytest.mark.parametrize("index", [np.s_[:, :512], np.s_[:, 1:512], np.s_[::-1, ::3]], ids=str)
def test_codes_of_a_packed_slice_have_bounded_peak_memory(index):
    view = qt.QTensor(np.zeros(2**19, np.uint8), qt.QParams("int4", 1), shape=(1024, 1024))[index]

    tracemalloc.start()
    codes, (_, peak) = view.codes, tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert peak < 5 * codes.nbytes


class DLPackExporter:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_cpu_arrays_that_only_export_dlpack():
    x, out = np.float32([[1, 2], [3, 4]]), np.zeros((2, 2), np.int8)

    result = qt.quantize(DLPackExporter(x.T[::-1]), qt.QParams("int8", 0.5), out=DLPackExporter(out))

    assert out.tolist() == [[4, 8], [2, 6]]
    assert qt.dequantize(qt.QTensor(DLPackExporter(out), result.params)).tolist() == [[2, 4], [1, 3]]


@pytest.mark.slow
def test_dlpack_exporter_of_bfloat16():
    torch = import_peer("torch")

    values = qt.dequantize(DLPackExporter(torch.tensor([1.5, -2], dtype=torch.bfloat16)), "bfloat16")

    assert_same(values, np.array([1.5, -2], ml_dtypes.bfloat16))


@pytest.mark.slow
def test_pytorch_tensors_without_the_private_functions(monkeypatch):
    torch = import_peer("torch")
    monkeypatch.setattr("quantal.arrays.pytorch._find_private", lambda path, public_function: public_function)
    x, out = torch.arange(77.0).reshape(7, 11), torch.empty(11, 7)

    tensor = qt.quantize(x, qt.QParams("int8", [1] * 7, axis=0))
    qt.dequantize(tensor.T, out=out)

    assert torch.equal(out, x.T) and out._version == 1
