"""The manual's examples that need a GPU. Their code fences name the device kind, so the CPU's test skips them."""

import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "gpus.md"


@pytest.mark.parametrize("kind, libraries", [("cuda", ["torch-cuda", "cupy"]), ("opencl", ["pyopencl"])])
def test_the_examples_run(load_library, kind, libraries):
    text, namespace = PAGE.read_text(), {}
    for name in libraries:
        load_library(name)

    for block in re.finditer(rf"^```python {kind}\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        lines_before = text.count("\n", 0, block.start(1))
        exec(compile("\n" * lines_before + block[1], str(PAGE), "exec"), namespace)

    assert "qt" in namespace
