// The start and the end of a query's backward pass, where its vectors lie along the head dimension.
#pragma once

#include "../softmax.hpp"
#include "row_totals.hpp"

namespace popsparse_py::cpu {
namespace {

template <class T> T dotRows(const T *a, const T *b, Index length) {
  return sumRow<T>(length, [&](Index d) { return load(a + d) * load(b + d); });
}

/// Packs the query's `q` and `gradOut`, padded with zeros to these head dimensions. `out` is
/// scratch.
template <class T>
RowTerms<T> startRow(const Head &head, Index query, T *q, Index dim, T *gradOut, T *out,
                     Index valueDim) {
  const Attention &problem = head.problem;
  pack<T>(head.rows(problem.q, query), 1, head.dim, q, 0, dim);
  pack<T>(head.rows(problem.gradOut, query), 1, head.valueDim, gradOut, 0, valueDim);
  pack<T>(head.rows(problem.out, query), 1, head.valueDim, out, 0, valueDim);
  return RowTotals<T>(head).startBackward(query, dotRows(out, gradOut, valueDim));
}

/// `gradQ` still lacks the scale, so that the scale's own gradient follows from it.
template <class T> void finishRow(const Head &head, Index query, const T *q, T *gradQ, Index dim) {
  const Attention &problem = head.problem;
  if (problem.gradScale.data)
    RowTotals<T>(head).at(problem.gradScale, query) = dotRows(q, gradQ, dim);
  for (Index d = 0; d < dim; d += kLanes<T>)
    store(gradQ + d, load(gradQ + d) * T(problem.scale));
  unpack<T>(gradQ, 0, 1, head.dim, head.rows(problem.gradQ, query));
}

} // namespace
} // namespace popsparse_py::cpu
