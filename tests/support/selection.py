"""What `TopK` must choose, from its definition, one query at a time."""

import itertools
from typing import NamedTuple

import numpy as np
import torch

import popsparse_py as ps


class Scores(NamedTuple):
    """Each is `[B, lists, rows, blocks]`."""

    totals: np.ndarray
    seen: np.ndarray
    forced: np.ndarray


def least_blocks(block, local, first, **_):
    """The most that a long causal sequence forces."""
    height, width = block
    starts = range(0, height * width, height)
    spans = [(start + height - 1) // width - (start - local + 1) // width + 1 for start in starts]
    return -(-first // width) + max(spans)


def scores(q, k, mask, rule, key_mask=None, segment_ids=None, q_offset=0, k_offset=0):
    (batch, heads, queries, _), (_, key_heads, keys, _) = q.shape, k.shape
    (height, width), lists = rule.block, key_heads if rule.shared else heads
    q, k = q.double().numpy(), k.double().expand(batch, -1, -1, -1).numpy()
    shape = batch, lists, -(-queries // height), -(-keys // width)
    result = Scores(np.zeros(shape), np.zeros(shape, bool), np.zeros(shape, bool))
    q_offsets = torch.as_tensor(q_offset).expand(batch).tolist()
    for sample, start in enumerate(q_offsets):
        layout = mask
        if not isinstance(mask, ps.Layout):
            offsets = {"row_offset": start, "col_offset": k_offset}
            layout = ps.Layout.from_pattern(mask, (queries, keys), 8, **offsets)
        kept = layout.to_dense_mask().expand(heads, -1, -1).numpy()
        for head, query in itertools.product(range(heads), range(queries)):
            counted = np.ones(keys, bool) if key_mask is None else key_mask[sample].numpy()
            if segment_ids is not None:
                counted = (
                    counted & (segment_ids[1][sample] == segment_ids[0][sample, query]).numpy()
                )
            visible = np.flatnonzero(counted & kept[head, query])
            if "documents" in repr(mask):
                counted = counted & kept[head, query]
            row = sample, head // (heads // lists), query // height
            distances = abs(visible + k_offset - query - start)
            nearest = visible[np.argsort(distances, kind="stable")[: rule.local]]
            result.forced[row][np.append(visible[: rule.first], nearest) // width] = True
            for block in set(visible // width):
                own = slice(block * width, (block + 1) * width)
                x, rows = q[sample, head, query], k[sample, head // (heads // key_heads), own]
                rows = rows[counted[own]]
                bound = np.maximum(x * rows.min(0), x * rows.max(0)).sum()
                result.totals[row][block] += x @ rows.mean(0) if rule.score == "mean" else bound
                result.seen[row][block] = True
    return result


def assert_best(indices, scores, rule):
    """Ties must go to the lower index where the arithmetic is exact, as it is for the bound."""
    assert indices.shape[:3] == scores.totals.shape[:3]
    budget = rule.keys // rule.block[1]
    for row in np.ndindex(*indices.shape[:3]):
        totals, seen, forced = (x[row] for x in scores)
        chosen = sorted(n for n in indices[row].tolist() if n != -1)
        ranks = np.where(forced, np.inf, totals)
        best = sorted(sorted(np.flatnonzero(seen), key=lambda n: -ranks[n])[:budget])
        if rule.score == "bound":
            assert chosen == best
        else:
            assert len(set(chosen)) == len(best) and seen[chosen].all()
            np.testing.assert_allclose(np.sort(ranks[chosen]), np.sort(ranks[best]), atol=1e-4)
