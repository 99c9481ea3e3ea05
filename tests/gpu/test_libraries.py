"""Each library's arrays are accepted without conversion, and results belong to that library."""

import ml_dtypes
import numpy as np
import pytest

import quantal as qt

from support import assert_same

RNG = np.random.default_rng(0)
X = RNG.standard_normal((5, 7, 33), np.float32)
INT8 = qt.QParams("int8", 0.02, -3)
CHANNELS = qt.QParams("int8", RNG.uniform(0.01, 0.03, 7), RNG.integers(-9, 9, 7), axis=1)
INT4_BLOCKS = qt.QParams("int4", RNG.uniform(0.1, 0.3, (5, 7, 3)), block=(1, 1, 16))


@pytest.mark.parametrize("params", [INT8, CHANNELS, INT4_BLOCKS], ids=["tensor", "channels", "odd-int4"])
def test_quantize_and_dequantize(library, params):
    t, expected = qt.quantize(library.from_numpy(X), params), qt.quantize(X, params)

    assert_same(library.to_numpy(t.codes), expected.codes)
    assert_same(library.to_numpy(qt.dequantize(t)), qt.dequantize(expected))


def test_host_scalars_combine_with_any_array(library):
    for number in (0.3, np.float32(0.4), np.array(0.5, np.float32), np.array(0.6, ">f4")):
        assert_same(library.to_numpy(qt.multiply(library.from_numpy(X), number)), qt.multiply(X, number))


@pytest.mark.parametrize("shape", [(), (1,), (1, 3, 1), (0,), (3, 0)])
def test_unusual_shapes(library, shape):
    x = np.full(shape, 0.7, np.float32)

    assert_same(library.to_numpy(qt.quantize(library.from_numpy(x), INT8).codes), qt.quantize(x, INT8).codes)


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_narrow_floats(library, name):
    x = X.astype(getattr(ml_dtypes, name, name))
    if name != "float16" and library.name == "dlpack-cpu":
        with pytest.raises(qt.QuantalError, match=f"has no dtype {name}"):
            qt.dequantize(library.from_numpy(X), name)
        return

    result = qt.dequantize(library.from_numpy(X), name)

    assert_same(library.to_numpy(result), x)
    assert_same(library.to_numpy(qt.dequantize(result)), x.astype(np.float32))


def test_parameters_may_come_from_the_device(library):
    scale, zero_point = library.from_numpy(CHANNELS.scale), library.from_numpy(CHANNELS.zero_point)

    assert qt.QParams("int8", scale, zero_point, axis=1) == CHANNELS
    with pytest.raises(qt.QuantalError, match="not finite"):
        qt.QParams("int8", library.from_numpy(np.float32([1, np.inf])), axis=0)


@pytest.mark.parametrize("params", [CHANNELS, INT4_BLOCKS], ids=["channels", "int4"])
def test_slices(library, params):
    t, expected = qt.quantize(library.from_numpy(X), params), qt.quantize(X, params)

    for index in (np.s_[2, 1:4], np.s_[::-1, None, :, 30:4:-3], np.s_[4:2], np.s_[1, 2, 3]):
        assert_same(library.to_numpy(qt.dequantize(t[index])), qt.dequantize(expected[index]))
        assert_same(library.to_numpy(t[index].codes), expected[index].codes)


def test_gguf_blocks(library):
    data, blocks = RNG.integers(0, 256, 6 * 210, np.uint8), qt.BlockFormat("Q6_K")
    t, expected = (qt.QTensor(codes, blocks, shape=(3, 512)) for codes in (library.from_numpy(data), data))

    assert_same(library.to_numpy(qt.dequantize(t)), qt.dequantize(expected))
    assert_same(library.to_numpy(qt.dequantize(t[1:])), qt.dequantize(expected[1:]))


def test_calibration_reads_any_library(library):
    assert qt.calibrate(library.from_numpy(X), "int8", axis=1) == qt.calibrate(X, "int8", axis=1)


