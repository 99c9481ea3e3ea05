"""The kernel cache without a home directory, and the AVX-512 and VNNI code generators on a processor with AVX2.

As a script, this file prints the checksums of a set of results, for the target that QUANTAL_ISA names.
"""

import hashlib
import os
import re
import subprocess
import sys
from functools import cache

import numpy as np
import platformdirs
import pytest

import quantal as qt
from quantal.backends import kernel_cache
from quantal.backends.cpu import target_selection
from quantal.backends.cpu.target import resize_integer
from quantal.backends.llvm import jit
from quantal.backends.llvm.builder import Function, Value, concatenate
from quantal.dtypes import FLOAT32, INT8, INT16, INT32, UINT8

TARGETS_BY_NAME = {target.name: target for target in target_selection.TARGETS}
IR_DTYPES = {"i8": INT8, "i16": INT16, "i32": INT32, "float": FLOAT32}
AVX2_NAMES = {"pmaddw.d": "avx2.pmadd.wd", "pmaddubs.w": "avx2.pmadd.ub.sw", "mask.cvtps2dq": "avx.cvt.ps2dq.256"}
AVX512_DECLARATION = r"declare (<.*>) @llvm\.x86\.(avx512\.(.*)\.\d+)\((.*)\)"


def raise_missing_home_error(*args, **options):
    raise RuntimeError("could not determine the home directory")


@pytest.mark.parametrize("user_cache_dir", [raise_missing_home_error, lambda *args, **options: "~/.cache/quantal"])
def test_kernels_compile_without_a_home_directory(user_cache_dir, monkeypatch, tmp_path):
    """Depending on its version, platformdirs raises or leaves the tilde in the path."""
    monkeypatch.delenv("QUANTAL_CACHE_DIR", raising=False)
    monkeypatch.setattr(platformdirs, "user_cache_dir", user_cache_dir)
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    monkeypatch.chdir(tmp_path)
    assert kernel_cache.load_or_compile(["key"], lambda: b"code") == b"code"
    assert list(tmp_path.iterdir()) == []


def parse_vector_type(text):
    lane_count, name = re.fullmatch(r"(?:<(\d+) x )?(\w+)>?", text).groups()
    return IR_DTYPES[name], int(lane_count or 1)


def emit_permutation(table, indices):
    f, indices = table.f, indices.reinterpret(UINT8 if indices.dtype is INT8 else INT32) & table.lane_count - 1
    return concatenate([f.emit(f"extractelement {table}, {index}", table.dtype) for index in indices.split(1)])


