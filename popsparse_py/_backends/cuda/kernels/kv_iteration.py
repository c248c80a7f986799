"""Device functions that iterate over attention's keys, by a layout or by a selection's lists.

A program owns the tokens of a window's rows, and loops over those of its columns.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..arguments import KeySource, Lists, Matrices
from .memory import FULL, MASKED, advance, assignment, cursor_at, fill_masked, span

_COUNTED_AT_ONCE = tl.constexpr(256)
_FAR = tl.constexpr(2**31 - 1)


class Tokens(NamedTuple):
    """Some queries or keys of one batch element. Each lies at `first + within`."""

    sample: Any
    head: Any  # one for all, or one for each query of a team
    first: Any
    within: Any
    valid: Any  # those that exist; the others still have a valid head and no negative index


@triton.jit
def of_queries(x: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """A vector with an element for each query, along its axis of the window."""
    return tl.expand_dims(x, 1 - T.by_keys)


@triton.jit
def of_keys(x: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(x, 0 + T.by_keys)


@triton.jit
def _rows_of(x: Matrices, tokens: Tokens, left: tl.tensor, DEPTH: tl.constexpr) -> tl.tuple:
    origin = x.data + (
        tl.cast(tokens.sample, tl.int64) * x.batch_stride
        + tl.cast(tokens.first, tl.int64) * x.row_stride
    )
    heads = tokens.head.to(tl.int64) * x.group_stride
    rows = tokens.within.to(tl.int64) * x.row_stride
    if len(heads.shape) == 0:  # then `rows` can stay the same from one head to the next
        origin += heads
    else:
        rows += heads
    cols = left + tl.arange(0, DEPTH)[None, :]
    offsets = rows[:, None] + cols.to(tl.int64) * x.col_stride
    return origin + offsets, tokens.valid[:, None] & (cols < x.cols)


@triton.jit
def load_rows(x: Matrices, tokens: Tokens, DEPTH: tl.constexpr) -> tl.tensor:
    pointers, inside = _rows_of(x, tokens, 0, DEPTH)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def store_rows(x: Matrices, tokens: Tokens, rows: tl.tensor, left: tl.tensor = 0) -> None:
    pointers, inside = _rows_of(x, tokens, left, rows.shape[1])
    tl.store(pointers, rows.to(x.data.dtype.element_ty), inside)


@triton.jit
def load_each(x: Matrices, tokens: Tokens) -> tl.tensor:
    """From an operand that has one number for each token."""
    origin = x.data + tl.cast(tokens.sample, tl.int64) * x.batch_stride
    places = (tokens.first + tokens.within).to(tl.int64)
    return tl.load(origin + places * x.row_stride, tokens.valid, 0)


@triton.jit
def numbered(source: KeySource, queries: Tokens) -> tl.tuple:
    """Their offsets in a contiguous `[B, H, Lq]`: an int64 base, and a vector to add to it."""
    first = queries.sample.to(tl.int64) * (source.heads * source.queries) + queries.first
    if len(queries.head.shape) == 0:
        first, places = first + queries.head * source.queries, queries.within
    else:
        places = queries.head * source.queries + queries.within
    return first, places


@triton.jit
def group_of(source: KeySource, sample: tl.tensor, head: tl.tensor) -> tl.tensor:
    return sample * source.group_stride + head % source.groups


@triton.jit
def share(first: tl.tensor, count: tl.tensor, part: tl.tensor, parts: tl.tensor) -> tl.tuple:
    """The start and the length of one of `parts` equal splits of a range."""
    each = tl.cdiv(count, parts)
    skipped = tl.minimum(part * each, count)
    return first + skipped, tl.minimum(each, count - skipped)


@triton.jit
def _begin_walk(
    source: KeySource,
    sample: tl.tensor,
    head: tl.tensor,
    line: tl.tensor,
    part: tl.tensor,
    T: tl.constexpr,
) -> tl.tuple:
    first, count = span(source.walk, group_of(source, sample, head), line)
    if T.team > 0:
        first, count = share(first, count, part, source.parts)
    if source.narrowed is None:
        cols, tile_ids = source.walk.cols, source.walk.tile_ids
    else:
        own = sample.to(tl.int64) * source.narrowed.batch_stride
        cols, tile_ids = source.narrowed.cols + own, source.narrowed.tile_ids + own
        slot = (sample * source.groups + head % source.groups) * source.walk.lines + line
        count = tl.load(source.narrowed.counts + (slot * source.parts + part))
    # The last block may reach past the matrix.
    last = tl.load(cols + (first + count - 1), count > 0, 0) * T.width
    spare = tl.maximum(T.width - ((source.queries if T.by_keys else source.keys) - last), 0)
    steps = tl.maximum(count * (T.width // T.step) - spare // T.step, 0)
    return steps, cursor_at(cols, tile_ids, first, steps, 0, T)


@triton.jit
def _step_walk(
    source: KeySource,
    cursor: tl.tuple,
    step: tl.tensor,
    sample: tl.tensor,
    head: tl.tensor,
    T: tl.constexpr,
) -> tl.tuple:
    cursor, _block, tile, left, col = advance(cursor, step, T)
    within = tl.arange(0, T.step)
    valid = within < (source.queries if T.by_keys else source.keys) - col
    return cursor, Tokens(sample, head, col, within, valid), (tile, left)


@triton.jit
def _list_of(source: KeySource, sample: tl.tensor, head: tl.tensor) -> tl.tensor:
    """The index of a head's lists, counting through the batch and the groups."""
    lists = source.lists
    group = head // (source.heads // lists.groups)
    return (sample % lists.batch).to(tl.int64) * lists.groups + group


