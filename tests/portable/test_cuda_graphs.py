"""Tables beside a CUDA graph. Meta tensors stand in for a GPU's, and a flag for its capture."""

import contextlib
import gc
import weakref

import pytest
import torch

import popsparse_py as ps
from popsparse_py import patterns as P
from popsparse_py._backends import device_tables
from popsparse_py._compat import versions

X = torch.empty(2, 2, 40, 4, device="meta", requires_grad=True)


@pytest.fixture
def capture(monkeypatch):
    monkeypatch.setattr(device_tables, "_read_by_graphs", set())

    @contextlib.contextmanager
    def capturing():
        with monkeypatch.context() as patch:
            patch.setattr(device_tables, "is_capturing", lambda device: True)
            yield

    return capturing


@pytest.fixture
def copies(monkeypatch):
    """Weak references to all that has gone to the device."""
    made, copy = [], device_tables.copy

    def counted(*arguments):
        result = copy(*arguments)
        made.append(weakref.ref(result))
        return result

    monkeypatch.setattr(device_tables, "copy", counted)
    return made


def new_layout():
    return ps.Layout.from_pattern(P.sliding_window(9), (40, 40), 8)


def test_a_first_copy_during_a_capture_raises_and_caches_nothing(capture, copies):
    layout = new_layout()
    with capture(), pytest.raises(RuntimeError, match="once just before the capture"):
        ps.attention(X, X, X, layout)
    assert not copies
    ps.attention(X, X, X, layout)
    assert copies


@pytest.mark.parametrize("is_captured", [False, True])
def test_tables_outlive_their_layout_only_if_a_graph_reads_them(is_captured, capture, copies):
    layout = new_layout()
    ps.attention(X, X, X, layout)
    with capture() if is_captured else contextlib.nullcontext():
        ps.attention(X, X, X, layout)
    del layout
    gc.collect(0)
    assert {copy() is not None for copy in copies} == {is_captured}


@pytest.mark.parametrize("select", [None, ps.TopK(16, (1, 4), 2, 0)])
def test_a_repeated_call_copies_nothing_and_so_can_be_captured(select, capture):
    if select is not None and versions.TORCH_VERSION < (2, 4):
        pytest.skip("needs torch 2.4 or later")

    def call():
        options = {"relative_bias": X[0, :, :3, 0], "bias": X[..., :1], "dropout_p": 0.1}
        out = ps.attention(X, X, X, P.causal() & P.documents([9, 31]), select=select, **options)
        torch.autograd.grad(out, X, out)

    call()
    with capture():
        call()
    assert device_tables._read_by_graphs


def test_beams_on_the_host_reach_the_device_without_a_wait(copies):
    ps.TopK(16, (1, 4), 2, 0).summarise(X).reorder(torch.tensor([1, 0]))
    assert len(copies) == 1
