"""The benchmark's machinery, on tiny problems and a clock that only the implementations move."""

import json
import runpy
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import popsparse_py as ps
from popsparse_py import patterns as P
from popsparse_py._bench import (
    SUITES,
    Suite,
    attention,
    baseline_selection,
    baselines,
    linear,
    matmul,
    memory,
    runner,
    timing,
    topk,
)
from popsparse_py._cli import main
from popsparse_py._compat import versions

MB = 1 << 20


class FakeTime:
    """Stands in for the `time` module. Each reading takes 20 ms, so that there are no bursts."""

    def __init__(self):
        self.now, self.events = 0.0, []

    def perf_counter(self):
        self.now += 0.02
        return self.now

    def run(self, name, seconds, result=1.0):
        def call():
            self.now += seconds - 0.02
            self.events.append(name)
            return torch.tensor(result)

        return call

    def variant(self, name, seconds, result=1.0, **options):
        return baseline_selection.Variant(
            name,
            lambda: self.run(name, seconds, result),
            lambda: self.run(f"sample of {name}", seconds / baseline_selection.SAMPLE),
            **options,
        )


@pytest.fixture(autouse=True)
def fake(monkeypatch):
    time = FakeTime()
    monkeypatch.setattr(timing, "time", time)
    monkeypatch.setattr(timing, "settle", lambda: time.events.append("settle"))
    return time


def peer_seconds(row):
    return {name: peer["seconds"] for name, peer in row["peers"].items()}


def test_only_quick_calls_are_timed_in_bursts(fake, monkeypatch):
    monkeypatch.setattr(timing, "_BURST_SECONDS", 0.45)
    timing.interleaved([fake.run("quick", 0.1), fake.run("slow", 0.3)], 1)
    assert fake.events == [*["quick"] * (1 + 4), "slow"]


def test_slow_forms_are_dropped_early(fake):
    times = {"close": 0.11, "best": 0.1, "slow": 0.2, "very slow": 0.8, "hopeless": 60}
    winner, seconds = baseline_selection.run(
        baseline_selection.Candidates("work", [fake.variant(*x) for x in times.items()])
    )
    assert winner == "best"
    assert seconds == pytest.approx({**times, "hopeless": None})
    calls = Counter(fake.events)
    assert calls["best"] == calls["close"] > calls["slow"] > calls["very slow"] == 1
    assert calls["hopeless"] == 0


def test_a_slow_first_call_does_not_lose_a_selection(fake):
    times = iter([0.3, *[0.05] * 99])
    warming = fake.variant("warming", 0.05)._replace(
        build=lambda: lambda: fake.run("warming", next(times))()
    )
    assert (
        baseline_selection.run(
            baseline_selection.Candidates("", [fake.variant("steady", 0.06), warming])
        )[0]
        == "warming"
    )


@pytest.mark.parametrize("default, best", [(0.3, "b"), (0.05, "default")])
def test_the_best_dense_form_may_be_the_default_but_no_other_peer(fake, default, best):
    peers = [
        runner.Baseline("default", fake.run("default", default), is_dense=True),
        runner.Baseline("sparse", fake.run("sparse", 0.03)),
    ]
    candidates = baseline_selection.Candidates(
        "work", [fake.variant("a", 0.2), fake.variant("b", 0.1)]
    )
    result = runner.run(runner.Benchmark(fake.run("ours", 0.04), peers, dense=candidates), 3)
    assert result["best_dense"] == best
    assert peer_seconds(result) == pytest.approx({"default": default, "sparse": 0.03, "b": 0.1})


def test_a_peer_counts_at_its_fastest_setting(fake):
    settings = [fake.run("peer", seconds) for seconds in (0.3, 0.1, 0.2)]
    benchmark = runner.Benchmark(fake.run("ours", 0.04), [runner.Baseline("peer", settings)])
    assert peer_seconds(runner.run(benchmark, 3)) == pytest.approx({"peer": 0.1})


def test_one_wrong_gradient_among_right_results_is_refused():
    one = torch.ones(())
    peer = runner.Baseline("peer", lambda: (one, one, one))
    with pytest.raises(RuntimeError, match="differs from that of peer"):
        runner.run(runner.Benchmark(lambda: (one, 2 * one, one), [peer]), 1)


def test_rows_of_the_same_work_share_a_selection(fake):
    past = {}

    def losers_calls(work):
        candidates = baseline_selection.Candidates(
            work, [fake.variant("loser", 0.2), fake.variant("winner", 0.1)]
        )
        fake.events.clear()
        runner.run(runner.Benchmark(fake.run("ours", 0.04), [], dense=candidates), 1, "cpu", past)
        return fake.events.count("loser")

    assert [losers_calls(work) > 0 for work in "aab"] == [True, False, True]


