// The backward pass, query by query. It recomputes the scores of PerQueryForward to the bit.
#pragma once

#include "../row_gradients.hpp"
#include "../second_pass.hpp"
#include "scores.hpp"

namespace popsparse_py::cpu {
namespace {

/// A row is one query of one head.
template <class T> class PerQueryBackward {
public:
  /// For heads and queries as in PerQueryForward.
  PerQueryBackward(const Head &first, Index heads, Index queries, const HeadSums<T> &sums)
      : first_(first), heads_(heads), rows_(heads * queries), sums_(sums), scores_(first, rows_),
        dim_(scores_.dim), valueDim_(scores_.valueDim), q_(rows_ * dim_), gradQ_(rows_ * dim_),
        gradOut_(rows_ * valueDim_), out_(valueDim_), weights_(rows_ * kQueryKeys),
        grads_(rows_ * kQueryKeys), qRows_(rows_), gradOutRows_(rows_), terms_(rows_) {
    for (Index row = 0; row < rows_; ++row)
      qRows_[row] = q_ + row * dim_, gradOutRows_[row] = gradOut_ + row * valueDim_;
  }

  void expect(Index key) const {
    scores_.keys.prefetch(key), scores_.values.prefetch(key);
    prefetchRow(sums_.keys + key * first_.dim, first_.dim);
    prefetchRow(sums_.values + key * first_.valueDim, first_.valueDim);
  }

  /// Whether the query takes part in it. If not, its gradients are zero.
  bool startSecondPass(Index query) const {
    clearGradients<T>(first_, query);
    return hasGradient<T>(first_, query);
  }

  void run(Range queries, const KeyList &list) {
    forEachQueryOfHeads(first_, heads_, queries, [&](Index row, const Head &head, Index query) {
      terms_[row] = startRow<T>(head, query, q_ + row * dim_, dim_, gradOut_ + row * valueDim_,
                                out_, valueDim_);
    });
    zero<T>(gradQ_, rows_ * dim_);
    list.forEachChunk(kQueryKeys, [&](const KeyChunk &chunk) {
      scores_.startChunk(chunk);
      std::uint64_t seen = 0;
      forEachQueryOfHeads(first_, heads_, queries, [&](Index row, const Head &head, Index query) {
        if (head.head == first_.head)
          seen = keysSeen(chunk, query - queries.begin);
        differentiate(chunk, row, head, query, seen);
      });
      addToKeys(chunk, weights_, 1, gradOutRows_, first_.valueDim, sums_.values);
      addToKeys(chunk, grads_, T(first_.problem.scale), qRows_, first_.dim, sums_.keys);
    });
    forEachQueryOfHeads(first_, heads_, queries, [&](Index row, const Head &head, Index query) {
      finishRow<T>(head, query, qRows_[row], gradQ_ + row * dim_, dim_);
    });
  }

private:
  /// Leaves the row's weights in weights_, and the gradients of its scaled products in grads_.
  void differentiate(const KeyChunk &chunk, Index row, const Head &head, Index query,
                     std::uint64_t seen) {
    T *const weights = weights_ + row * kQueryKeys, *const grads = grads_ + row * kQueryKeys;
    scores_.compute(chunk, head, query, qRows_[row], seen, weights);
    for (Index n = 0; n < chunk.count; n += kLanes<T>)
      store(grads + n,
            dotEach<T>(gradOutRows_[row], ListedRows<T>{scores_.valueRows + n}, valueDim_));
    scores_.scoring.differentiate(chunk, head, query, terms_[row], scores_.slopes,
                                  sums_.relative.sibling(head.head - first_.head), weights, grads);
    addListedRows<T>(grads, 1, scores_.keyRows, chunk.count, dim_, gradQ_ + row * dim_);
  }

  /// totals[key] += factor * the sum of weights[row][key] * rows[row]. It changes `weights`.
  void addToKeys(const KeyChunk &chunk, T *weights, T factor, const T *const *rows, Index dim,
                 T *totals) const {
    for (Index row = 0; row < rows_ && factor != 1; ++row)
      for (Index n = row * kQueryKeys; n < row * kQueryKeys + chunk.count; n += kLanes<T>)
        store(weights + n, load(weights + n) * factor);
    for (Index n = 0; n < chunk.count; ++n) {
      T *const total = totals + chunk.keys[n] * dim;
      if (rows_ == 1)
        addRun(rows[0], weights[n], total, dim);
      else
        addListedRows<T>(weights + n, kQueryKeys, rows, rows_, dim, total);
    }
  }

  const Head &first_;
  const Index heads_, rows_;
  const HeadSums<T> sums_;
  PerQueryScores<T> scores_;
  const Index dim_, valueDim_;
  const Buffer<T> q_, gradQ_, gradOut_, out_, weights_, grads_;
  const Buffer<const T *> qRows_, gradOutRows_;
  const Buffer<RowTerms<T>> terms_;
};

} // namespace
} // namespace popsparse_py::cpu
