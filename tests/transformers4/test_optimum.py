"""Patterns and sparse layers through optimum-graphcore's own code."""

import copy
import itertools
import os
import runpy
import subprocess
import sys

import pytest
import torch
from ipu.standin import sdk
from transformers4.models import KINDS, assert_agree, batch, masked, tiny, transformers

import popsparse_py as ps
from popsparse_py import patterns as P

LOCAL = P.band(2, 1) | P.global_tokens(1)
HEAD = "ForTokenClassification"


def pipelined(graphcore, model):
    return graphcore.modeling_utils.to_pipelined(model, config(graphcore)).eval()


def config(graphcore):
    return graphcore.IPUConfig(layers_per_ipu=[1, 1], ipus_per_replica=2, executable_cache_dir="")


def prune(model, include=None):
    assert ps.sparsify(model, 8, 0.5, include).converted
    return model


def reference_for(model, pattern=LOCAL, include=None):
    dense = prune(copy.deepcopy(model), include)
    ps.densify(dense)
    return masked(dense, pattern)


def on_ipu(poptorch, model):
    options = poptorch.Options().useIpuModel(True)
    options.setExecutionStrategy(poptorch.ShardedExecution())
    return poptorch.inferenceModel(model, options)


def sparse_layers(model):
    return [name for name, x in model.named_modules() if isinstance(x, ps.nn.BlockSparseLinear)]


ORDERS = [
    order
    for order in itertools.permutations(["prune", "attend", "pipeline", "parallelize"])
    if order.index("pipeline") < order.index("parallelize")
]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("order", ORDERS, ids="-".join)
def test_any_order_of_calls(graphcore, kind, order):
    model = tiny(kind, HEAD)
    names = sparse_layers(prune(copy.deepcopy(model)))
    if kind == "Bert" and order[:3] == ("pipeline", "parallelize", "prune"):
        names = [x for x in names if ".self." not in x]  # optimum-graphcore has fused them
    reference = reference_for(model, include=names)
    steps = {
        "prune": prune,
        "attend": lambda model: ps.ipu.set_attention(model, LOCAL),
        "pipeline": lambda model: pipelined(graphcore, model),
        "parallelize": lambda model: model.parallelize(),
    }
    for step in order:
        model = steps[step](model)
    assert sparse_layers(model) == names
    assert_agree(model, reference, batch())
    assert_agree(model.deparallelize().parallelize(), reference, batch())


@pytest.mark.parametrize(
    "kind, head",
    [*((kind, HEAD) for kind in KINDS), ("Bert", "ForMaskedLM"), ("GPT2", "LMHeadModel")],
)
@pytest.mark.parametrize("pattern", [None, LOCAL], ids=["dense attention", "pattern"])
def test_a_pruned_model_runs_in_half(graphcore, poptorch, kind, head, pattern):
    model = tiny(kind, head, use_cache=False)
    reference = reference_for(model, P.full() if pattern is None else pattern)
    prune(model if pattern is None else ps.ipu.set_attention(model, pattern))
    model = pipelined(graphcore, model).parallelize().half()
    inputs = batch()
    if kind == "GPT2" and pattern is None:  # optimum-graphcore's two masks would add up to -inf
        inputs["attention_mask"].fill_(1)
    assert_agree(on_ipu(poptorch, model), reference, inputs, 3e-2)


class WithLoss(torch.nn.Module):
    def __init__(self, model, mark):
        super().__init__()
        self.model, self.mark = model, mark

    def forward(self, input_ids, attention_mask):
        logits = self.model(input_ids, attention_mask=attention_mask)[0]
        return self.mark((logits - 1) ** 2, "mean")


@pytest.mark.parametrize("kind", KINDS)
def test_a_training_step_equals_the_cpu(graphcore, poptorch, kind):
    on_cpu = prune(ps.ipu.set_attention(tiny(kind, HEAD, use_cache=False), LOCAL)).train()
    model, inputs = pipelined(graphcore, on_cpu).parallelize().train(), batch()
    before = copy.deepcopy(dict(on_cpu.named_parameters()))
    options = poptorch.Options().useIpuModel(True)
    options.setExecutionStrategy(poptorch.ShardedExecution())
    optimizer = poptorch.optim.SGD(model.parameters(), lr=1.0)
    train = poptorch.trainingModel(WithLoss(model, poptorch.identity_loss), options, optimizer)
    train(**inputs)
    train.copyWeightsToHost()
    train.destroy()
    WithLoss(on_cpu, lambda x, _: x.mean())(**inputs).backward()
    found = {name: before[name] - x for name, x in model.named_parameters()}
    expected = {name: x.grad for name, x in on_cpu.named_parameters()}
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