def test_other_sizes_and_precisions_are_other_work():
    weight, bias, x = torch.ones(8, 4), torch.ones(8), torch.ones(2, 4)
    candidate_sets = [
        baselines.linear(weight, bias, x),
        baselines.linear(weight, bias, x[:1]),
        baselines.linear(weight, None, x),
        baselines.linear(weight, bias, x, "bfloat16"),
        baselines.linear(weight, bias, x, grad_output=torch.ones(2, 8)),
        baselines.product_of_inputs(x, weight.T),
    ]
    assert len({candidates.work for candidates in candidate_sets}) == len(candidate_sets)
    assert baselines.linear(-weight, bias, x).work == candidate_sets[0].work


def test_threads_sleep_around_the_turns_of_a_peer_with_its_own(fake):
    candidates = baseline_selection.Candidates(
        "work", [fake.variant("apart", 0.1, own_threads=True)]
    )
    runner.run(runner.Benchmark(fake.run("ours", 0.04), [], dense=candidates), 3)
    assert fake.events[-8:] == ["ours", "settle", "apart", "settle"] * 2


def test_a_wrong_dense_form_is_refused(fake):
    candidates = baseline_selection.Candidates("work", [fake.variant("wrong", 0.1, result=1.1)])
    with pytest.raises(RuntimeError, match="differs from that of wrong"):
        runner.run(
            runner.Benchmark(fake.run("ours", 0.04), [], dense=candidates, tolerance=0.06), 1
        )


def error(result, expected):
    return float((result.detach().float() - expected).abs().max() / expected.abs().max())


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(
    "precision, bound", [("float32", 1e-5), ("bfloat16", 1e-2), ("int8", 4e-2)]
)
def test_every_dense_form_computes_the_layer(precision, bound, has_bias):
    weight, x = torch.rand(72, 200) * 2 - 1, torch.randn(5, 200)
    weight[0], x[0] = 1, 3  # whose products would saturate 16 bits
    weight[0, 100:] = -0.9
    bias = 8 * torch.randn(72) if has_bias else None
    variants = baselines.linear(weight, bias, x, precision).variants
    assert any(variant.name.endswith(precision) for variant in variants)
    for variant in variants:
        assert error(variant.build()(), functional.linear(x, weight, bias)) < bound, variant.name
        assert variant.build_sample()().shape == (5, 3)


def test_every_dense_form_of_training_finds_all_three_gradients():
    weight, bias, x, grad_output = map(torch.randn, [(40, 24), (40,), (5, 24), (5, 40)])
    expected = x @ weight.T + bias, grad_output @ weight, grad_output.T @ x, grad_output.sum(0)
    for variant in baselines.linear(weight, bias, x, "bfloat16", grad_output).variants:
        results = variant.build()()
        assert len(results) == 4 and max(map(error, results, expected)) < 2e-2, variant.name
        assert variant.build_sample()()[0].shape == (5, 2)


def test_every_dense_form_of_a_product():
    a, b = torch.randn(40, 24), torch.randn(24, 7)
    for variant in [
        *baselines.sparse_times_dense(a, b).variants,
        *baselines.product_of_inputs(a, b).variants,
    ]:
        assert error(variant.build()(), a @ b) < 1e-5, variant.name


def test_torch_s_private_operators_are_still_there():
    """A variant that fails is left out, which would otherwise flatter us unnoticed."""
    engines = set(torch.backends.quantized.supported_engines) - {"none"}
    expected = {"torch float32", "torch bfloat16", *(f"torch {x} int8" for x in engines)}
    if torch.backends.mkldnn.is_available():
        expected.add("oneDNN float32")
    if torch.backends.mkldnn.is_available() and versions.TORCH_VERSION >= (2, 13):
        expected |= {"oneDNN qlinear int8", "torch int_mm int8"}
        assert all("oneDNN float32" in baselines.available(y) for y in baselines.METHODS)
        if torch.backends.mkl.is_available():
            expected.add("packed MKL float32")
    assert expected <= set(baselines.available("inference"))


def test_onnxruntime_competes_if_it_is_installed():
    version = pytest.importorskip("onnxruntime").__version__
    facts = baselines.describe()
    assert facts["onnxruntime"] == version and facts["dense forms"].count("onnxruntime") == 2
    assert "onnxruntime float32" in baselines.available("changing weights")


