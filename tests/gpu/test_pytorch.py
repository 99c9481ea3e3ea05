"""PyTorch's tensors on the CPU."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import quantal as qt

from support import import_peer

torch = import_peer("torch")
INT8 = qt.QParams("int8", 0.5)


def test_bfloat16_and_fp8_need_no_ml_dtypes():
    code = """if True:
        import sys, torch, quantal as qt
        t = qt.quantize(torch.tensor([1, -2], dtype=torch.bfloat16), qt.QParams("float8_e4m3fn", 0.5))
        assert t.codes.dtype is torch.float8_e4m3fn and qt.dequantize(t, torch.bfloat16).tolist() == [1, -2]
        assert "ml_dtypes" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code], check=True)


def test_wrapping_and_slicing_copy_nothing():
    codes = torch.zeros(4, 6, dtype=torch.int8)
    t = qt.QTensor(codes, INT8)
    part = t[1:, ::2]

    codes += 4

    assert t.codes is codes and qt.dequantize(part).unique().tolist() == [2]


def test_channels_last_is_preserved():
    x = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)

    assert qt.quantize(x, INT8).codes.is_contiguous(memory_format=torch.channels_last)


def test_results_have_no_gradient_and_out_counts_as_an_in_place_change():
    weight, x = torch.nn.Parameter(torch.ones(3)), torch.ones(3)
    assert not qt.relu(weight).requires_grad
    with pytest.raises(qt.QuantalError, match="requires a gradient"):
        qt.relu(x, out=weight)
    loss = (weight * x).sum()

    qt.multiply(x, 2.0, out=x)

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_mode():
    with torch.inference_mode():
        x = torch.tensor([-1.0, 2])
        assert qt.relu(x, out=x).tolist() == [0, 2]


def test_a_lazily_negated_view_is_read_by_its_values():
    negated = torch.tensor([1 + 2j, 3 - 4j]).conj().imag

    assert qt.relu(negated).tolist() == [0, 4]
    with pytest.raises(qt.QuantalError, match="cannot be written in place"):
        qt.relu(torch.ones(2), out=negated)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "message, change",
    [
        ("int_repr", lambda x: torch.quantize_per_tensor(x, 0.5, 0, torch.qint8)),
        ("sparse", torch.Tensor.to_sparse),
        ("sparse", torch.Tensor.to_sparse_csr),
        ("on meta", lambda x: x.to("meta")),
        ("complex64", lambda x: x.to(torch.complex64)),
        ("no memory", lambda x: (x.untyped_storage().resize_(0), x)[1]),
    ],
)
def test_unsupported_tensors_raise(message, change):
    qt.relu(torch.ones(2, 2))

    with pytest.raises(qt.QuantalError, match=message):
        qt.relu(change(torch.ones(2, 2)))


def test_plan_follows_new_storage_and_rejects_a_new_shape():
    x, out = torch.ones(4), torch.empty(4)
    plan = qt.plan(qt.relu, x, out=out)

    x.data = torch.full((4,), 3.0)
    assert plan().tolist() == [3] * 4
    out.resize_(2)
    with pytest.raises(qt.QuantalError, match="plan it again"):
        plan()


def test_threads_share_a_call():
    def is_correct(value):
        x = torch.full((50_000,), float(value))
        return all(torch.equal(qt.relu(x), x) for _ in range(50))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_correct, range(8)))


def test_out_that_shares_memory_copy_on_write_gets_its_own():
    x = torch.ones(4)
    qt.relu(x, out=torch.empty(4))
    out = torch._lazy_clone(x)

    qt.relu(torch.full((4,), 5.0), out=out)

    assert out.tolist() == [5] * 4 and x.tolist() == [1] * 4


@pytest.mark.parametrize("has_exchange_api", [True, False])
def test_a_cached_call_validates_each_tensor(has_exchange_api, monkeypatch):
    """Each variant has the cache key of the first call, or differs from it only in shape."""
    if not has_exchange_api:
        monkeypatch.setattr("quantal.arrays.pytorch._find_native_export", lambda *_: None)
    subtract = qt.fuse(lambda a, b: a - b * (2 + has_exchange_api))
    values = torch.arange(72.0).reshape(6, 12)
    square = values[:, :6].contiguous()
    variants = [square, square.T, values[:, ::2], torch._neg_view(square), square[:1].expand(6, 6), square[1:]]

    for a in variants * 2:
        for b in (a, a.contiguous(), a[:1], a.contiguous().resolve_neg().numpy()):
            assert torch.equal(subtract(a, b), a - torch.as_tensor(b) * (2 + has_exchange_api))
            assert torch.equal(qt.maximum(a, b), torch.maximum(a, torch.as_tensor(b)))
