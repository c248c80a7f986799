// The backward pass, query by query. It goes with QueryForward, whose scores it repeats to the bit.
#pragma once

#include "query_scores.hpp"
#include "row_gradients.hpp"
#include "second_pass.hpp"

namespace popsparse_py::cpu {
namespace {

/// A row is one query of one head.
template <class T> class QueryBackward {
public:
  /// For heads and queries as in QueryForward.
  QueryBackward(const Head &first, Index heads, Index queries, const HeadSums<T> &sums)
      : first_(first), heads_(heads), rows_(heads * queries), sums_(sums), scores_(first, rows_),
        depth_(scores_.depth), valueDepth_(scores_.valueDepth), q_(rows_ * depth_),
        gradQ_(rows_ * depth_), gradOut_(rows_ * valueDepth_), out_(valueDepth_),
        weights_(rows_ * kQueryKeys), grads_(rows_ * kQueryKeys), qRows_(rows_),
        gradOutRows_(rows_), terms_(rows_) {
    for (Index row = 0; row < rows_; ++row)
      qRows_[row] = q_ + row * depth_, gradOutRows_[row] = gradOut_ + row * valueDepth_;
  }

  void expect(Index key) const {
    scores_.keys.prefetch(key), scores_.values.prefetch(key);
    prefetchRow(sums_.keys + key * first_.depth, first_.depth);
    prefetchRow(sums_.values + key * first_.valueDepth, first_.valueDepth);
  }

  /// Whether the query takes part in it. If not, its gradients are zero.
  bool startSecondPass(Index query) const {
    clearGradients<T>(first_, query);
    return hasGradient<T>(first_, query);
  }

  void run(Range queries, const KeyList &list) {
    forEachQueryOfHeads(first_, heads_, queries, [&](Index row, const Head &head, Index query) {
      terms_[row] = startRow<T>(head, query, q_ + row * depth_, depth_,
                                gradOut_ + row * valueDepth_, out_, valueDepth_);
    });
    zero<T>(gradQ_, rows_ * depth_);
    list.forEachChunk(kQueryKeys, [&](const KeyChunk &chunk) {
      scores_.startChunk(chunk);
      std::uint64_t seen = 0;
      forEachQueryOfHeads(first_, heads_, queries, [&](Index row, const Head &head, Index query) {
        if (head.head == first_.head)
          seen = keysSeen(chunk, query - queries.begin);
        differentiate(chunk, row, head, query, seen);
      });
      addToKeys(chunk, weights_, 1, gradOutRows_, first_.valueDepth, sums_.values);
      addToKeys(chunk, grads_, T(first_.problem.scale), qRows_, first_.depth, sums_.keys);
    });
    forEachQueryOfHeads(first_, heads_, queries, [&](Index row, const Head &head, Index query) {
      finishRow<T>(head, query, qRows_[row], gradQ_ + row * depth_, depth_);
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
            dotEach<T>(gradOutRows_[row], ListedRows<T>{scores_.valueRows + n}, valueDepth_));
    scores_.scoring.differentiate(chunk, head, query, terms_[row], scores_.slopes,
                                  sums_.relative.sibling(head.head - first_.head), weights, grads);
    addListedRows<T>(grads, 1, scores_.keyRows, chunk.count, depth_, gradQ_ + row * depth_);
  }

  /// totals[key] += factor * the sum of weights[row][key] * rows[row]. It changes `weights`.
  void addToKeys(const KeyChunk &chunk, T *weights, T factor, const T *const *rows, Index depth,
                 T *totals) const {
    for (Index row = 0; row < rows_ && factor != 1; ++row)
      for (Index n = row * kQueryKeys; n < row * kQueryKeys + chunk.count; n += kLanes<T>)
        store(weights + n, load(weights + n) * factor);
    for (Index n = 0; n < chunk.count; ++n) {
      T *const total = totals + chunk.keys[n] * depth;
      if (rows_ == 1)
        addRun(rows[0], weights[n], total, depth);
      else
        addListedRows<T>(weights + n, kQueryKeys, rows, rows_, depth, total);
    }
  }

  const Head &first_;
  const Index heads_, rows_;
  const HeadSums<T> sums_;
  QueryScores<T> scores_;
  const Index depth_, valueDepth_;
  const Buffer<T> q_, gradQ_, gradOut_, out_, weights_, grads_;
  const Buffer<const T *> qRows_, gradOutRows_;
  const Buffer<RowTerms<T>> terms_;
};

} // namespace
} // namespace popsparse_py::cpu
