// The backward pass over inverted lists. It recomputes the scores of KeyBlockMajorForward.
#pragma once

#include "../row_gradients.hpp"
#include "scores.hpp"

namespace popsparse_py::cpu {
namespace {

template <class W> class KeyBlockMajorBackward {
  using T = SumOf<W>;

public:
  KeyBlockMajorBackward(const Layout &layout, const Head &head, Index tileRows,
                        const HeadSums<T> &sums)
      : head_(head), sums_(sums), block_(layout, head, tileRows), dim_(block_.dim),
        valueDim_(block_.valueDim), gradOut_(tileRows, valueDim_), gradQ_(tileRows * dim_),
        out_(valueDim_), keys_(kQueryKeys * dim_), values_(head.valueDim * kQueryKeys),
        gradKeys_(kQueryKeys * dim_), gradValues_(kQueryKeys * valueDim_), terms_(tileRows) {}

  void run(const InvertedLists &lists) {
    const Range queries = lists.queries;
    for (Index row = 0; row < queries.size(); ++row)
      terms_[row] = startRow<T>(head_, queries.begin + row, block_.q.floats + row * dim_, dim_,
                                gradOut_.floats + row * valueDim_, out_, valueDim_);
    block_.q.makeWords(queries.size());
    gradOut_.makeWords(queries.size());
    zero<T>(gradQ_, queries.size() * dim_);
    block_.forEachBatch(
        lists, [&] { startChunk(); }, [&](const Batch &batch) { add(batch, queries.begin); },
        [&] { finishChunk(); });
    for (Index row = 0; row < queries.size(); ++row)
      finishRow<T>(head_, queries.begin + row, block_.q.floats + row * dim_, gradQ_ + row * dim_,
                   dim_);
  }

private:
  void startChunk() {
    block_.packRows(head_.keys(), head_.dim, dim_, keys_);
    block_.packColumns(head_.values(), head_.valueDim, values_);
    isFirstBatch_ = true;
  }

  void add(const Batch &batch, Index firstQuery) {
    const KeyChunk chunk = block_.chunk;
    block_.compute(batch, {gradOut_.words(), gradOut_.stride, batch.rows});
    gradOutRows_.pointInto(gradOut_.words(), gradOut_.stride, batch);
    gradQRows_.pointInto(gradQ_, dim_, batch);
    dotBatch<W>(gradOutRows_, batch.count, values_, chunk.count, head_.valueDim, grads_,
                {&gradQ_[0], dim_, batch.rows});
    for (Index m = 0; m < batch.count; ++m) {
      block_.fetchAhead();
      if (isFirstBatch_ && m < chunk.count) {
        prefetchRow(sums_.keys + chunk.keys[m] * head_.dim, head_.dim);
        prefetchRow(sums_.values + chunk.keys[m] * head_.valueDim, head_.valueDim);
      }
      block_.scoring.differentiate(chunk, head_, firstQuery + batch.rows[m], terms_[batch.rows[m]],
                                   block_.slopes.elements[m], sums_.relative,
                                   block_.scores.elements[m], grads_.elements[m]);
    }
    addToKeys(block_.scores, gradOut_.floats, batch, valueDim_, gradValues_);
    addToKeys(grads_, block_.q.floats, batch, dim_, gradKeys_);
    addWeightedToBatch<W>(grads_, batch.count, keys_, chunk.count, dim_, gradQRows_,
                          block_.nextQueries(batch));
    isFirstBatch_ = false;
  }

  /// totals[key] += the sum of weights[m][key] * the batch's m-th row of `tile`. It takes floats,
  /// as pairing up rows that lie apart would cost about what it saves.
  void addToKeys(const BatchMatrix<T> &weights, T *tile, const Batch &batch, Index dim,
                 T *totals) const {
    BatchRows<T> rows;
    rows.pointInto(tile, dim, batch);
    for (Index d = 0; d < dim; d += DenseTile::kWidth<T>)
      multiplyRows<DenseTile>(block_.chunk.count, Scalars<T>{weights.elements[0], 1, kQueryKeys},
                              ListedRows<T>{rows.rows, d}, batch.count, totals + d, dim,
                              !isFirstBatch_);
  }

  void finishChunk() const {
    for (Index n = 0; n < block_.chunk.count; ++n) {
      const Index key = block_.chunk.keys[n];
      addRun<T>(gradKeys_ + n * dim_, T(head_.problem.scale), sums_.keys + key * head_.dim,
                head_.dim);
      addRun<T>(gradValues_ + n * valueDim_, 1, sums_.values + key * head_.valueDim,
                head_.valueDim);
    }
  }

  const Head &head_;
  const HeadSums<T> sums_;
  KeyBlockMajorScores<W> block_;
  const Index dim_, valueDim_;
  const TileRows<W> gradOut_;
  const Buffer<T> gradQ_, out_;
  const Buffer<W> keys_, values_; // of the chunk
  const Buffer<T> gradKeys_, gradValues_;
  const Buffer<RowTerms<T>> terms_;
  BatchRows<W> gradOutRows_;
  BatchRows<T> gradQRows_;
  BatchMatrix<T> grads_;
  bool isFirstBatch_ = true;
};

} // namespace
} // namespace popsparse_py::cpu
