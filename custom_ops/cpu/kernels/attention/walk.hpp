// Which kernel takes a layout, and how a head's queries are handed to it. The forward and backward
// passes must choose alike, since the two kernels round their scores differently.
#pragma once

#include "keys.hpp"

namespace popsparse_py::cpu {
namespace {

enum class Schedule { FewQueries, Scattered, Panels };

inline Schedule scheduleOf(const Layout &layout) {
  if (layout.rows <= kFewQueries)
    return Schedule::FewQueries;
  return layout.scattered ? Schedule::Scattered : Schedule::Panels;
}

inline int attentionThreads(const Layout &layout, const Attention &problem, int threads) {
  const Index *size = problem.q.size;
  const Index blocks = layout.rowOffsets[layout.groups * ceilDiv(layout.rows, layout.blockHeight)];
  const double elements = double(blocks) * lesser(layout.blockHeight, layout.rows) *
                          lesser(layout.blockWidth, layout.cols);
  return threadsFor(elements / layout.groups * size[0] * size[1] * (2 * size[3] + 16), threads);
}

/// Calls `pass.run(queries, keys)` for each panel in one of `parts` shares of a head's work.
template <class Pass>
void walkPanels(const Layout &layout, const Head &head, Index part, Index parts, Pass &&pass) {
  const QueryPanels panels(layout, head);
  const Range share = panels.share(part, parts);
  KeyList list(layout, head.problem, panels, share);
  for (Index panel = share.begin; panel < share.end; ++panel) {
    list.collect(head.batch, panels.queries(panel));
    pass.run(panels.queries(panel), list);
  }
}

/// The same for each query of a scattered layout. Its keys come from memory, and only the layout
/// can tell which are next, so `pass.expect(key)` hears of the next query's first few.
template <class Pass>
void walkQueries(const Layout &layout, const Head &head, Index part, Index parts, Pass &&pass) {
  constexpr Index mostExpected = 32, cachedElements = 1 << 16;
  const bool isCached = layout.cols * (head.depth + head.valueDepth) <= cachedElements;
  const QueryPanels panels(layout, head);
  const Range share = panels.share(part, parts);
  KeyList list(layout, head.problem, panels, share);
  const Index end = lesser(share.end * kPanelQueries, layout.rows);
  for (Index query = share.begin * kPanelQueries; query < end; ++query) {
    list.collect(head.batch, {query, query + 1});
    if (query + 1 < end && !isCached) {
      const Range next = panels.blocks((query + 1) / layout.blockHeight);
      for (Index block = next.begin; block < lesser(next.end, next.begin + mostExpected); ++block)
        pass.expect(layout.blockCols[block] * layout.blockWidth);
    }
    pass.run({query, query + 1}, list);
  }
}

} // namespace
} // namespace popsparse_py::cpu