def test_alternating_types_and_strides_of_one_shape(library_with_views):
    from_numpy, to_numpy, x = library_with_views.from_numpy, library_with_views.to_numpy, X[0, :, :7].copy()

    for _ in range(2):
        assert_same(to_numpy(qt.relu(from_numpy(x))), qt.relu(x))
        assert_same(to_numpy(qt.relu(from_numpy(x).T)), qt.relu(x.T))
        assert_same(to_numpy(qt.relu(from_numpy(x.astype(np.float16)))), qt.relu(x.astype(np.float16)))


@pytest.mark.parametrize("length", [1, 63, 1000])
def test_no_alignment_writes_outside_out(library_with_views, length):
    from_numpy, to_numpy, x = library_with_views.from_numpy, library_with_views.to_numpy, X.reshape(-1)
    for start in range(17):
        source, target = slice(start % 5, start % 5 + length), slice(start, start + length)
        codes, expected = from_numpy(np.full(1040, 99, np.int8)), np.full(1040, 99, np.int8)

        qt.quantize(from_numpy(x)[source], INT8, out=codes[target])

        qt.quantize(x[source], INT8, out=expected[target])
        assert_same(to_numpy(codes), expected)
        values = qt.dequantize(qt.QTensor(codes[target], INT8))
        assert_same(to_numpy(values), qt.dequantize(qt.QTensor(expected[target], INT8)))


@pytest.mark.parametrize("target", [np.s_[4:-4], np.s_[:-8], np.s_[8:], np.s_[5:-3]], ids=str)
def test_out_may_overlap_an_input(library_with_views, target):
    x = RNG.standard_normal(300_000, np.float32)
    array, expected = library_with_views.from_numpy(x), x.copy()
    expected[target] = x[4:-4] * np.float32(3)

    qt.multiply(array[4:-4], 3.0, out=array[target])

    assert_same(library_with_views.to_numpy(array), expected)


def test_out_may_be_an_input_transposed(library_with_views):
    x = RNG.standard_normal((300, 300), np.float32)
    array = library_with_views.from_numpy(x)

    qt.add(array, array.T, out=array)

    assert_same(library_with_views.to_numpy(array), x + x.T)


def test_plan_reads_the_current_contents_of_its_arrays(library_with_views):
    from_numpy, to_numpy = library_with_views.from_numpy, library_with_views.to_numpy
    x, codes = from_numpy(X), from_numpy(np.zeros(X.shape, np.int8))
    plan = qt.plan(qt.quantize, x, to=CHANNELS, out=codes)

    qt.relu(x, out=x)

    assert plan().codes is codes
    assert_same(to_numpy(codes), qt.quantize(qt.relu(X), CHANNELS).codes)
    assert_same(to_numpy(plan(from_numpy(-X)).codes), qt.quantize(-X, CHANNELS).codes)
    with pytest.raises(qt.QuantalError, match="Create a new plan"):
        plan(from_numpy(X[1:]))


def test_arrays_on_different_devices_raise(library):
    array = library.from_numpy(X)
    if library.name.endswith("cpu"):
        assert_same(library.to_numpy(qt.add(X, array)), X + X)
        return
    for call in (lambda: qt.add(array, X), lambda: qt.relu(array, out=X.copy()), lambda: qt.relu(X, out=array)):
        with pytest.raises(qt.QuantalError, match=r"on cpu.* on (cuda|opencl):0|on (cuda|opencl):0.* on cpu"):
            call()
    with pytest.raises(qt.QuantalError, match="out is on cpu"):
        qt.relu(library.from_numpy(np.ones((), np.float32)), out=np.ones((), np.float32))
    with pytest.raises(qt.QuantalError, match="Omit device=, or move the arrays"):
        qt.relu(array, device="cpu")


@pytest.mark.parametrize("name", ["torch-cpu", "dlpack-cpu"])
def test_host_arrays_of_any_library_run_on_a_gpu(load_library, name, gpu):
    library = load_library(name)

    assert_same(
        library.to_numpy(qt.quantize(library.from_numpy(X), INT8, device=gpu).codes), qt.quantize(X, INT8).codes
    )


def test_a_read_only_export_is_not_written_to(load_library):
    out = load_library("dlpack-cpu").from_numpy(X)
    out.array.setflags(write=False)

    with pytest.raises(qt.QuantalError, match="read-only"):
        qt.relu(X, out=out)
