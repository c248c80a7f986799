"""`distill` learns from every real token and from no padding, however a batch marks it."""

import inspect

import pytest
import torch
from torch import nn

from popsparse_py.pruning import distill

IDS = torch.arange(1, 16).view(3, 5)
RIGHT = torch.arange(5) < torch.tensor([[5], [2], [3]])
SHORT = torch.arange(5) < torch.tensor([[4], [2], [3]])  # padded to a fixed length


class Tagger(nn.Module):
    """Its tokens do not mix, so it needs no mask. `names` are its arguments after the first."""

    def __init__(self, names=(), finish=lambda x: x):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.finish = nn.Embedding(16, 8), finish
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
        self.names = names

    @property
    def forward(self):
        def forward(*args, **kwargs):
            return self.finish(self.layers(self.embed(args[0] if args else kwargs["ids"])))

        if self.names:
            kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
            parameters = [inspect.Parameter(name, kind) for name in ("ids", *self.names)]
            forward.__signature__ = inspect.Signature(parameters)
        return forward


def distilled(model, batch):
    distill(model, [batch], 0.75, block=4, steps=2, lr=0.01, include="*", progress=False)
    return model.state_dict()


def assert_equals_unpadded(model, batch, real):
    expected = distilled(Tagger(), IDS[real][None])
    torch.testing.assert_close(distilled(model, batch), expected, rtol=0, atol=1e-5)


def additive(real):
    return torch.zeros(real.shape).masked_fill(~real, -torch.inf)


@pytest.mark.parametrize(
    "name, real, mask",
    [
        ("attention_mask", RIGHT & (IDS != 2), torch.Tensor.long),
        ("attention_mask", RIGHT, lambda real: additive(real)[:, None, None]),
        (
            "attention_mask",
            RIGHT,
            lambda real: real[:, None, None] & torch.ones(5, 5).tril().bool(),
        ),
        ("src_key_padding_mask", SHORT.flip(1), torch.logical_not),
        ("key_padding_mask", RIGHT, additive),
        ("mask", RIGHT.flip(1), torch.Tensor.bool),
        ("mask", RIGHT, torch.logical_not),
        ("mask", SHORT, torch.logical_not),
        ("mask", SHORT.flip(1), torch.Tensor.long),
        ("padding_mask", SHORT, lambda real: real[..., None].float()),
        ("valid", RIGHT, torch.Tensor.bool),
        ("lengths", SHORT, lambda real: real.sum(1)),
        ("token_type_ids", IDS > 0, lambda _: RIGHT.long()),
        ("attention_mask", IDS > 0, additive),
    ],
)
def test_each_kind_of_mask(name, real, mask):
    assert_equals_unpadded(Tagger([name]), (IDS, mask(real)), real)


@pytest.mark.parametrize(
    "names, batch",
    [
        ([], [IDS, RIGHT.long(), SHORT.long()]),
        (["mask"], {"mask": RIGHT, "ids": IDS}),
        (["adjacency", "mask"], (IDS, torch.eye(3).to_sparse(), RIGHT)),
        (["extras"], (IDS, {"attention_mask": RIGHT})),
        (["word_mask", "attention_mask"], (IDS, SHORT, RIGHT)),
    ],
)
def test_each_form_of_batch(names, batch):
    assert_equals_unpadded(Tagger(names), batch, RIGHT)


@pytest.mark.parametrize(
    "finish",
    [
        lambda x: x.transpose(0, 1),
        lambda x: x.transpose(1, 2),
        lambda x: x.flatten(0, 1),
        lambda x: x.unflatten(2, (2, 4)).transpose(1, 2),
        lambda x: x[..., 0],
    ],
)
def test_each_shape_of_output(finish):
    results = [distilled(Tagger(["mask"], finish), (ids, RIGHT)) for ids in (IDS, IDS * RIGHT)]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_features_are_not_taken_for_a_length():
    ids, real = IDS.flatten()[None, :8], torch.arange(8)[None] < 3
    models = [Tagger(["mask"], lambda x: x[:, 0]) for _ in range(2)]
    results = [distilled(x, (ids[:, :n], real[:, :n])) for x, n in zip(models, (8, 7))]
    torch.testing.assert_close(*results, rtol=0, atol=1e-5)


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = Tagger(), Tagger()

    def forward(self, src, src_mask, tgt, tgt_mask):
        return {"logits": self.decoder(tgt) + self.encoder(src)[:, :1]}


def test_an_encoder_and_a_decoder_have_their_own_padding():
    target = torch.arange(5) < torch.tensor([[1], [4], [3]])
    equal_lengths = distilled(Translator(), (IDS, RIGHT, IDS, target))
    batch = IDS * RIGHT, RIGHT, (IDS * target)[:, :4], target[:, :4]
    torch.testing.assert_close(distilled(Translator(), batch), equal_lengths, rtol=0, atol=1e-5)


def test_an_expert_that_sees_only_padding_is_unused():
    class Experts(nn.ModuleList):
        def forward(self, x, mask):
            return torch.where(mask[..., None], self[0](x), self[1](x))

    model = Experts(nn.Linear(8, 8) for _ in range(2))
    with pytest.warns(UserWarning, match="leaves 1 of 2 layers"):
        distilled(model, (torch.randn(3, 5, 8), RIGHT))
    assert [type(layer) is nn.Linear for layer in model] == [False, True]