def test_bert_trains_in_half_with_attention_dropout(graphcore, poptorch):
    model = tiny("Bert", HEAD, attention_probs_dropout_prob=0.1)
    model = pipelined(graphcore, prune(ps.ipu.set_attention(model, LOCAL))).parallelize().half()
    options, inputs = poptorch.Options().useIpuModel(True).randomSeed(0), batch()
    options.setExecutionStrategy(poptorch.ShardedExecution())
    losses = {}
    for rate in (0.0, 0.01):
        learner = WithLoss(copy.deepcopy(model), poptorch.identity_loss).train()
        optimizer = poptorch.optim.SGD(learner.parameters(), lr=rate)
        train = poptorch.trainingModel(learner, options, optimizer)
        losses[rate] = [train(**inputs).item() for _ in range(6)]
        train.destroy()
    assert len(set(losses[0.0])) > 1
    assert losses[0.01][-1] < 0.7 * min(losses[0.0])


@pytest.mark.parametrize("kind", KINDS)
def test_the_trainer_takes_and_saves_it(graphcore, poptorch, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(graphcore.IPUConfig, "to_options", lambda *_, **__: poptorch.Options())
    model = tiny(kind, HEAD, use_cache=False)
    reference = reference_for(model)
    prune(ps.ipu.set_attention(model, LOCAL))
    arguments = graphcore.IPUTrainingArguments(str(tmp_path), report_to=[])
    trainer = graphcore.IPUTrainer(model, config(graphcore), arguments)
    assert trainer.model.dtype == torch.float16
    assert_agree(on_ipu(poptorch, trainer.model.eval()), reference, batch(), 3e-2)
    trainer.save_model()
    loaded = ps.ipu.from_pretrained(type(model), tmp_path)
    assert sparse_layers(loaded) == sparse_layers(model)
    assert_agree(loaded, reference, batch(), 1e-2)


CONVERSIONS = {
    "sparsify": "ps.sparsify(model.encoder, 8, 0.5)",
    "load_sparse": "ps.load_sparse(model, torch.load('model.pt').state_dict())",
    "unpickling": "model = torch.load('model.pt')",
}


@pytest.mark.parametrize("name", CONVERSIONS)
def test_in_a_new_process(graphcore, name, tmp_path):
    """No earlier conversion has prepared it for `to_pipelined`."""
    torch.save(prune(tiny("Bert")), tmp_path / "model.pt")
    tiny("Bert").config.save_pretrained(tmp_path)
    script = f"""
import torch, transformers, popsparse_py as ps
from optimum.graphcore import IPUConfig, modeling_utils
model = transformers.BertModel(transformers.BertConfig.from_pretrained(".")).eval()
{CONVERSIONS[name]}
new = modeling_utils.to_pipelined(model, IPUConfig()).parallelize().eval()
assert new.encoder.layer[0].output.dense.layout.density == 0.5
ids = torch.arange(9)[None]
torch.testing.assert_close(new(ids)[0], model(ids)[0])
"""
    path = os.pathsep.join(map(os.path.abspath, [*sys.path[1:], sys.path[0]]))
    environment = {**os.environ, "PYTHONPATH": path}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)


def test_what_cannot_be_carried_over_names_the_right_order(graphcore):
    pattern = P.from_function(lambda i, j: (i + j) % 2 == 0)
    original = tiny("Bert", HEAD)
    with pytest.raises(ValueError, match="call to_pipelined first"):
        pipelined(graphcore, ps.ipu.set_attention(copy.deepcopy(original), pattern))
    model = ps.ipu.set_attention(pipelined(graphcore, original), pattern)
    # The trainer calls `to_pipelined` again.
    assert_agree(pipelined(graphcore, model).parallelize(), masked(original, pattern), batch())
    ps.quantize(prune(original))
    with pytest.raises(ValueError, match=r"before ps\.quantize"):
        pipelined(graphcore, original)


def test_loading_never_swaps_the_layers_of_a_model_that_may_be_compiled(graphcore):
    sparse = prune(tiny("Bert"))
    dense = pipelined(graphcore, tiny("Bert"))
    with pytest.raises(RuntimeError, match="layout"):
        dense.load_state_dict(sparse.state_dict())
    assert not sparse_layers(dense)


@pytest.mark.parametrize("kind", ["Bert", "Roberta"])
def test_the_example(graphcore, kind, tmp_path, monkeypatch, capsys):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "sky", "is", "blue"]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    transformers.BertTokenizerFast(str(tmp_path / "vocab.txt")).save_pretrained(tmp_path)
    model = tiny(kind, "ForMaskedLM", vocab_size=len(words), tokenizer_class="BertTokenizer")
    model.save_pretrained(tmp_path)
    arguments = ["--ipu-model", "--model", str(tmp_path), "--length", "16", "--window", "2"]
    monkeypatch.setattr(sys, "argv", ["example", *arguments, "the sky is _"])
    runpy.run_path(str(sdk.ROOT / "examples" / "ipu_pretrained.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) < 0.01
