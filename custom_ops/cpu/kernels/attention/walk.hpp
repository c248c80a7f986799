// Which kernel takes a layout, and how a head's queries are handed to it. The forward and backward
// passes must choose alike, since the two kernels round their scores differently.
#pragma once

#include "keys.hpp"

namespace popsparse_py::cpu {
namespace {

inline bool takesPanels(const Layout &layout) {
  return layout.rows > kFewQueries && !layout.scattered;
}

/// How many queries at a time the kernels that go query by query take.
inline Index queriesAtOnce(const Layout &layout) {
  return layout.rows > kFewQueries ? 1 : layout.rows;
}

inline int attentionThreads(const Layout &layout, const Attention &problem, int threads) {
  const Index *size = problem.q.size;
  const Index blocks = layout.rowOffsets[layout.groups * ceilDiv(layout.rows, layout.blockHeight)];
  const double elements = double(blocks) * lesser(layout.blockHeight, layout.rows) *
                          lesser(layout.blockWidth, layout.cols);
  return threadsFor(elements / layout.groups * size[0] * size[1] * (2 * size[3] + 16), threads);
}

/// Starts to fetch one row of a matrix.
template <class T> POPSPARSE_INLINE void prefetchRow(const Matrix &matrix, Index row, Index cols) {
  withElements<T>(matrix.at(row, 0), [&](const auto *first) {
    for (Index c = 0; c < cols && matrix.colStride == 1; c += 64 / sizeof *first)
      __builtin_prefetch(first + c);
  });
}

/// Calls `pass.run(queries, keys)` for all the queries in one of `parts` shares of a head's work.
template <class T, class Pass>
void walk(const Layout &layout, const Head &head, Index part, Index parts, Pass &&pass) {
  constexpr Index mostAhead = 16; // blocks
  const QueryPanels panels(layout, head);
  const Range share = panels.share(part, parts);
  KeyList list(layout, head.problem, panels, share);
  for (Index panel = share.begin; panel < share.end; ++panel) {
    const Range queries = panels.queries(panel);
    if (!layout.scattered || layout.rows <= kFewQueries) {
      list.collect(head.batch, queries);
      pass.run(queries, list);
      continue;
    }
    for (Index query = queries.begin; query < queries.end; ++query) {
      // Scattered keys come from memory, and only the layout can tell which are next.
      const Range next = panels.blocks(lesser(query + 1, layout.rows - 1) / layout.blockHeight);
      for (Index block = next.begin; block < lesser(next.end, next.begin + mostAhead); ++block) {
        const Index key = layout.blockCols[block] * layout.blockWidth;
        prefetchRow<T>(head.keys(), key, head.depth);
        prefetchRow<T>(head.values(), key, head.valueDepth);
      }
      list.collect(head.batch, {query, query + 1});
      pass.run({query, query + 1}, list);
    }
  }
}

} // namespace
} // namespace popsparse_py::cpu
