// The backward pass, query by query. It goes with QueryForward, whose scores it repeats to the bit.
#pragma once

#include "../prefetch.hpp"
#include "../softmax.hpp"
#include "query_scores.hpp"
#include "row_totals.hpp"
#include "sums.hpp"

namespace popsparse_py::cpu {
namespace {

template <class T> class QueryBackward {
public:
  /// For `queries` queries at a time, which is at most kFewQueries.
  QueryBackward(const Head &head, Index queries, const HeadSums<T> &sums)
      : head_(head), sums_(sums), totals_(head), scores_(head, queries), depth_(scores_.depth),
        valueDepth_(scores_.valueDepth), q_(queries * depth_), gradQ_(queries * depth_),
        gradOut_(queries * valueDepth_), out_(valueDepth_) {
    for (Index row = 0; row < queries; ++row)
      qRows_[row] = q_ + row * depth_, gradOutRows_[row] = gradOut_ + row * valueDepth_;
  }

  void expect(Index key) const {
    scores_.keys.prefetch(key), scores_.values.prefetch(key);
    prefetchRow(sums_.keys + key * head_.depth, head_.depth);
    prefetchRow(sums_.values + key * head_.valueDepth, head_.valueDepth);
  }

  void run(Range queries, const KeyList &list) {
    for (Index row = 0; row < queries.size(); ++row)
      startQuery(row, queries.begin + row);
    list.forEachChunk(kQueryKeys, [&](const KeyChunk &chunk) {
      scores_.startChunk(chunk);
      for (Index row = 0; row < queries.size(); ++row)
        differentiate(chunk, row, queries.begin + row);
      addToKeys(chunk, weights_[0], gradOutRows_, queries.size(), head_.valueDepth, sums_.values);
      addToKeys(chunk, grads_[0], qRows_, queries.size(), head_.depth, sums_.keys);
    });
    for (Index row = 0; row < queries.size(); ++row)
      finishQuery(row, queries.begin + row);
  }

private:
  static T dot(const T *a, const T *b, Index length) {
    return sumRow<T>(length, [&](Index d) { return load(a + d) * load(b + d); });
  }

  void startQuery(Index row, Index query) {
    const Attention &problem = head_.problem;
    T *const gradOut = gradOut_ + row * valueDepth_;
    pack<T>(head_.rows(problem.q, query), 1, head_.depth, q_ + row * depth_, 0, depth_);
    pack<T>(head_.rows(problem.gradOut, query), 1, head_.valueDepth, gradOut, 0, valueDepth_);
    pack<T>(head_.rows(problem.out, query), 1, head_.valueDepth, out_, 0, valueDepth_);
    terms_[row] = totals_.startBackward(query, dot(out_, gradOut, valueDepth_));
    zero<T>(gradQ_ + row * depth_, depth_);
  }

  /// Leaves the row's weights in weights_, and the gradients of its q . k in grads_.
  void differentiate(const KeyChunk &chunk, Index row, Index query) {
    T *const weights = weights_[row], *const grads = grads_[row];
    scores_.compute(chunk, head_, query, qRows_[row], keysSeen(chunk, row), weights);
    T factors[kQueryKeys];
    std::fill_n(factors, kQueryKeys, 1);
    if (scores_.dropout.active)
      scores_.drop(chunk, head_, query, factors);
    for (Index n = 0; n < chunk.count; n += kLanes<T>) {
      const ListedRows<T> values = {scores_.valueRows + n};
      store(grads + n, dotEach<T>(gradOutRows_[row], values, valueDepth_));
      terms_[row].differentiate(weights + n, grads + n, load(factors + n));
    }
    if (sums_.relative.sums) {
      const RelativeBias<T> table(head_);
      for (Index n = 0; n < chunk.count; ++n)
        sums_.relative.add(table.slot(chunk.keys[n], query), grads[n]);
    }
    for (Index n = 0; n < chunk.count && scores_.scoring.hasCap; n += kLanes<T>)
      store(grads + n, load(grads + n) * load(scores_.slopes + n));
    addListedRows<T>(grads, 1, scores_.keyRows, chunk.count, depth_, gradQ_ + row * depth_);
    for (Index n = 0; n < chunk.count; n += kLanes<T>)
      store(grads + n, load(grads + n) * T(head_.problem.scale));
  }

  /// totals[key] += the sum of weights[row][key] * rows[row] over `count` rows.
  static void addToKeys(const KeyChunk &chunk, const T *weights, const T *const *rows, Index count,
                        Index depth, T *totals) {
    for (Index n = 0; n < chunk.count; ++n) {
      T *const total = totals + chunk.keys[n] * depth;
      if (count == 1)
        addRun(rows[0], weights[n], total, depth);
      else
        addListedRows<T>(weights + n, kQueryKeys, rows, count, depth, total);
    }
  }

  /// gradQ_ still lacks the scale, so that the scale's own gradient follows from it.
  void finishQuery(Index row, Index query) const {
    const Attention &problem = head_.problem;
    T *const gradQ = gradQ_ + row * depth_;
    if (problem.gradScale.data)
      totals_.at(problem.gradScale, query) = dot(qRows_[row], gradQ, depth_);
    for (Index d = 0; d < depth_; d += kLanes<T>)
      store(gradQ + d, load(gradQ + d) * T(problem.scale));
    unpack<T>(gradQ, 0, 1, head_.depth, head_.rows(problem.gradQ, query));
  }

  const Head &head_;
  const HeadSums<T> sums_;
  const RowTotals<T> totals_;
  QueryScores<T> scores_;
  const Index depth_, valueDepth_;
  const Buffer<T> q_, gradQ_, gradOut_, out_;
  const T *qRows_[kFewQueries], *gradOutRows_[kFewQueries];
  typename RowTotals<T>::template Terms<T> terms_[kFewQueries];
  T weights_[kFewQueries][kQueryKeys], grads_[kFewQueries][kQueryKeys];
};

} // namespace
} // namespace popsparse_py::cpu