@triton.jit
def _named_blocks(entries: tl.tensor, lists: Lists) -> tl.tuple:
    """The part of a row's list that lies between its negative entries and those past the end."""
    first, end = 0, 0
    for start in range(0, lists.length, _COUNTED_AT_ONCE):
        places = start + tl.arange(0, _COUNTED_AT_ONCE)
        found = tl.load(entries + places, places < lists.length, _FAR)
        first += tl.sum((found < 0).to(tl.int32))
        end += tl.sum((found < lists.blocks).to(tl.int32))
    return entries + first, end - first


@triton.jit
def _slots(step: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """Which entry of a list each column of this step belongs to, and its place within that.

    An entry stands for a block of keys, or for a row's queries in every head of a team.
    """
    SPAN: tl.constexpr = T.width * T.team if T.by_keys else T.width
    start = tl.cast(step, tl.int64) * T.step
    entry, places = (start // SPAN).to(tl.int32), (start % SPAN).to(tl.int32) + tl.arange(0, T.step)
    if SPAN % T.step != 0:
        entry, places = entry + places // SPAN, places % SPAN
    return entry, places


@triton.jit
def _list_cursor(
    entries: tl.tensor, count: tl.tensor, first: tl.tensor, step: tl.tensor, T: tl.constexpr
) -> tl.tuple:
    """A cursor that reads one step ahead, as in `advance`."""
    n, _places = _slots(first + step, T)
    entry = tl.load(entries + n, n < count, -1)
    before = tl.load(entries + n - 1, (n > 0) & (n < count), -1)
    return entries, count, first, tl.where(entry == before, -1, entry)


@triton.jit
def _begin_list(
    source: KeySource,
    sample: tl.tensor,
    head: tl.tensor,
    line: tl.tensor,
    part: tl.tensor,
    T: tl.constexpr,
) -> tl.tuple:
    lists, own = source.lists, _list_of(source, sample, head)
    entries = lists.entries + own * lists.rows * lists.length
    if T.by_keys:
        offsets = lists.offsets + (own * (lists.blocks + 1) + line)
        start = tl.load(offsets)
        entries, count = entries + start, tl.load(offsets + 1) - start
        slots = count.to(tl.int64) * (T.width * T.team)
    else:
        entries, count = _named_blocks(entries + line * lists.length, lists)
        slots = count.to(tl.int64) * T.width
    first, steps = share(0, tl.cdiv(slots, T.step).to(tl.int32), part, source.parts)
    return steps, _list_cursor(entries, count, first, 0, T)


@triton.jit
def _step_list(
    source: KeySource,
    cursor: tl.tuple,
    step: tl.tensor,
    sample: tl.tensor,
    head: tl.tensor,
    T: tl.constexpr,
) -> tl.tuple:
    entries, count, first, entry = cursor
    _n, places = _slots(first + step, T)
    if T.by_keys and T.team > 1:
        head, places = head + places // T.width, places % T.width
    end = source.queries if T.by_keys else source.keys
    within = tl.where(entry < 0, end, entry * T.width) + places
    tokens = Tokens(sample, head, tl.zeros_like(sample), within, within < end)
    return _list_cursor(entries, count, first, step + 1, T), tokens, (step, step)


@triton.jit
def begin(
    source: KeySource,
    own: Tokens,
    head: tl.tensor,
    line: tl.tensor,
    part: tl.tensor,
    T: tl.constexpr,
) -> tl.tuple:
    """The number of steps, and a cursor for `next_tokens`. `head` is the team's first head."""
    if T.listed:
        steps, cursor = _begin_list(source, own.sample, head, line, part, T)
    else:
        steps, cursor = _begin_walk(source, own.sample, head, line, part, T)
    return steps * tl.max(own.valid.to(tl.int32)), cursor


@triton.jit
def next_tokens(
    source: KeySource,
    cursor: tl.tuple,
    step: tl.tensor,
    sample: tl.tensor,
    head: tl.tensor,
    T: tl.constexpr,
) -> tl.tuple:
    """The next cursor, this step's tokens, which start at `head`, and its spot for `restrict`."""
    if T.listed:
        cursor, tokens, spot = _step_list(source, cursor, step, sample, head, T)
    else:
        cursor, tokens, spot = _step_walk(source, cursor, step, sample, head, T)
    return cursor, tokens, spot


@triton.jit
def own_queries(source: KeySource, T: tl.constexpr) -> tl.tuple:
    """This program's queries, the first of their heads, their line and its part."""
    if T.team == 0:
        matrix, line, top = assignment(source.walk, T)
        head, within = matrix % source.heads, top + tl.arange(0, T.rows)
        valid = within < source.queries - line * T.height
        queries = Tokens(matrix // source.heads, head, line * T.height, within, valid)
        part = tl.zeros_like(line)
    else:
        if T.listed:
            height, lines = T.height, source.lists.rows
        else:
            height, lines = source.queries, 1
        # Windows that read the same keys are neighbours, and late rows, being long, come first.
        windows, teams = (T.team * height + T.rows - 1) // T.rows, source.heads // T.team
        slot, top = tl.program_id(0) // windows, tl.program_id(0) % windows * T.rows
        line, slot = lines - 1 - slot % lines, slot // lines
        head, slot = slot % teams * T.team, slot // teams
        part, rows = slot % source.parts, top + tl.arange(0, T.rows)
        heads = head if T.team == 1 else head + rows // height % T.team
        within = rows % height
        valid = (rows < T.team * height) & (within < source.queries - line * height)
        queries = Tokens(slot // source.parts, heads, line * height, within, valid)
    return queries, head, line, part


@triton.jit
def own_keys(source: KeySource, T: tl.constexpr) -> tl.tuple:
    """This program's keys, and their line."""
    if T.listed:
        WINDOWS: tl.constexpr = (T.height + T.rows - 1) // T.rows
        slot, top = tl.program_id(0) // WINDOWS, tl.program_id(0) % WINDOWS * T.rows
        # Early blocks, which most rows list, come first in all heads.
        matrices = source.key_batch * (source.heads // source.sharing)
        matrix, line = slot % matrices, slot // matrices
    else:
        matrix, line, top = assignment(source.walk, T)
    key_heads, within = source.heads // source.sharing, top + tl.arange(0, T.rows)
    valid = within < tl.minimum(source.keys - line * T.height, T.height)
    return Tokens(matrix // key_heads, matrix % key_heads, line * T.height, within, valid), line


@triton.jit
def _look_up(
    scores: tl.tensor, source: KeySource, queries: Tokens, keys: Tokens, T: tl.constexpr
) -> tl.tuple:
    """The scores that the layout keeps, and whether it may have masked any."""
    lookup = source.lookup
    query = tl.minimum(queries.first + queries.within, source.queries - 1)
    key = tl.minimum(keys.first + keys.within, source.keys - 1)
    line = group_of(source, queries.sample, queries.head) * lookup.rows + query // lookup.height
    starts, cols = line * lookup.cols, key // lookup.width
    # Most steps lie in full blocks of one line, which a vector of tile ids can show.
    own, other = (cols, starts) if T.by_keys else (starts, cols)
    shared = tl.min(own)
    met = queries.valid if T.by_keys else keys.valid
    is_full = tl.load(lookup.tile_ids + shared + other, met, FULL) == FULL
    is_partial = (shared != tl.max(own)) | (tl.min(is_full.to(tl.int32)) == 0)
    if is_partial:
        tiles = tl.load(lookup.tile_ids + (of_queries(starts, T) + of_keys(cols, T)))
        bits = of_queries(query % lookup.height * lookup.width, T) + of_keys(key % lookup.width, T)
        words = tiles.to(tl.int64) * tl.cdiv(lookup.height * lookup.width, 32) + (bits >> 5)
        kept = tl.load(lookup.tiles + words, tiles >= 0, 0) >> (bits & 31) & 1
        scores = tl.where((kept != 0) | (tiles == FULL), scores, MASKED)
    return scores, is_partial


@triton.jit
def restrict(
    scores: tl.tensor,
    source: KeySource,
    queries: Tokens,
    keys: Tokens,
    spot: tl.tuple,
    T: tl.constexpr,
) -> tl.tensor:
    """Masks the scores that the layout, or the lists, do not keep."""
    if T.listed:
        scores = tl.where(of_queries(queries.valid, T) & of_keys(keys.valid, T), scores, MASKED)
        masked, is_partial = _look_up(scores, source, queries, keys, T)
    else:
        rows, is_partial = keys.within if T.by_keys else queries.within, spot[0] >= 0
        masked = fill_masked(scores, MASKED, source.walk.tiles, spot[0], rows, spot[1], T)
    # This compiles to nothing. Triton does not see through a branch that one product feeds the
    # next, and would then spread each row over several of an A100's warps.
    return tl.where(is_partial, masked, scores)
