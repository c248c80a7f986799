"""Downloads three models."""

import pytest
import torch
from transformers4.models import assert_agree, masked, transformers

import popsparse_py as ps
from popsparse_py import patterns as P

TEXTS = [
    "The ferry leaves at noon, unless the wind turns and the harbour is closed.",
    "It is late.",
]


@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base", "openai-community/gpt2"]
)
@torch.no_grad()
def test_it_equals_the_original(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))
    model = transformers.AutoModel.from_pretrained(name)
    local = P.band(3, 3) | P.global_tokens(1)
    expected = {P.full(): model(**inputs), local: masked(model, local)(**inputs)}
    for pattern, result in expected.items():
        assert_agree(ps.ipu.set_attention(model, pattern), lambda x=result, **_: x, inputs, 5e-4)
