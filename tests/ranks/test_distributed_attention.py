"""`distributed.attention` on two and three gloo processes, against one process."""

import functools
import itertools

import pytest
import torch
from ranks import scenarios

import popsparse_py as ps

from support import processes


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return processes.results_of_ranks(scenarios.__file__, 3, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("cut", scenarios.PIECES)
@pytest.mark.parametrize("with_options", [False, True])
@pytest.mark.parametrize("pattern", scenarios.PATTERNS)
def test_the_pieces_equal_one_process(ranks, pattern, with_options, cut):
    whole = scenarios.run(
        functools.partial(ps.attention, mask=scenarios.PATTERNS[pattern]),
        *scenarios.problem(sum(scenarios.PIECES[cut]), with_options),
    )
    pieces = [found[cut][pattern, with_options] for found in ranks if cut in found]
    assert len(pieces) == len(scenarios.PIECES[cut])
    for name, expected in whole.items():
        own = [piece[name] for piece in pieces]
        joined = sum(own) if name in scenarios.LEARNT else torch.cat(own, 2)
        torch.testing.assert_close(joined, expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize(
    "case, keys_sent, keys_received",
    [
        ("short", [8, 8, 0], [0, 8, 8]),
        ("long", [8, 8, 0], [0, 8, 8]),
        ("first tokens", [12, 8, 0], [0, 10, 10]),
        ("causal", [100, 50, 0], [0, 50, 100]),
    ],
)
def test_a_rank_receives_only_the_keys_that_it_sees(ranks, case, keys_sent, keys_received):
    for found, sent, received in zip(ranks, keys_sent, keys_received):
        assert tuple(found["received"][case]) == (sent, 2 * received, 2 * sent)


def test_one_seed_gives_independent_dropout_masks_and_generators_that_stay_equal(ranks):
    for one, other in itertools.combinations([found["dropout"] for found in ranks], 2):
        assert 0.45 < (one[0] == other[0]).float().mean() < 0.55
        assert one[1] == other[1]


@pytest.mark.parametrize(
    "case, words",
    [
        ("depth", "agree on the shape of q, got [1, 2, length, 4] on rank 0 and [1, 2, length, 5]"),
        ("heads", "agree on the shape of q"),
        ("dtype", "agree on the dtype"),
        ("pattern", "agree on the pattern"),
        ("key_mask", "agree on whether there is a key_mask"),
        ("gradient", "agree on whether k or v needs a gradient"),
        ("lengths", "got 5 and 6 tokens"),
        ("sinks", "sinks must have shape (2,)"),
        ("sinks on one", "agree on whether there are sinks"),
        ("table", "agree on the shape of relative_bias, got (2, 3) on rank 0 and (2, 5)"),
        ("values of sinks", "agree on the values of sinks"),
        ("equal sinks", "no error"),
        ("values of table", "agree on the values of relative_bias"),
        ("other function", "agree on the pattern's function"),
        ("table on one", "agree on the shape of relative_bias, got None"),
        ("softcap", "agree on softcap, got None on rank 0 and 2.0"),
        ("scale", "agree on scale, got 0.5 on rank 0 and 2"),
        ("tensor scale", "agree on scale, got 3 on rank 0 and 2"),
        ("equal scales", "no error"),
        ("dropout", "agree on dropout_p"),
        ("no tensor", "q must be a torch.Tensor"),
        ("function", "by zero"),
        ("none", "no error"),
    ],
)
def test_every_rank_raises_if_one_differs(ranks, case, words):
    for found in ranks:
        assert words in found["errors"][case]
