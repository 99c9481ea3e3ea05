"""The type annotations, signatures and docstrings of the public interface."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import quantal as qt

from support import import_peer

# Each line with a comment must cause the error that it names, and no other line may cause any.
PROGRAM = """
from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import quantal as qt


class ForeignArray:
    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0


Array = NDArray[Any]
x = np.zeros(4, np.float32)
params = qt.QParams("int8", 0.5)
t = qt.quantize(x, params, rounding="half_even")

assert_type(t, qt.QTensor[Array])
assert_type(t.T[0].codes, Array)
assert_type(qt.dequantize(t), Array)
assert_type(qt.dequantize(qt.quantize(ForeignArray(), params), "float16"), ForeignArray)
assert_type(qt.multiply(t, 2, to=params), qt.QTensor[Array])
assert_type(qt.multiply(x, x, scale=0.5, to=np.uint8), Array)
assert_type(qt.relu([1, 2]), Array)
assert_type(qt.leaky_relu(t, alpha=0.1, to=params), qt.QTensor[Array])
assert_type(qt.fuse(lambda a, b: a * b)(t, x), Array)
assert_type(params.scale, NDArray[np.float32])
assert_type(qt.plan(qt.relu, x).spec, qt.Spec)
assert_type(qt.calibrate(x, "int8"), qt.QParams)
assert_type(qt.load("model.tflite"), qt.Model)
assert_type(qt.error(x, t), qt.ErrorFigures)
assert_type(qt.error(x, t).sqnr, float)
assert_type(qt.quantize_dynamic(x, axis=0), qt.QTensor[Array])
assert_type(qt.fake_quantize(ForeignArray(), params), ForeignArray)
assert_type(qt.__version__, str)

qt.quantize_typo  # attr-defined
qt.quantize(x, "int8")  # arg-type
qt.quantize(x, params, rounding="nearest")  # arg-type
qt.multiply(x, x, scael=2)  # call-overload
qt.relu(x, x)  # call-overload
t.scale  # attr-defined
"""


@pytest.mark.slow
def test_a_type_checker_infers_results_and_reports_type_errors(tmp_path):
    import_peer("mypy")
    (tmp_path / "program.py").write_text(PROGRAM)
    source_directory = Path(qt.__file__).parents[1]
    # In the project's root, mypy has the project's strict settings and reuses the cache of the lint run.
    command = [sys.executable, "-m", "mypy", str(tmp_path / "program.py")]
    environment = os.environ | {"MYPYPATH": str(source_directory)}

    output = subprocess.run(
        command, capture_output=True, text=True, env=environment, cwd=Path(__file__).parents[2]
    ).stdout

    errors = {
        (int(line), code) for line, code in re.findall(r"program.py:(\d+): error: .*\[([a-z-]+)\]$", output, re.M)
    }
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert errors == {(number, line.partition("  # ")[2]) for number, line in lines if "  # " in line}, output


def test_signatures_name_each_parameter():
    assert list(inspect.signature(qt.leaky_relu).parameters) == [
        "x",
        "alpha",
        "to",
        "rounding",
        "runtime",
        "device",
        "out",
    ]
    assert qt.gelu([1.0], "tanh") == qt.gelu([1.0], approximate="tanh") != qt.gelu([1.0])


def test_every_public_function_has_a_docstring_and_named_parameters():
    functions = [value for name in qt.__all__ if inspect.isfunction(value := getattr(qt, name))]

    for function in functions:
        first_parameter = next(iter(inspect.signature(function).parameters.values()))
        assert function.__doc__ and first_parameter.kind is not first_parameter.VAR_POSITIONAL, function
    assert len(functions) > 30
