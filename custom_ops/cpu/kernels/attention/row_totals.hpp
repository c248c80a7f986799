// What is done once for each query: its log-sum-exp, its sink, and their parts in the gradients.
#pragma once

#include "head.hpp"

namespace popsparse_py::cpu {
namespace {

template <class T> class RowTotals {
public:
  explicit RowTotals(const Head &head) : head_(head), problem_(head.problem) {}

  /// Records a query's largest score, and its sum of e^(score - peak). Returns the factor that
  /// turns its weighted sum of values into its output.
  T finish(Index query, T peak, T sum) const {
    const T inverseSum = sum == 0 ? 0 : 1 / sum;
    at(problem_.softmaxStats, query, 0) = peak;
    at(problem_.softmaxStats, query, 1) = inverseSum;
    if (problem_.lse.data)
      at(problem_.lse, query) = T(peak + __builtin_log(sum));
    return inverseSum * shareOfKeys(peak, inverseSum);
  }

  /// For one query, or with `V` a vector, for one in each lane.
  template <class V> struct Terms {
    V peak, toWeight, meanGrad, fromLse;

    /// Turns a score into its weight, and the gradient of that weight into the score's.
    /// `factor` is dropout's.
    POPSPARSE_INLINE void differentiate(T *score, T *grad, Vec<T> factor) const {
      const Vec<T> raised = exponential<T>(load(score) - peak), weight = raised * toWeight;
      store(score, weight * factor);
      store(grad, weight * (load(grad) * factor - meanGrad) + raised * fromLse);
    }
  };

  /// `meanGrad` is the weighted mean of the weights' gradients, which equals out . gradOut.
  /// This also writes the query's part of the sink's gradient.
  Terms<T> startBackward(Index query, T meanGrad) const {
    const T peak = at(problem_.softmaxStats, query, 0);
    const T inverseSum = at(problem_.softmaxStats, query, 1);
    const T share = shareOfKeys(peak, inverseSum);
    if (problem_.gradSinks.data)
      at(problem_.gradSinks, query) = (share - 1) * meanGrad;
    // An empty row's lse is -inf, and what flows back from that may be NaN.
    const bool usesLse = problem_.gradLse.data && inverseSum != 0;
    return {peak, inverseSum * share, meanGrad,
            usesLse ? inverseSum * at(problem_.gradLse, query) : 0};
  }

  /// An element of [B, H, Lq, n].
  T &at(const Tensor &tensor, Index query, Index column = 0) const {
    return static_cast<T *>(tensor.data)[head_.rows(tensor, query).at(0, column).offset];
  }

private:
  /// sigmoid(lse - sink): the part of a row's weight that its sink leaves.
  T shareOfKeys(T peak, T inverseSum) const {
    if (!problem_.sinks.data || inverseSum == 0)
      return 1;
    const double sink = element<T>(problem_.sinks, head_.head * problem_.sinks.stride[3]);
    return T(1 / (1 + __builtin_exp(sink - peak) * inverseSum));
  }

  const Head &head_;
  const Attention &problem_;
};

template <class T> using RowTerms = typename RowTotals<T>::template Terms<T>;

} // namespace
} // namespace popsparse_py::cpu
