// The gradients to which many queries add. Each thread has sums of its own, so nothing is atomic.
#pragma once

#include "head.hpp"

namespace popsparse_py::cpu {
namespace {

/// A head's share of the gradient of `relative_bias`, for the slots that its lengths can reach.
struct RelativeSums {
  double *sums = nullptr; ///< Null if that gradient is not wanted.
  Range slots = {0, 0};
  Index stride = 0; ///< To the next head's.

  RelativeSums sibling(Index n) const { return {sums + n * stride, slots, stride}; }

  /// Other slots belong to the lanes past the last query, whose gradients are zero.
  void add(Index slot, double grad) const {
    if (slot >= slots.begin)
      sums[slot - slots.begin] += grad;
  }
};

template <class T> struct HeadSums {
  T *keys, *values; ///< Contiguous [keys][dim].
  RelativeSums relative;
};

/// Adds a score's gradient to that of `bias`, which must be wanted.
inline void addToBias(const Head &head, Index query, Index key, double grad) {
  const Matrix sums = head.rows(head.problem.gradBias, query).at(0, key);
  static_cast<double *>(sums.data)[sums.offset] += grad;
}

/// to += factor * from
template <class T> POPSPARSE_INLINE void addRun(const T *from, T factor, T *to, Index count) {
  Index n = 0;
  for (; n + kLanes<T> <= count; n += kLanes<T>)
    store(to + n, load(to + n) + factor * load(from + n));
  for (; n < count; ++n)
    to[n] += factor * from[n];
}

} // namespace
} // namespace popsparse_py::cpu
