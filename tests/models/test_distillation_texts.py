"""`distill` and `compare` on texts, with tiny models of transformers and sentence-transformers."""

import copy
import random

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import popsparse_py as ps

from support import tiny_transformers as tiny

WORDS = [f"w{n}" for n in range(45)]
CHANCE = random.Random(0)
TEXTS = [" ".join(CHANCE.choices(WORDS, k=CHANCE.randint(3, 12))) for _ in range(40)]
PAIRS = list(zip(TEXTS, reversed(TEXTS)))


@pytest.fixture(scope="module")
def tokenizer():
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    return tiny.transformers.BertTokenizer(vocab={x: n for n, x in enumerate(tokens)})


def build(kind="bert", auto="AutoModelForSequenceClassification", **settings):
    config = tiny.configure(kind, num_hidden_layers=1, max_position_embeddings=32, **settings)
    return getattr(tiny.transformers, auto).from_config(config)


def sentence_model(kind, tokenizer, folder):
    library = pytest.importorskip("sentence_transformers", minversion="5.4")
    model = build(num_labels=1) if kind == "CrossEncoder" else build(auto="AutoModel")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return getattr(library, kind)(str(folder), device="cpu", local_files_only=True)


def quick(model, batches, **options):
    options = {"block": 8, "steps": 2, "progress": False, **options}
    return ps.pruning.distill(model, batches, 0.5, **options)


def watch(model):
    """The rows of token ids that `model` is trained on, and those that it is tested on."""
    rows = {True: set(), False: set()}

    def record(module, args):
        if module is model.get_input_embeddings():  # and not the teacher's
            rows[torch.is_grad_enabled()].update(tuple(x[x > 0].tolist()) for x in args[0])

    model.get_input_embeddings().register_forward_pre_hook(record)
    return rows[True], rows[False]


@pytest.mark.parametrize(
    "kind, texts",
    [
        ("SentenceTransformer", TEXTS),
        ("SentenceTransformer", [(*pair, 0.5) for pair in PAIRS]),
        ("CrossEncoder", PAIRS),
        ("CrossEncoder", TEXTS),
    ],
)
def test_the_report_measures_what_the_user_of_a_sentence_model_gets(
    kind, texts, tokenizer, tmp_path
):
    model = sentence_model(kind, tokenizer, tmp_path)
    held = PAIRS[:9] if kind == "CrossEncoder" else TEXTS[:9]

    def outputs():
        if kind == "CrossEncoder":
            return model.predict(held, activation_fn=torch.nn.Identity(), convert_to_tensor=True)
        return model.encode(held, convert_to_tensor=True)

    before, report = outputs(), quick(model, texts, held_out=held)
    assert len(report.converted) == 6 and all(".layer.0." in x for x in report.converted)
    error = float((outputs() - before).norm() / before.norm())
    assert report.compare.error == pytest.approx(error, rel=1e-3)


@pytest.mark.parametrize(
    "form, texts",
    [
        (list, TEXTS),
        (list, PAIRS),
        (iter, TEXTS),
        (lambda x: x + x, TEXTS),
        (lambda x: [(text, 1) for text in x], TEXTS),
        (lambda x: [x[n : n + 8] for n in range(0, 40, 8)], TEXTS),
        (lambda x: DataLoader(x, 8, shuffle=True), TEXTS),
        (lambda x: DataLoader([(*pair, 1) for pair in x], 8, shuffle=True), PAIRS),
    ],
)
def test_each_text_is_either_trained_on_or_held_out(form, texts, tokenizer):
    model = build()
    trained, tested = watch(model)
    report = quick(model, form(texts), tokenizer=tokenizer, steps=6, batch_size=40)
    assert report.is_held_out and report.compare.agreement is not None
    assert tested and trained.isdisjoint(tested)
    assert trained | tested == set(map(tuple, tokenizer(texts)["input_ids"]))


def test_a_held_out_batch_of_two_texts_is_no_pair(tokenizer):
    model = build()
    _, tested = watch(model)
    quick(model, TEXTS[4:], tokenizer=tokenizer, batch_size=2, held_out=TEXTS[:4])
    assert tested == set(map(tuple, tokenizer(TEXTS[:4])["input_ids"]))


def test_the_order_of_the_texts_does_not_matter(tokenizer):
    model = build()
    twin = copy.deepcopy(model)
    quick(model, TEXTS, tokenizer=tokenizer)
    quick(twin, set(TEXTS), tokenizer=tokenizer)
    assert ps.compare(model, twin, TEXTS, tokenizer=tokenizer).error == 0


def test_a_decoder_takes_long_texts_and_a_tokenizer_with_no_padding(tokenizer):
    own = copy.deepcopy(tokenizer)
    own.pad_token, own.eos_token = None, "[SEP]"
    texts = [" ".join(TEXTS), "", *TEXTS[:3]]
    assert len(quick(build("gpt2", "AutoModelForCausalLM"), texts, tokenizer=own).converted) == 4
    assert own.pad_token is None


@pytest.mark.parametrize("inputs", [["input_ids"], ["input_ids", "attention_mask"]])
def test_labels_are_not_taken_for_a_mask_or_for_token_types(inputs, tokenizer):
    model, encoded = build(), tokenizer(TEXTS[:8], padding=True, return_tensors="pt")
    twin, columns = copy.deepcopy(model), [encoded[name] for name in inputs]
    quick(model, DataLoader(TensorDataset(*columns, torch.arange(8) % 2), 8))
    quick(twin, [columns])
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "texts, options, error, words",
    [
        (TEXTS, {"tokenizer": None}, ValueError, "or the argument tokenizer"),
        (TEXTS, {"tokenizer": "bert-base-uncased"}, TypeError, "AutoTokenizer.from_pretrained"),
        ([*TEXTS, float("nan")], {}, ValueError, "must be a text or a pair of texts.*got nan"),
        (TEXTS[0], {}, TypeError, "list, loader or generator"),
        (TEXTS, {"held_out": []}, ValueError, "held_out must not be empty"),
    ],
)
def test_bad_texts_are_named(texts, options, error, words, tokenizer):
    with pytest.raises(error, match=words):
        quick(build(), texts, **{"tokenizer": tokenizer, **options})


def test_a_run_resumes_though_a_fresh_model_has_a_new_random_head(tokenizer, tmp_path):
    build(auto="AutoModel").save_pretrained(tmp_path)
    load = tiny.transformers.AutoModelForSequenceClassification.from_pretrained
    first, second = load(tmp_path), load(tmp_path)
    assert not torch.equal(first.classifier.weight, second.classifier.weight)
    for model in first, second:
        quick(model, TEXTS, tokenizer=tokenizer, checkpoint=tmp_path / "run")
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def test_the_column_names_of_a_data_frame_are_not_taken_for_texts(tokenizer):
    class DataFrame:  # as that of pandas
        columns, iloc = ("text", "label"), None

        def __iter__(self):
            return iter(self.columns)

    with pytest.raises(TypeError, match="batches is a data frame"):
        quick(build(), DataFrame(), tokenizer=tokenizer)
