// The backward pass over inverted lists. It goes with BlockForward, whose scores it repeats.
#pragma once

#include "block_scores.hpp"
#include "row_gradients.hpp"

namespace popsparse_py::cpu {
namespace {

template <class W> class BlockBackward {
  using T = SumOf<W>;

public:
  BlockBackward(const Layout &layout, const Head &head, Index tileRows, const HeadSums<T> &sums)
      : head_(head), sums_(sums), block_(layout, head, tileRows), depth_(block_.depth),
        valueDepth_(block_.valueDepth), gradOut_(tileRows, valueDepth_), gradQ_(tileRows * depth_),
        out_(valueDepth_), keys_(kQueryKeys * depth_), values_(head.valueDepth * kQueryKeys),
        gradKeys_(kQueryKeys * depth_), gradValues_(kQueryKeys * valueDepth_), terms_(tileRows) {}

  void run(const InvertedLists &lists) {
    const Range queries = lists.queries;
    for (Index row = 0; row < queries.size(); ++row)
      terms_[row] = startRow<T>(head_, queries.begin + row, block_.q.floats + row * depth_, depth_,
                                gradOut_.floats + row * valueDepth_, out_, valueDepth_);
    block_.q.makeWords(queries.size());
    gradOut_.makeWords(queries.size());
    zero<T>(gradQ_, queries.size() * depth_);
    block_.forEachBatch(
        lists, [&] { startChunk(); }, [&](const Batch &batch) { add(batch, queries.begin); },
        [&] { finishChunk(); });
    for (Index row = 0; row < queries.size(); ++row)
      finishRow<T>(head_, queries.begin + row, block_.q.floats + row * depth_,
                   gradQ_ + row * depth_, depth_);
  }

private:
  void startChunk() {
    block_.packRows(head_.keys(), head_.depth, depth_, keys_);
    block_.packColumns(head_.values(), head_.valueDepth, values_);
    isFirstBatch_ = true;
  }

  void add(const Batch &batch, Index firstQuery) {
    const KeyChunk chunk = block_.chunk;
    block_.compute(batch, {gradOut_.words(), gradOut_.stride, batch.rows});
    gradOutRows_.pointInto(gradOut_.words(), gradOut_.stride, batch);
    gradQRows_.pointInto(gradQ_, depth_, batch);
    dotBatch<W>(gradOutRows_, batch.count, values_, chunk.count, head_.valueDepth, grads_,
                {&gradQ_[0], depth_, batch.rows});
    for (Index m = 0; m < batch.count; ++m) {
      block_.fetchAhead();
      if (isFirstBatch_ && m < chunk.count) {
        prefetchRow(sums_.keys + chunk.keys[m] * head_.depth, head_.depth);
        prefetchRow(sums_.values + chunk.keys[m] * head_.valueDepth, head_.valueDepth);
      }
      block_.scoring.differentiate(chunk, head_, firstQuery + batch.rows[m], terms_[batch.rows[m]],
                                   block_.slopes.elements[m], sums_.relative,
                                   block_.scores.elements[m], grads_.elements[m]);
    }
    addToKeys(block_.scores, gradOut_.floats, batch, valueDepth_, gradValues_);
    addToKeys(grads_, block_.q.floats, batch, depth_, gradKeys_);
    addWeightedToBatch<W>(grads_, batch.count, keys_, chunk.count, depth_, gradQRows_,
                          block_.nextQueries(batch));
    isFirstBatch_ = false;
  }

  /// totals[key] += the sum of weights[m][key] * the batch's m-th row of `tile`. It takes floats,
  /// as pairing up rows that lie apart would cost about what it saves.
  void addToKeys(const BatchMatrix<T> &weights, T *tile, const Batch &batch, Index depth,
                 T *totals) const {
    BatchRows<T> rows;
    rows.pointInto(tile, depth, batch);
    for (Index d = 0; d < depth; d += DenseTile::kWidth<T>)
      multiplyRows<DenseTile>(block_.chunk.count, Scalars<T>{weights.elements[0], 1, kQueryKeys},
                              ListedRows<T>{rows.rows, d}, batch.count, totals + d, depth,
                              !isFirstBatch_);
  }

  void finishChunk() const {
    for (Index n = 0; n < block_.chunk.count; ++n) {
      const Index key = block_.chunk.keys[n];
      addRun<T>(gradKeys_ + n * depth_, T(head_.problem.scale), sums_.keys + key * head_.depth,
                head_.depth);
      addRun<T>(gradValues_ + n * valueDepth_, 1, sums_.values + key * head_.valueDepth,
                head_.valueDepth);
    }
  }

  const Head &head_;
  const HeadSums<T> sums_;
  BlockScores<W> block_;
  const Index depth_, valueDepth_;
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
