"""The format-independent interface of Model: pickling and specs."""

import pickle
import shutil

import numpy as np
import pytest

import quantal as qt

from model_files import TINY_MODEL


@pytest.mark.parametrize("use_mmap", [False, True])
def test_model_pickles_as_its_path(tmp_path, monkeypatch, use_mmap):
    monkeypatch.chdir(TINY_MODEL.parent)
    model = qt.load(TINY_MODEL.name, mmap=use_mmap)
    monkeypatch.chdir(tmp_path)
    data = pickle.dumps(model)
    copy = pickle.loads(data)
    assert len(data) < TINY_MODEL.stat().st_size / 4
    assert (list(copy), copy.nodes, dict(copy.specs)) == (list(model), model.nodes, dict(model.specs))
    np.testing.assert_array_equal(copy["conv/weights"].codes, model["conv/weights"].codes)


def test_unpickling_fails_if_the_file_has_changed(tmp_path):
    shutil.copy(TINY_MODEL, path := tmp_path / "m.tflite")
    data = pickle.dumps(qt.load(path))
    path.write_bytes(TINY_MODEL.read_bytes() + bytes(16))
    with pytest.raises(qt.QuantalError, match="changed since the model was pickled"):
        pickle.loads(data)


def test_format_without_a_graph_has_specs_but_no_nodes(tmp_path):
    params = qt.QParams("int4", 0.5)
    qt.save(tmp_path / "m", {"w": qt.QTensor([1, 2, 3], params), "b": np.float16([[1, 2]])})
    model = qt.load(tmp_path / "m")
    assert model.nodes == ()
    assert dict(model.specs) == {"w": qt.Spec((3,), params), "b": qt.Spec((1, 2), "float16")}
    with pytest.raises(KeyError, match="no tensor named 'x'"):
        model.specs["x"]
