// Which kernel takes a layout, and how a head's queries are handed to it. The forward and backward
// passes must choose alike, since the kernels round their scores differently.
#pragma once

#include "key_block_major/inverted_lists.hpp"
#include "key_list.hpp"
#include "second_pass.hpp"

namespace popsparse_py::cpu {
namespace {

enum class Schedule {
  QueryTiled,    ///< 64 queries in the lanes, against all the keys that any of them attends to.
  Decode,        ///< Query by query, against one list of keys for all.
  PerQuery,      ///< Query by query, each against its own keys.
  KeyBlockMajor, ///< Each selected block of keys against all the queries that list it.
};

inline Schedule scheduleOf(const Layout &layout, const Attention &problem) {
  if (problem.instructionCount > 0)
    return Schedule::QueryTiled;
  if (problem.isSecondPass)
    return Schedule::PerQuery;
  if (!problem.indices.data) {
    if (layout.rows <= kFewQueries)
      return Schedule::Decode;
    return layout.scattered ? Schedule::PerQuery : Schedule::QueryTiled;
  }
  const Index height = lesser(problem.qBlockSize, layout.rows), width = problem.kvBlockSize;
  if (layout.rows <= kFewQueries)
    return height == layout.rows ? Schedule::Decode : Schedule::PerQuery;
  if (height >= kPanelQueries / 2)
    return Schedule::QueryTiled;
  const double queriesPerBlock =
      double(layout.rows) * problem.indices.size[3] / greater(1, ceilDiv(layout.cols, width));
  if (width >= 4 && queriesPerBlock >= 4)
    return Schedule::KeyBlockMajor;
  return height >= 4 ? Schedule::QueryTiled : Schedule::PerQuery;
}

/// How many neighbouring heads a pass takes together: those that attend to the same keys in memory.
inline Index headsTogether(const Layout &layout, const Attention &problem) {
  const Schedule schedule = scheduleOf(layout, problem);
  const Index keyHeads = problem.k.size[1];
  const bool differ = layout.groups > layout.samples || problem.indices.size[1] > keyHeads;
  const bool goesByQuery = schedule == Schedule::Decode || schedule == Schedule::PerQuery;
  return goesByQuery && !differ && !problem.isSecondPass ? problem.q.size[1] / keyHeads : 1;
}

inline int attentionThreads(const Layout &layout, const Attention &problem, int threads) {
  const Index *size = problem.q.size;
  const Index blocks = layout.rowOffsets[layout.groups * ceilDiv(layout.rows, layout.blockHeight)];
  double elements = double(blocks) * lesser(layout.blockHeight, layout.rows) *
                    lesser(layout.blockWidth, layout.cols) / layout.groups;
  if (problem.indices.data)
    elements =
        std::min(elements, double(layout.rows) * problem.indices.size[3] * problem.kvBlockSize);
  return threadsFor(elements * size[0] * size[1] * (2 * size[3] + 16), threads);
}

/// Calls `pass.run(queries, keys)` for each panel in one of `parts` shares of a head's work,
/// and then `check(queries)`, while the results are in the cache.
template <class Check, class Pass>
void walkPanels(const Layout &layout, const Head &head, Index part, Index parts, const Check &check,
                Pass &&pass) {
  const QueryPanels panels(layout, head);
  const Range share = panels.share(part, parts);
  KeyList list(layout, head, panels, share, kPanelQueries);
  for (Index panel = share.begin; panel < share.end; ++panel) {
    list.collect(panels.queries(panel));
    pass.run(panels.queries(panel), list);
    check(panels.queries(panel));
  }
}

/// The same for each query of a scattered layout. Its keys come from memory, and only the layout
/// can tell which are next, so `pass.expect(key)` prefetches the next query's first few.
template <class Check, class Pass>
void walkQueries(const Layout &layout, const Head &head, Index part, Index parts,
                 const Check &check, Pass &&pass) {
  constexpr Index mostExpected = 32, cachedElements = 1 << 16;
  const bool looksAhead =
      !head.problem.indices.data && layout.cols * (head.dim + head.valueDim) > cachedElements;
  const QueryPanels panels(layout, head);
  const Range share = panels.share(part, parts);
  KeyList list(layout, head, panels, share, 1);
  const Index end = lesser(share.end * kPanelQueries, layout.rows);
  for (Index query = share.begin * kPanelQueries; query < end; ++query) {
    if (head.problem.isSecondPass && !pass.startSecondPass(query))
      continue;
    list.collect({query, query + 1});
    if (query + 1 < end && looksAhead) {
      const Range next = panels.blocks((query + 1) / layout.blockHeight);
      for (Index block = next.begin; block < lesser(next.end, next.begin + mostExpected); ++block)
        pass.expect(layout.blockCols[block] * layout.blockWidth);
    }
    pass.run({query, query + 1}, list);
    if ((query + 1) % kPanelQueries == 0 || query + 1 == end)
      check(panels.queries(query / kPanelQueries));
  }
}

/// Calls `pass.run(lists)` for each tile of queries in the share. `make(rows)` gives the pass.
template <class Check, class Make>
void walkTiles(const Layout &layout, const Head &head, Index part, Index parts, const Check &check,
               const Make &make) {
  const Range share = QueryPanels(layout, head).share(part, parts);
  const Index first = share.begin * kPanelQueries;
  const Index count = lesser(share.end * kPanelQueries, layout.rows) - first;
  if (count <= 0)
    return;
  const Index step = ceilDiv(count, ceilDiv(count, tileQueries(head)));
  InvertedLists lists(head, step);
  auto pass = make(step);
  for (Index done = 0; done < count; done += step) {
    lists.invert({first + done, first + lesser(done + step, count)});
    pass.run(lists);
    check(lists.queries);
  }
}

} // namespace
} // namespace popsparse_py::cpu
