// The fast schedules multiply masked operands by zero, which lets a NaN or an infinity through.
// So they check their results, and if any is not finite, a second pass follows. That goes query by
// query, and never reads a masked key or value.
#pragma once

#include "row_totals.hpp"

#include <initializer_list>

namespace popsparse_py::cpu {
namespace {

/// Asks for the second pass if some queries of `heads` heads, from `first` on, need it.
template <class T> struct FiniteCheck {
  const Head &first;
  Index heads;

  void operator()(Range queries) const {
    const Attention &problem = first.problem;
    for (Index n = 0; n < heads && !problem.isSecondPass; ++n) {
      const auto finite = [&](const Tensor &tensor) {
        return allFinite<T>(first.sibling(n).rows(tensor, queries.begin), queries.size(),
                            tensor.size[3]);
      };
      // Every other leak shows in dQ too, but a query with no key, or under a soft cap, may not.
      if (!(problem.gradQ.data ? finite(problem.gradQ) && finite(problem.q) : finite(problem.out)))
        __atomic_store_n(problem.needsSecondPass, true, __ATOMIC_RELAXED);
    }
  }
};

/// Whether a query has keys, and a gradient to pass on. The loss may ignore a row of NaN.
template <class T> bool hasGradient(const Head &head, Index query) {
  const Attention &problem = head.problem;
  const RowTotals<T> totals(head);
  bool found = problem.gradLse.data && totals.at(problem.gradLse, query) != 0;
  const Matrix gradOut = head.rows(problem.gradOut, query);
  withElements<T>(gradOut, [&](const auto *row) {
    for (Index d = 0; d < head.valueDim && !found; ++d)
      found = loadOne<T>(row + d * gradOut.colStride) != 0;
  });
  return found && totals.at(problem.softmaxStats, query, 1) != 0;
}

/// Zeroes the gradients that belong to one query.
template <class T> void clearGradients(const Head &head, Index query) {
  const Attention &problem = head.problem;
  withElements<T>(head.rows(problem.gradQ, query), [&](auto *row) { zero(row, head.dim); });
  for (const Tensor *grad : {&problem.gradScale, &problem.gradSinks})
    if (grad->data)
      RowTotals<T>(head).at(*grad, query) = 0;
}

} // namespace
} // namespace popsparse_py::cpu
