// Fused attention with an online softmax: no score outlives its chunk of keys. This file shares the
// work among threads.
#pragma once

#include "key_block_major/forward.hpp"
#include "per_query/across_heads.hpp"
#include "per_query/forward.hpp"
#include "query_tiled/forward.hpp"
#include "schedule.hpp"

#include <numeric>

namespace popsparse_py::cpu {
namespace {

/// Into how many tasks the queries of each of `teams` are cut.
inline Index forwardParts(const Layout &layout, const Attention &problem, Index teams,
                          int threads) {
  const Index panels = ceilDiv(layout.rows, kPanelQueries);
  // Neighbouring panels share most of their keys, so a part has several if there are enough.
  Index most = clamped(panels / 8, lesser(4 * threads, panels), panels);
  if (scheduleOf(layout, problem) == Schedule::KeyBlockMajor)
    most = clamped(layout.rows / tileQueries(Head(problem, 0, 0)),
                   lesser(threads / std::gcd(Index(threads), teams), panels), panels);
  return threads == 1 ? 1 : lesser(ceilDiv(32 * threads, teams), most);
}

/// A team is the heads that a pass can take together. It is split if threads would be left idle.
template <class W>
void attentionForward(const Layout &layout, const Attention &problem, int threads) {
  threads = attentionThreads(layout, problem, threads);
  if constexpr (kIsPlain<W>)
    if (const Index across = headsAcross(layout, problem, threads); across > 1)
      return decodeAcrossHeads<W>(layout, problem, across, threads);
  const Index heads = problem.q.size[1], together = headsTogether(layout, problem);
  const Index teams = problem.q.size[0] * heads / together;
  const Index parts = forwardParts(layout, problem, teams, threads);
  const Index step = ceilDiv(together, ceilDiv(threads, teams * parts));
  const Index splits = ceilDiv(together, step);
  const auto run = [&](Index task) {
    const Range own = piece(task / parts % splits, step, together);
    const Index first = task / parts / splits * together + own.begin, part = task % parts;
    const Head head(problem, first / heads, first % heads);
    const FiniteCheck<SumOf<W>> check = {head, own.size()};
    const Schedule schedule = scheduleOf(layout, problem);
    if (schedule == Schedule::QueryTiled)
      return walkPanels(layout, head, part, parts, check, QueryTiledForward<W>(head));
    if (schedule == Schedule::KeyBlockMajor)
      return walkTiles(layout, head, part, parts, check,
                       [&](Index rows) { return KeyBlockMajorForward<W>(layout, head, rows); });
    if constexpr (kIsPlain<W>) { // packed operands never get these schedules
      if (schedule == Schedule::Decode)
        walkPanels(layout, head, part, parts, check,
                   PerQueryForward<W>(head, own.size(), layout.rows));
      else
        walkQueries(layout, head, part, parts, check, PerQueryForward<W>(head, own.size(), 1));
    }
  };
  // In decoding, the heads of a GQA group select many of the same keys, so they go to one thread,
  // whose cache then holds those.
  const Index tasks = teams * splits * parts;
  const bool inRuns = problem.indices.data && layout.rows == 1;
  const Index runs = inRuns ? lesser(threads, tasks) : tasks;
  parallelFor(runs, threads, [&](Index n) {
    for (Index task = tasks * n / runs; task < tasks * (n + 1) / runs; ++task)
      run(task);
  });
}

} // namespace
} // namespace popsparse_py::cpu
