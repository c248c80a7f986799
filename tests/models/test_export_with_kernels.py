"""Programs that are exported under `keep_kernels`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import popsparse_py as ps
from popsparse_py import patterns as P
from popsparse_py._compat import versions
from popsparse_py._ops.export import keep_kernels

needs_export = pytest.mark.skipif(not versions.HAS_EXPORT, reason="needs torch 2.7 or later")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

RULE = ps.TopK(8, (1, 2), 3, 1, "bound", shared=True)
FUNCTION = P.from_function(torch.ge)
LAYOUT = ps.Layout.from_pattern(P.band(3, 1), (10, 10), 4)


def linear(shift=0, int8=False):
    layer = ps.nn.BlockSparseLinear(8, 8, ps.Layout.from_block_mask(torch.eye(4).roll(shift, 0), 2))
    if int8:
        ps.quantize(layer)
    return layer


class Calling(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def exported(model, x, free=(), strict=False):
    shapes = ({axis: torch.export.Dim(f"size{axis}", max=999) for axis in free},)
    with ps.keep_kernels():
        return torch.export.export(model, (x,), dynamic_shapes=shapes, strict=strict)


def operators(program):
    names = [str(node.target).split(".") for node in program.graph.nodes]
    return [name[1] for name in names if name[0] == "popsparse_py"]


def everything(x, first, second):
    """`[batch, 10, 8]`"""
    x = second(first(x))
    x = (ps.masked_matmul(x, x.mT, LAYOUT).softmax() @ x)[:, None]
    chosen = RULE.choose(x, x, LAYOUT)
    return ps.attention(x, x, x, FUNCTION, select=chosen, q_offset=1)


RUN_ALONE = """
import torch
import popsparse_py
from popsparse_py import _backends
from popsparse_py._layout import serialization as storage

decoded, decode = [], storage.decode
storage.decode = lambda words: decoded.append(1) or decode(words)
del _backends._loaded["portable"]  # so that only the kernels can run

program = torch.export.load("program.pt2").module()
for x, expected in torch.load("cases.pt"):
    assert torch.equal(program(x), expected)
assert len(decoded) == 4, "two layers, a layout and a function"
"""


@needs_export
def test_a_saved_program_runs_the_kernels_in_a_new_process_and_decodes_once(tmp_path):
    model = Calling(everything, linear(1), linear(2, int8=True))
    program = exported(model, torch.randn(3, 10, 8), free=[0], strict=True)
    steps = ["matmul", "quantized_linear", "sampled", "softmax", "matmul", "choose", "attention"]
    assert operators(program) == [f"{name}_v1" for name in steps]
    torch.export.save(program, tmp_path / "program.pt2")
    inputs = [torch.randn(batch, 10, 8) for batch in (1, 5)]
    torch.save([(x, model(x).detach()) for x in inputs], tmp_path / "cases.pt")
    environment = {**os.environ, "PYTHONPATH": str(Path(ps.__file__).parents[1])}
    command = [sys.executable, "-c", RUN_ALONE]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=300)


@needs_export
def test_attention_keeps_its_options_and_gradients_at_any_batch_and_length():
    options = {
        "scale": torch.tensor(0.3),
        "softcap": 2.0,
        "sinks": torch.randn(2),
        "k_offset": 1,
        "select": RULE,
        "return_lse": True,
    }

    def attend(x):
        ids, mask = (x[:, 0, :, 0] > 0).long(), [P.causal(), P.sliding_window(5) | P.band(0, 1)]
        masks = {"key_mask": x[:, 0, :, 1] > -9, "bias": x[:, :, None, :, 2]}
        masks["relative_bias"] = x[0, :, 0, :3]
        selected = ps.attention(x, x, x, mask, q_offset=ids[:, 0] + 1, **masks, **options)
        return *selected, ps.attention(x, x, x, P.full(), segment_ids=ids, key_mask=ids == 1)

    program = exported(Calling(attend), torch.randn(3, 2, 10, 4, requires_grad=True), free=[0, 2])
    assert operators(program) == ["attention_v1"] * 2
    run = program.module()
    for batch, length in (1, 3), (4, 70):
        x = torch.randn(batch, 2, length, 4, requires_grad=True)
        results = run(x), attend(x)
        grads = [torch.autograd.grad(sum(y.sin().sum() for y in ys), x) for ys in results]
        torch.testing.assert_close(*zip(results, grads), rtol=0, atol=0)


@needs_export
def test_dropout_is_composed_of_the_kept_steps():
    model = Calling(lambda x: ps.attention(x, x, x, LAYOUT, dropout_p=0.5))
    x = torch.randn(1, 1, 10, 4)
    program = exported(model, x)
    assert operators(program) == ["sampled_v1", "softmax_v1", "matmul_v1"]
    results = [(torch.manual_seed(1), run(x))[1] for run in (program.module(), model)]
    torch.testing.assert_close(*results)


@needs_export
def test_decomposed_layers_follow_a_loaded_state_and_int8_refuses_backward():
    def residual(shift):
        layers = linear(shift), linear(shift, int8=True)
        return Calling(lambda x, first, second: x + second(first(x)), *layers)

    program = exported(residual(0), torch.randn(2, 3, 8), free=[0, 1]).run_decompositions()
    assert operators(program) == ["matmul_v1", "quantized_linear_v1"]
    run, x = program.module(), torch.randn(1, 7, 8, requires_grad=True)
    for other in residual(1), residual(2):
        run.load_state_dict(other.state_dict())
        assert torch.equal(run(x), other(x))
    with pytest.raises(RuntimeError, match="int8 layer is for inference"):
        run(x).sum().backward()


@needs_export
def test_the_request_touches_only_exports_and_ends_with_its_block():
    layer, x = linear(), torch.randn(2, 8)
    expected = layer(x)
    with pytest.raises(KeyError), ps.keep_kernels(), ps.use_backend("portable"):
        assert not keep_kernels.is_on()
        torch.testing.assert_close(layer(x), expected)
        raise KeyError
    assert operators(torch.export.export(layer, (x,))) == []


@pytest.mark.skipif(versions.HAS_EXPORT or not versions.HAS_OPERATORS, reason="needs torch 2.4-2.6")
@pytest.mark.parametrize("strict", [False, True])
def test_an_older_export_is_refused(strict):
    with pytest.raises(RuntimeError, match=r"torch 2\.7 or later"):
        torch.export.export(linear(), (torch.randn(2, 8),), strict=strict)


def test_an_older_torch_is_told_so(monkeypatch):
    monkeypatch.setattr(versions, "HAS_EXPORT", False)
    with pytest.raises(RuntimeError, match=r"torch 2\.7 or later"), ps.keep_kernels():
        pass
