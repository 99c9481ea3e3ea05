"""Device selection, and the errors for a missing package, driver or device."""

import os
import subprocess
import sys

import numpy as np
import pytest

import quantal as qt
from quantal.engine.devices import list_gpus

from support import import_peer, require_device

X = np.float32([-1, 2])


def run_script(code, **environment):
    process = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)
    return process.stdout + process.stderr


def test_device_is_selected_by_index_or_by_part_of_its_name(gpu):
    kind = gpu.partition("+")[0].partition(":")[0]

    for selector in ("0", list_gpus(kind)[0][:6].upper()):
        assert qt.relu(X, device=f"{kind}:{selector}").tolist() == [0, 2]
    for selector in ("99", "abacus"):
        with pytest.raises(qt.QuantalError, match=f"matches no available device.*{kind}:0 is"):
            qt.relu(X, device=f"{kind}:{selector}")


@pytest.mark.parametrize("name", ["gpu", "opencl:", "cuda+software-division", 0])
def test_unknown_device_name_raises(name):
    with pytest.raises(qt.QuantalError, match="which is not known"):
        qt.relu(X, device=name)


def test_software_division_can_be_forced():
    assert "= exact_divide(" in qt.plan(qt.logistic, X, device=require_device("opencl+software-division")).code()


def test_missing_extras_are_named():
    hide_extras = "import sys; sys.modules['pyopencl'] = sys.modules['cuda'] = None; import quantal as qt, quantal.cli;"

    output = run_script(hide_extras + "quantal.cli.main(['devices']); qt.relu([1], device='cuda')")

    assert output.startswith("cpu  ")
    assert "opencl    not available: pyopencl is missing. Install quantal[opencl]." in output
    assert "QuantalError: Device 'cuda' is not available. cuda-core is missing. Install quantal[" in output


def test_a_missing_driver_is_named():
    require_device("opencl")
    hide_driver = "import pyopencl, quantal; pyopencl.get_platforms = list;"

    output = run_script(hide_driver + "quantal.relu([1], device='opencl')")

    assert "No OpenCL device was found. Install your GPU's OpenCL driver" in output


def test_a_missing_cuda_device_is_named():
    import_peer("cuda.core")

    output = run_script("import quantal; quantal.relu([1], device='cuda')", CUDA_VISIBLE_DEVICES="")

    assert "QuantalError: Device 'cuda' is not available. NVIDIA's driver" in output


def test_the_command_lists_each_gpu(gpu, capsys):
    from quantal.cli import main

    kind = gpu.partition("+")[0].partition(":")[0]

    assert main(["devices"]) == 0
    assert f"{kind + ':0':<10}{list_gpus(kind)[0]}" in capsys.readouterr().out.splitlines()


@pytest.mark.parametrize("name", ["pyopencl", "torch-cuda", "cupy"])
def test_out_of_memory_raises(load_library, name):
    from_numpy, ones = load_library(name).from_numpy, np.ones(2**20, np.float32)

    with pytest.raises(qt.QuantalError, match=r"memory, but \w+:0 is out of memory"):
        qt.multiply(from_numpy(ones[:, None]), from_numpy(ones))
    assert load_library(name).to_numpy(qt.relu(from_numpy(X))).tolist() == [0, 2]
