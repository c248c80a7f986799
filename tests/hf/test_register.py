import sys
import types

import pytest
import torch

import popsparse_py as ps
from popsparse_py import patterns as P


@pytest.fixture
def hooks():
    transformers = pytest.importorskip("transformers")
    ps.hf.register("tested", P.sliding_window(2))
    return transformers.AttentionMaskInterface()["tested"], transformers.AttentionInterface()[
        "tested"
    ]


@pytest.mark.parametrize("name", ["", "eager", "sdpa", "my_flash", "org/kernel", "paged|mine"])
def test_names_that_mean_something_to_transformers_are_refused(name):
    with pytest.raises(ValueError, match="name must"):
        ps.hf.register(name, P.full())


@pytest.mark.parametrize("pattern", [[], [P.full(), None], torch.ones(2, 2), "causal"])
def test_only_patterns_are_taken(pattern):
    with pytest.raises(TypeError, match="pattern must"):
        ps.hf.register("tested", pattern)


def test_missing_transformers_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ModuleNotFoundError, match=r"popsparse_py\[hf\]"):
        ps.hf.register("tested", P.full())
    names = {}
    exec("from popsparse_py.hf import *", names)
    with pytest.raises(ModuleNotFoundError, match=r"popsparse_py\[hf\]"):
        names["EvictingCache"](None)


def test_an_old_transformers_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", types.SimpleNamespace(__version__="5.3.0"))
    with pytest.raises(ImportError, match=r"5\.4 or later"):
        ps.hf.register("tested", P.full())


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        ({"select": 512}, TypeError, "select must be a TopK"),
        ({"dense_tail": -1}, ValueError, "dense_tail"),
        ({"dense_tail": 1.5}, TypeError, "dense_tail"),
    ],
)
def test_the_other_arguments_are_checked(arguments, error, message):
    with pytest.raises(error, match=message):
        ps.hf.register("tested", P.full(), **arguments)


def test_an_unknown_mask_function_is_evaluated(hooks):
    from transformers import masking_utils as masks

    def causal_mask_function(batch, head, i, j):  # the name alone proves nothing
        return j < i

    x = torch.randn(1, 2, 4, 4)
    for unknown, meaning in (
        (causal_mask_function, ~P.band(0, -1)),
        (masks.and_masks(masks.causal_mask_function, causal_mask_function), ~P.band(0, -1)),
        (masks.or_masks(masks.causal_mask_function, masks.bidirectional_mask_function), P.full()),
    ):
        mask = hooks[0](batch_size=1, q_length=4, kv_length=4, mask_function=unknown)
        out, _ = hooks[1](torch.nn.Module(), x, x, x, mask)
        expected = ps.attention(x, x, x, meaning & P.sliding_window(2)).transpose(1, 2)
        torch.testing.assert_close(out[:, 1:], expected[:, 1:])


def test_a_causal_layer_without_a_mask_aligns_the_ends(hooks):
    x = torch.randn(1, 2, 6, 4)
    out, _ = hooks[1](torch.nn.Module(), x[:, :, -1:], x, x, None, is_causal=True)
    expected = ps.attention(x, x, x, P.sliding_window(2))[:, :, -1:]
    torch.testing.assert_close(out, expected.transpose(1, 2))


def test_positions_are_never_guessed(hooks):
    from transformers.masking_utils import causal_mask_function

    create, attend = hooks
    layer, x = torch.nn.Module(), torch.randn(1, 2, 6, 4)
    with pytest.warns(UserWarning, match="no positions in common"):
        out, _ = attend(layer, x[:, :, :2], x, x, None, is_causal=False)
    torch.testing.assert_close(out, ps.attention(x, x, x, P.full())[:, :, :2].transpose(1, 2))
    with pytest.raises(ValueError, match="a window without a mask"):
        attend(layer, x, x, x, None, sliding_window=3)
    mask = create(batch_size=1, q_length=4, kv_length=4, mask_function=causal_mask_function)
    with pytest.raises(ValueError, match="its mask was made for 4 and 4"):
        attend(layer, x, x, x, mask)


def test_a_mask_moves_as_a_tensor_would(hooks):
    from transformers.masking_utils import causal_mask_function

    mask = hooks[0](batch_size=1, q_length=2, kv_length=2, mask_function=causal_mask_function)
    moved = mask.to("meta", non_blocking=True)
    assert mask.to("cpu") is mask and not isinstance(moved, torch.Tensor)
    with pytest.warns(UserWarning, match="computes with its attention mask"):
        assert (moved + 0).is_meta
        assert mask.to(torch.bool).tolist() == [[[[False, True], [False, False]]]]


def test_a_model_s_own_selection_follows_its_keys_across_a_gap(hooks):
    from transformers.masking_utils import causal_mask_function

    real, x = torch.tensor([[True, False, True, True]]), torch.randn(1, 2, 4, 4)
    sizes = {"batch_size": 1, "q_length": 4, "kv_length": 4}
    mask = hooks[0](**sizes, mask_function=causal_mask_function, attention_mask=real)
    only_itself = torch.tensor([[[n, -1] for n in range(4)]])
    out, _ = hooks[1](torch.nn.Module(), x, x, x, mask, indices=only_itself)
    torch.testing.assert_close(out[real], x.transpose(1, 2)[real])
