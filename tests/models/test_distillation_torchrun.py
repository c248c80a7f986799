"""`distill` under torchrun, with two gloo processes on loopback."""

from pathlib import Path

import pytest
import torch

from support import processes


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    script = Path(__file__).with_name("distillation_ranks.py")
    return processes.results_under_torchrun(script, 2, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("scenario", ["no group yet", "wrapped", "own shares", "resumed"])
def test_the_ranks_train_on_different_samples_and_end_equal(ranks, scenario):
    first, second = (results[scenario] for results in ranks)
    torch.testing.assert_close(first["state"], second["state"], rtol=0, atol=0)
    seen = [{x for batch in own["seen"][:7] for x in batch} for own in (first, second)]
    assert seen[0] and seen[0].isdisjoint(seen[1])


def test_two_ranks_equal_one_process_with_twice_the_batch(ranks):
    found, expected = ranks[1]["halves"]["state"], ranks[0]["alone"]["state"]
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


def test_a_wrapper_or_a_checkpoint_changes_nothing(ranks):
    for scenario in "wrapped", "resumed":
        found, expected = ranks[1][scenario]["state"], ranks[0]["no group yet"]["state"]
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert len(ranks[1]["resumed"]["seen"]) == 5


def test_every_rank_raises(ranks):
    for results in ranks:
        assert "wrap that again" in results["stale"] and "other weights" in results["other"]
