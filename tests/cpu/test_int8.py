"""The int8 kernel of each instruction set. Its sums are exact, so all must give the same bits."""

import random

import pytest
import torch

import popsparse_py as ps
from popsparse_py import _native
from popsparse_py._backends import cpu

from support import dense
from support.problems import EDGES

BLOCKS = [1, 2, 4, 8, 16, 32, (1, 4), (32, 4), (32, 1), (3, 5), (6, 12), (2, 128), (130, 8)]


@pytest.fixture(params=_native.instruction_sets())
def linear(request):
    kernels = _native.Kernels(request.param)

    def run(layout, weight, scale, bias, x, rotation=1):
        layer = cpu._by_rows(layout._index), weight, scale, bias, rotation
        return kernels.quantized_linear(layer, x)

    return run


def expected(layout, weight, scale, bias, x, rotation=1):
    rows = torch.from_numpy(dense.rotated(x.float().numpy(), rotation))
    step = (rows.abs().amax(1, keepdim=True) / 127).clamp(min=torch.finfo(torch.float32).tiny)
    sums = (rows * (1 / step)).round().double() @ dense.to_matrices(weight.double(), layout).T
    return (sums.float() * scale * step + (0 if bias is None else bias.float())).to(x.dtype)


def layer(shape, block, density=0.5):
    height, width = (block, block) if isinstance(block, int) else block
    stored = torch.rand(-(-shape[0] // height), -(-shape[1] // width)) < density
    layout = ps.Layout.from_block_mask(stored, block, shape=shape)
    weight = torch.randint(-128, 128, (layout.num_blocks, height, width), dtype=torch.int8)
    return layout, weight * dense.kept_slots(layout), torch.rand(shape[0]), torch.randn(shape[0])


def assert_exact(linear, *arguments):
    torch.testing.assert_close(linear(*arguments), expected(*arguments), rtol=0, atol=0)


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_equals_integer_arithmetic(linear, block):
    draw = random.Random(str(block))
    for rows in [1, 2, draw.randint(3, 9), *draw.sample(EDGES, 3)]:
        outputs, inputs = (draw.choice([*EDGES, 260, 301]) for _ in range(2))
        layout, weight, scale, bias = layer((outputs, inputs), block, draw.choice([0.2, 0.6, 1]))
        dtype = draw.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])
        x = draw.choice([torch.randn(rows, inputs), torch.randn(inputs, rows).T]).to(dtype)
        assert_exact(linear, layout, weight, scale / 99, draw.choice([None, bias.to(dtype)]), x)


@pytest.mark.parametrize("block", [(16, 64), (32, 128), (8, 16)], ids=str)
def test_dense_layers_on_many_rows(linear, set_threads, block):
    set_threads(3)
    for rows, outputs, inputs in (32, 1, 1), (37, 70, 130), (800, 129, 64), (43, 16, 1000):
        layout, weight, scale, bias = layer((outputs, inputs), block, 1)
        x = torch.randn(inputs, rows).T
        assert_exact(linear, layout, weight, scale, bias, x)
        assert_exact(linear, layout, weight, scale, None, x.bfloat16())


@pytest.mark.parametrize("rotation", [2, 4, 8, 16, 32, 64])
def test_rotated_inputs_give_the_same_bits(linear, rotation):
    for rows, inputs in (1, rotation), (19, 5 * rotation):
        assert_exact(linear, *layer((9, inputs), (4, 64), 1), torch.randn(rows, inputs), rotation)


@pytest.mark.parametrize("rotation", [0, -4, 3, 32, 128])
def test_an_impossible_rotation_is_refused(linear, rotation):
    with pytest.raises(ValueError, match="rotation must divide"):
        linear(*layer((4, 48), (4, 48), 1), torch.randn(1, 48), rotation)


@pytest.mark.parametrize("block, rows", [(16, 2), (16, 150), ((1, 4), 150), ((2, 2), 40)], ids=str)
def test_long_rows_on_several_threads(linear, set_threads, block, rows):
    set_threads(3)
    assert_exact(linear, *layer((200, 5000), block, 0.4), torch.randn(rows, 5000))


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("value", [-128, 127])
def test_the_largest_sums_neither_saturate_nor_overflow(linear, rows, value):
    layout, weight, scale, bias = layer((4, 2**17), (4, 16), 1)
    for sign in (1, -1):
        x = torch.full((rows, 2**17), float(sign))
        assert_exact(linear, layout, weight.fill_(value), scale, bias, x)


def test_a_sum_that_could_overflow_is_refused(linear):
    shape = 4, 2**17 + 16
    assert_exact(linear, *layer(shape, (4, 16), 0.1), torch.randn(1, shape[1]))
    with pytest.raises(ValueError, match="too many inputs"):
        linear(*layer(shape, (4, 16), 1), torch.randn(1, shape[1]))


@pytest.mark.parametrize("copies", [1, 20])
def test_zeros_outliers_and_rows_that_are_not_finite(linear, copies):
    layout, weight, scale, bias = layer((48, 70), 16)
    for value in (0, 1e-44, 1e-37, 1e30):
        x = torch.randn(2, 70) * torch.tensor([[min(value, 1)], [1]])
        x[0, 3] = value
        assert_exact(linear, layout, weight, scale, None, x.repeat(copies, 1))
    for value in (float("inf"), -float("inf"), float("nan"), -float("nan")):
        x = torch.randn(2 * copies, 70)
        x[::2, 69] = value
        out = linear(layout, weight, scale, bias, x)
        assert out[::2].isnan().all()
        assert torch.equal(out[1::2], expected(layout, weight, scale, bias, x[1::2]))


@pytest.mark.parametrize("rows", [0, 1, 20])
@pytest.mark.parametrize("shape, density", [((0, 32), 1), ((32, 0), 1), ((32, 32), 0)])
def test_sizes_of_zero(linear, rows, shape, density):
    layout, weight, scale, bias = layer(shape, 16, density)
    out = linear(layout, weight, scale, bias, torch.randn(rows, shape[1]))
    assert torch.equal(out, bias.expand(rows, -1))


def test_every_operand_is_checked(linear):
    layout, *tensors = *layer((32, 48), 16, 1), torch.randn(5, 48)
    for n, tensor in enumerate(tensors):
        shrunk = tensor.clone()
        shrunk.untyped_storage().resize_(1)
        for wrong in (tensor[..., 1:], tensor.double(), tensor.int(), shrunk):
            with pytest.raises((TypeError, ValueError), match=r"shape|dtype|storage"):
                linear(layout, *tensors[:n], wrong, *tensors[n + 1 :])
    with pytest.raises(ValueError, match="contiguous"):
        linear(layout, tensors[0][:1].expand(6, -1, -1), *tensors[1:])
    with pytest.raises(ValueError, match="groups"):
        linear(ps.Layout.from_block_mask(torch.ones(2, 2, 3, dtype=torch.bool), 16), *tensors)
