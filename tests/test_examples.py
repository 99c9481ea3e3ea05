"""The scripts in examples/, and the code in the README and the manual."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import quantal as qt
from quantal.cli import main

import oracle
from samples import assert_call_and_plan, generate_all_codes
from support import assert_same, import_peer

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PEERS = {"torch", "onnx", "onnxruntime", "gguf", "transformers"}  # A page that imports one is skipped without it.


def load_example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def test_camera(device, capsys):
    camera, frame = load_example("camera"), np.repeat(generate_all_codes("uint8"), 3).reshape(1, 16, 16, 3)
    expected = oracle.quantize((frame - camera["MEAN"]) / camera["DEVIATION"], camera["MODEL_INPUT"])

    camera["main"]()

    assert_call_and_plan(expected, camera["normalize_pixels"], frame, to=camera["MODEL_INPUT"], device=device)
    assert capsys.readouterr().out.splitlines()[1] == f"a pixel of 128 becomes {expected[0, 8, 0].tolist()}"


def test_detector(device, capsys):
    detector = load_example("detector")
    logits = qt.QTensor(generate_all_codes("int8"), detector["MODEL_OUTPUT"])
    is_detected = oracle.dequantize(logits.codes, logits.params) > np.log(0.6 / 0.4)

    detector["main"]()

    assert_same(detector["compute_scores"](logits, 0.6, device=device), qt.logistic(logits) * is_detected)
    assert capsys.readouterr().out == "anchor 7: class 0, score 0.958\nanchor 1500: class 2, score 0.777\n"


def test_demo_diagnoses_the_injected_fault(tmp_path, capsys):
    load_example("faulty_device")["write_faulty_dump"](tmp_path)

    status = main(
        ["verify", str(ROOT / "examples" / "tiny.tflite"), str(tmp_path / "image.npy"), str(tmp_path / "dump.npz")]
    )

    output = capsys.readouterr().out
    assert status == 3 and output.endswith("reproduced by: truncating shift\n")
    assert output in (ROOT / "README.md").read_text()


@pytest.mark.slow
def test_cluster():
    import_peer("distributed")

    output = subprocess.check_output([sys.executable, ROOT / "examples" / "cluster.py"], text=True, timeout=300)

    assert output == "the same parameters as in one process: True\nthe same 960000 bytes: True\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_code_blocks_run(page, tmp_path, monkeypatch, set_threads):
    """Its python blocks run in order, in one namespace, in an empty directory that links to the examples."""
    text, namespace = page.read_text(), {"__name__": "page"}
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        for name in PEERS.intersection(re.findall(r"^(?:import|from) (\w+)", block[1], re.MULTILINE)):
            import_peer(name)
        lines_before = text.count("\n", 0, block.start(1))
        exec(compile("\n" * lines_before + block[1], str(page), "exec"), namespace)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_page_links_resolve(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)

    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_api_page_lists_every_public_name():
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`\n]+`", (ROOT / "docs" / "api.md").read_text()))))

    assert set(qt.__all__) - words == set()