def test_onnxruntime_is_skipped_if_it_is_not(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.setattr(baselines, "available", baselines.available.__wrapped__)
    facts = baselines.describe()
    assert facts["onnxruntime"] == "not installed" and "onnxruntime" not in facts["dense forms"]
    assert "onnxruntime int8" in facts["missing dense forms"]


@pytest.mark.parametrize(
    "precision, backward, size",
    [("float32", False, 4), ("float32", True, 4), ("bfloat16", True, 2), ("int8", False, 1)],
)
def test_a_layer_s_benchmark(precision, backward, size):
    result = runner.run(linear.linear(32, 0.5, 3, 256, 64, precision, backward), 1)
    assert ("nn.Linear" if precision == "float32" else "our float32") in peer_seconds(result)
    assert result["best_dense"] in peer_seconds(result) and len(peer_seconds(result)) == 2
    assert 1 < result["weight_bytes"] / (256 * 64 * size / 2) < 1.2
    expected = {"float32", "bfloat16"} if precision == "bfloat16" else {precision}
    assert {name.split()[-1] for name in result["dense_forms"]} == expected


def test_the_products_keep_torch_s_default_beside_the_best_form():
    for benchmark in matmul.product((64, 96), 4, columns=5), matmul.sddmm(64, 4, 8):
        result = runner.run(benchmark, 1)
        assert (
            "dense" in peer_seconds(result) and peer_seconds(result).keys() & result["dense_forms"]
        )


@pytest.mark.parametrize("backward", [False, True])
def test_bfloat16_attention_meets_sdpa_in_both_dtypes(backward):
    result = runner.run(attention.bfloat16_attention(P.causal(), 48, backward), 1)
    assert set(result["dense_forms"]) == {"causal SDPA float32", "causal SDPA bfloat16"}
    assert set(peer_seconds(result)) == {"our float32", result["best_dense"]}


def test_bfloat16_selection():
    assert 1e-4 < runner.run(topk._bfloat16((64, 64), 1088), 1)["difference"] < 2e-2


needs_memory = pytest.mark.skipif(
    memory.peak_bytes(int) is None, reason="needs glibc and a high-water mark that can be reset"
)


@needs_memory
def test_peak_memory_counts_what_is_freed_and_what_malloc_had_kept():
    def run():
        return torch.ones(2 * MB).neg()[:1].clone()

    for _ in range(3):
        run()
    assert 15 * MB < memory.peak_bytes(run) < 18 * MB
    assert memory.peak_bytes(lambda: torch.ones(1)) < MB


@needs_memory
def test_peak_memory_counts_the_kernels_kept_scratch():
    layout = ps.Layout.from_block_mask(torch.ones(1, 2048, dtype=torch.bool), 16)
    sparse, x = ps.BlockSparseTensor(torch.ones(2048, 16, 16), layout), torch.ones(64, 32768)
    assert (x @ sparse.mT).numel() == 1024  # all else is the packed input, which the pool now has
    assert memory.peak_bytes(lambda: x @ sparse.mT) > 2 * MB


def test_the_text_and_the_json_name_the_winner(fake, monkeypatch, capsys):
    candidates = baseline_selection.Candidates(
        "", [fake.variant("a", 0.2), fake.variant("b", 0.1, weight_bytes=8_000_000)]
    )
    peers = [runner.Baseline("nn.Linear", fake.run("nn.Linear", 0.3), is_dense=True)]
    benchmark = runner.Benchmark(
        fake.run("ours", 0.05), peers, dense=candidates, weight_bytes=1_000_000
    )
    monkeypatch.setitem(SUITES, "linear", Suite({"made up": lambda: benchmark}))
    monkeypatch.setattr("popsparse_py._cli.bench._peak_flops", lambda: 1e9)
    monkeypatch.setattr(memory, "peak_bytes", lambda run: 2_500_000)
    assert main(["bench", "made up"]) == 0
    header, _, line = capsys.readouterr().out.splitlines()
    assert "dense forms torch float32" in header
    assert line.endswith(
        "2.5 + 1.0 MB  2.00x b (100 ms, 2.5 + 8.0 MB), 6.00x nn.Linear (300 ms, 2.5 MB)"
    )
    assert main(["bench", "made up", "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    assert (row["best_dense"], row["peak_bytes"], row["weight_bytes"]) == ("b", 2.5e6, 1e6)
    assert row["peers"]["nn.Linear"]["speedup"] == pytest.approx(6)
    assert row["dense_forms"] == pytest.approx({"a": 0.2, "b": 0.1})


def test_the_chart_has_a_panel_for_each_precision(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib").use("agg")
    figures = runpy.run_path(str(Path(__file__).parents[1] / "docs" / "figures.py"))
    peers = {"dense": {"speedup": 9}, "best": {"speedup": 4}}
    rows = [{"name": f"density: {x}", "best_dense": "best", "peers": peers} for x in linear.DENSITY]
    (tmp_path / "rows.json").write_text(json.dumps({"rows": rows}))
    saved = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda x, *_, **__: saved.append(x))
    figures["draw_density"](tmp_path / "rows.json")
    panels = saved[0].axes
    assert [x.get_title() for x in panels] == [f"{x}, against best" for x in baselines.PRECISIONS]
    drawn = [
        y for x in panels for line in x.lines if line.get_marker() == "o" for y in line.get_ydata()
    ]
    assert drawn == [4] * len(rows)
    figures["pyplot"].close(saved[0])
