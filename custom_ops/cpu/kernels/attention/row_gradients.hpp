// The start and the end of a query's backward pass, where its vectors lie along the depth.
#pragma once

#include "../softmax.hpp"
#include "row_totals.hpp"

namespace popsparse_py::cpu {
namespace {

template <class T> T dotRows(const T *a, const T *b, Index length) {
  return sumRow<T>(length, [&](Index d) { return load(a + d) * load(b + d); });
}

/// Packs the query's `q` and `gradOut`, padded with zeros to these depths. `out` is scratch.
template <class T>
RowTerms<T> startRow(const Head &head, Index query, T *q, Index depth, T *gradOut, T *out,
                     Index valueDepth) {
  const Attention &problem = head.problem;
  pack<T>(head.rows(problem.q, query), 1, head.depth, q, 0, depth);
  pack<T>(head.rows(problem.gradOut, query), 1, head.valueDepth, gradOut, 0, valueDepth);
  pack<T>(head.rows(problem.out, query), 1, head.valueDepth, out, 0, valueDepth);
  return RowTotals<T>(head).startBackward(query, dotRows(out, gradOut, valueDepth));
}

/// `gradQ` still lacks the scale, so that the scale's own gradient follows from it.
template <class T>
void finishRow(const Head &head, Index query, const T *q, T *gradQ, Index depth) {
  const Attention &problem = head.problem;
  if (problem.gradScale.data)
    RowTotals<T>(head).at(problem.gradScale, query) = dotRows(q, gradQ, depth);
  for (Index d = 0; d < depth; d += kLanes<T>)
    store(gradQ + d, load(gradQ + d) * T(problem.scale));
  unpack<T>(gradQ, 0, 1, head.depth, head.rows(problem.gradQ, query));
}

} // namespace
} // namespace popsparse_py::cpu
