"""DistributedDataParallel, with two gloo processes on loopback."""

from pathlib import Path

import pytest
import torch

from support import processes


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    script = Path(__file__).with_name("distributed_ranks.py")
    return processes.results_of_ranks(script, 2, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize(
    "schedule, changes", [("fixed", 0), ("gradual", 2), ("gradient", 2), ("rigl", 2)]
)
def test_three_steps_after_pruning_the_ranks_equal_each_other_and_one_process(
    ranks, schedule, changes
):
    first, second = (results[schedule] for results in ranks)
    assert first[1] == changes
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, ranks[0]["alone"][schedule])


def test_scores_are_summed_over_the_ranks(ranks):
    for results in ranks:
        assert torch.equal(*results["scored differently"])


@pytest.mark.parametrize(
    "scenario, words",
    [
        ("stale gradual", "wrap the model again"),
        ("stale rigl", "wrap the model again"),
        ("other blocks", "'0.q_proj' has one layout on rank 0 and another on rank 1"),
        ("other density", "'0.q_proj' has one layout on rank 0 and another on rank 1"),
        ("pruned differently", "'3' has one layout on rank 0 and another on rank 1"),
        ("converted late", "convert it first"),
    ],
)
def test_every_rank_raises_rather_than_disagree(ranks, scenario, words):
    for results in ranks:
        assert words in results[scenario]


def test_loading_raises_only_where_it_changed_the_layout(ranks):
    assert ranks[0]["changed on rank 1"] == "no error"
    assert "wrap the model again" in ranks[1]["changed on rank 1"]