def emit_emulated_instruction(name, result_dtype, result_lane_count, args):
    """An AVX-512 instruction as Intel's manual defines it, from AVX2 and portable instructions."""
    if name == "permvar.si":
        return emit_permutation(*args)
    if name == "vpermi2var.qi":
        return emit_permutation(concatenate([args[0], args[2]]), args[1])
    if name in ("vpdpbusd", "vpdpwssd"):
        total, dtypes = args[0], (UINT8, INT8) if name == "vpdpbusd" else (INT16, INT16)
        a, b = (resize_integer(arg.reinterpret(dtype), INT32) for arg, dtype in zip(args[1:], dtypes, strict=True))
        products, group_size = a * b, a.lane_count // total.lane_count
        for first in range(group_size):
            total += products.shuffle(range(first, products.lane_count, group_size))
        return total
    callee = "llvm.x86." + AVX2_NAMES.get(name, f"avx2.{name}")
    halves = [arg.split(arg.lane_count // 2) for arg in (args[:1] if name == "mask.cvtps2dq" else args)]
    f, lane_count = args[0].f, result_lane_count // 2
    return concatenate([f.call(callee, result_dtype, *x, lane_count=lane_count) for x in zip(*halves, strict=True)])


def replace_avx512_intrinsics(text):
    declarations = dict.fromkeys(line for line in text.splitlines() if line.startswith("declare"))
    body = [line for line in text.splitlines() if line not in declarations]
    for result_type, full_name, name, parameter_types in re.findall(AVX512_DECLARATION, text):
        f = Function(f"emulated.{full_name}", None, [])
        args = [Value(f, f"%a{i}", *parse_vector_type(part)) for i, part in enumerate(parameter_types.split(", "))]
        f.ret(emit_emulated_instruction(name, *parse_vector_type(result_type), args))
        signature = f"{result_type} @{f.name}({', '.join(map(str, args))})"
        body.append(f.format_definition().replace(f"void @{f.name}()", signature))
        declarations |= dict.fromkeys(f.declarations.values())
    kept_declarations = [line for line in declarations if "@llvm.x86.avx512." not in line]
    return "\n".join([*kept_declarations, *body]).replace("@llvm.x86.avx512.", "@emulated.avx512.")


def install_emulation(target):
    """Compile each module for `target`, which fails if it lacks an instruction, but run an AVX2 equivalent."""
    initialize = jit.MachineCode.__init__

    def initialize_emulated(self, text, name, machine, optimization_level=2):
        if "@llvm.x86.avx512." in text:
            jit.emit_assembly(text, machine)
        initialize(self, replace_avx512_intrinsics(text), name, TARGETS_BY_NAME["avx2"].machine, 0)

    jit.MachineCode.__init__ = initialize_emulated
    target_selection.get_host_features = lambda: target.features


def generate_layer_results(create_codes):
    to, weights_params = qt.QParams("int8", 0.9, -3), qt.QParams("int8", 0.01)
    for channel_count, output_count, group_count in [(19, 72, 1), (3, 10, 1), (80, 80, 80), (24, 24, 24)]:
        x = create_codes((1, 7, 9, channel_count))
        weights = create_codes((output_count, 3, 3, channel_count // group_count), weights_params)
        result = qt.conv2d(x, weights, padding="same", groups=group_count, to=to, runtime="litert_reference")
        yield f"conv2d {channel_count} {output_count} {group_count}", result
    for dtype in ("int8", "int16"):
        a, b = create_codes((5, 300), qt.QParams(dtype, 0.05)), create_codes((300, 64), weights_params)
        yield f"matmul {dtype}", qt.matmul(a, b, to=qt.QParams(dtype, 0.7))


def generate_other_results(create_codes, x):
    to = qt.QParams("int8", 0.04, -3)
    for channel_count in (3, 80):
        image = create_codes((1, 9, 21, channel_count))
        yield f"avg_pool2d {channel_count}", qt.avg_pool2d(image, 3, 2, to=to)
        yield f"resize {channel_count}", qt.resize(image, (13, 30))
        yield f"mean {channel_count}", qt.mean(image, to=to)
        yield f"softmax {channel_count}", qt.softmax(image, to=qt.QParams("int8", 1 / 256, -128))
    for dtype, block_size in [("int8", 16), ("int4", 32), ("uint8", 128), ("nf4", 64)]:
        yield f"quantize_dynamic {dtype}", qt.quantize_dynamic(x, dtype, block=(1, block_size))
    for name in ("Q4_0", "IQ4_NL"):
        yield f"encode {name}", qt.quantize(x, qt.BlockFormat(name))
    random_bytes = create_codes((4, 110), qt.QParams("uint8", 1)).codes & 0xBF  # The scales are finite.
    yield "decode Q3_K", qt.dequantize(qt.QTensor(random_bytes, qt.BlockFormat("Q3_K"), (4, 256)))
    yield "quantize in blocks of 20", qt.quantize(x, qt.QParams("int8", x[:, ::20] ** 2 + 0.01, block=(1, 20)))
    yield "quantize transposed", qt.quantize(x.T, to)
    codes = create_codes((37, 512))
    yield "multiply", qt.multiply(codes, codes, to=to)
    yield "logistic table", qt.logistic(codes, to=qt.QParams("int8", 1 / 256, -128), runtime="xnnpack")


def print_checksums(group):
    rng = np.random.default_rng(0)

    def create_codes(shape, params=None):
        params = params or qt.QParams("int8", 0.05, 7)
        limits = np.iinfo(params.dtype)
        return qt.QTensor(rng.integers(limits.min, limits.max, shape, params.dtype, endpoint=True), params)

    generators = {
        "layers": generate_layer_results(create_codes),
        "others": generate_other_results(create_codes, rng.normal(size=(37, 512)).astype(np.float32)),
    }
    for name, result in generators[group]:
        array = result.codes if isinstance(result, qt.QTensor) else result
        print(name, hashlib.sha256(array.tobytes()).hexdigest())


@cache
def compute_checksums(target_name, group):
    environment = {**os.environ, "QUANTAL_ISA": target_name}
    return subprocess.check_output([sys.executable, __file__, group], env=environment, text=True).splitlines()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target_name", "group"),
    [("avx512", "layers"), ("avx512vnni", "layers"), ("avxvnni", "layers"), ("avx512vbmi", "others")],
)
def test_emulated_targets_give_the_results_of_avx2(target_name, group):
    if TARGETS_BY_NAME["avx2"] not in target_selection.list_host_targets():
        pytest.skip("The emulation requires AVX2.")
    expected = compute_checksums("avx2", group)
    assert expected
    assert compute_checksums(target_name, group) == expected


if __name__ == "__main__":
    if os.environ["QUANTAL_ISA"] != "avx2":
        install_emulation(TARGETS_BY_NAME[os.environ["QUANTAL_ISA"]])
    print_checksums(sys.argv[1])
