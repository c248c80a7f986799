// What the forward and backward passes over inverted lists share: the scores of a chunk of
// consecutive keys, which lie in the lanes, against a batch of the queries that list them. Those
// are broadcast from where they lie in the tile, so nothing is copied for each query.
#pragma once

#include "../prefetch.hpp"
#include "../register_tile.hpp"
#include "block_mask.hpp"
#include "inverted_lists.hpp"
#include "paired_depth.hpp"
#include "row_scoring.hpp"

namespace popsparse_py::cpu {
namespace {

/// Some of the queries that list a chunk.
struct Batch {
  const std::int32_t *rows; ///< Counted from the tile's first query.
  Index count;
};

/// A pointer for each row of a batch.
template <class T> struct BatchRows {
  T *rows[kBatchRows];

  /// Into a matrix with a row for each query of the tile.
  void pointInto(T *matrix, Index stride, const Batch &batch) {
    for (Index m = 0; m < batch.count; ++m)
      rows[m] = matrix + batch.rows[m] * stride;
  }
};

/// [row of the batch][key of the chunk]
template <class T> struct BatchMatrix : BatchRows<T> {
  BatchMatrix() {
    for (Index m = 0; m < kBatchRows; ++m)
      this->rows[m] = elements[m];
  }
  BatchMatrix(const BatchMatrix &) = delete;

  alignas(64) T elements[kBatchRows][kQueryKeys];
};

/// Prefetches rows of a matrix of the tile, one for each row of a batch, from within a product.
template <class T> struct RowFetcher {
  const T *matrix;
  Index stride;
  const std::int32_t *rows;

  POPSPARSE_INLINE void operator()(Range own) const {
    for (Index m = own.begin; m < own.end; ++m)
      prefetchRow(matrix + rows[m] * stride, stride);
  }
};

/// out[m][key] = rows[m] . columns[key], where `columns` is [depth][kQueryKeys].
template <class T>
void dotBatch(const BatchRows<T> &rows, Index count, const T *columns, Index keys, Index depth,
              const BatchMatrix<T> &out, const RowFetcher<T> &fetcher) {
  constexpr Index width = DenseTile::kWidth<T>;
  const Index padded = roundUp(keys, kLanes<T>), wide = padded / width * width;
  for (Index k = 0; k == 0 || k < depth; k += kLongestSum) {
    const T *const right = columns + k * kQueryKeys;
    const Index length = lesser(kLongestSum, depth - k);
    if (wide > 0)
      multiplyListed<DenseTile, T>(count, {rows.rows, k}, {right, kQueryKeys}, length, {out.rows},
                                   wide, k > 0, fetcher);
    if (padded > wide)
      multiplyListed<NarrowTile, T>(count, {rows.rows, k}, {right + wide, kQueryKeys}, length,
                                    {out.rows, wide}, padded - wide, k > 0, fetcher);
  }
}

/// out[m] += the sum of weights[m][key] * rows[key], where `rows` is [keys][depth].
template <class T>
void addWeightedToBatch(const BatchMatrix<T> &weights, Index count, const T *rows, Index keys,
                        Index depth, const BatchRows<T> &out, const RowFetcher<T> &fetcher) {
  multiplyListed<DenseTile, T>(count, {weights.rows}, {rows, depth}, keys, {out.rows}, depth, true,
                               fetcher);
}

template <class T> class BlockScores {
public:
  BlockScores(const Layout &layout, const Head &head, Index tileRows)
      : depth(roundUp(head.depth, DenseTile::kWidth<T>)),
        valueDepth(roundUp(head.valueDepth, DenseTile::kWidth<T>)), q(tileRows * depth),
        scoring(head.problem), head_(head), mask_(layout, head), keys_(depth * kQueryKeys),
        pairedKeys_(head.depth) {}

  const Index depth, valueDepth; ///< Padded with zeros.
  const Buffer<T> q;             ///< The tile's, which the pass fills.
  RowScoring<T> scoring;
  KeyChunk chunk = {};
  BatchRows<T> qRows;
  BatchMatrix<T> scores, slopes;

  /// Calls `start()`, `add(batch)` for each batch, and `finish()`, for each chunk of listed keys.
  template <class Start, class Add, class Finish>
  void forEachBatch(const InvertedLists &lists, const Start &start, const Add &add,
                    const Finish &finish) {
    lists_ = &lists;
    mask_.startTile(lists.queries);
    for (Index n = 0; n < lists.listedCount(); ++n) {
      const Range keys = lists.keys(n), places = lists.places(n);
      const Index step =
          roundUp(ceilDiv(places.size(), ceilDiv(places.size(), kBatchRows)), DenseTile::kRows);
      for (Index key = keys.begin, end; key < keys.end; key = end) {
        end = lesser(key + kQueryKeys, keys.end);
        if (!startChunk({key, end}))
          continue;
        lookAhead(end < keys.end ? Range{end, keys.end}
                                 : lists.keys(lesser(n + 1, lists.listedCount() - 1)),
                  places.size());
        start();
        for (Index place = places.begin; place < places.end; place += step)
          add(Batch{lists.rows() + place, lesser(step, places.end - place)});
        finish();
      }
    }
  }

  /// The chunk's rows of keys or values as [key][paddedCols], with zeros for hidden ones.
  void packRows(const Matrix &from, Index cols, Index paddedCols, T *to) const {
    pack(from.at(chunk.keys[0], 0), chunk.count, cols, to, paddedCols, paddedCols);
    forEachHidden([&](Index n) { zero(to + n * paddedCols, cols); });
  }

  /// The same as [cols][kQueryKeys].
  void packColumns(const Matrix &from, Index cols, T *to) const {
    pack(from.at(chunk.keys[0], 0).transposed(), cols, chunk.count, to, kQueryKeys,
         roundUp(chunk.count, kLanes<T>));
    forEachHidden([&](Index n) {
      for (Index d = 0; d < cols; ++d)
        to[d * kQueryKeys + n] = 0;
    });
  }

  /// Fills `qRows`, `scores` and `slopes`. Not inlined, as `Scoring` asks.
  __attribute__((noinline)) void compute(const Batch &batch, const RowFetcher<T> &fetcher) {
    qRows.pointInto(q, depth, batch);
    multiply(batch.count, fetcher);
    if (mask_.isAlikeForAll() && scoring.isPlain())
      return scoring.applyPlainly(chunk, mask_.unhidden(), scores.elements, batch.count);
    const KeyChunk own = chunk; // which the compiler can keep in registers
    for (Index m = 0; m < batch.count; ++m) {
      const Index query = lists_->queries.begin + batch.rows[m];
      scoring.apply(own, head_, query, mask_.seenBy(query), scores.elements[m], slopes.elements[m]);
    }
  }

  /// To be called for each row of a batch. It fetches some of the next chunk.
  POPSPARSE_INLINE void fetchAhead() { prefetcher_.step(linesPerRow_); }

  /// For the rows of `q` that follow this batch's.
  RowFetcher<T> nextQueries(const Batch &batch) const {
    return {q, depth, batch.rows + batch.count};
  }

private:
  /// Returns whether any of its keys is unhidden.
  bool startChunk(Range keys) {
    for (Index n = 0; n < keys.size(); ++n)
      positions_[n] = std::int32_t(keys.begin + n);
    chunk = {positions_, nullptr, keys.size()};
    mask_.start(keys);
    if (mask_.unhidden())
      packKeys();
    return mask_.unhidden();
  }

  bool isPaired() const { return chunk.count <= PairedKeys::kMost && depth <= 2 * kLongestSum; }

  void packKeys() {
    if constexpr (std::is_same_v<T, float>)
      if (isPaired()) {
        packRows(head_.keys(), head_.depth, depth, keys_);
        zero<T>(keys_ + chunk.count * depth,
                (PairedKeys::padded(chunk.count) - chunk.count) * depth);
        return pairedKeys_.pack(keys_, chunk.count, depth);
      }
    packColumns(head_.keys(), head_.depth, keys_);
  }

  POPSPARSE_INLINE void multiply(Index rows, const RowFetcher<T> &fetcher) {
    if constexpr (std::is_same_v<T, float>)
      if (isPaired())
        return pairedKeys_.dot(qRows.rows, rows, scores.rows, fetcher);
    dotBatch<T>(qRows, rows, keys_, chunk.count, head_.depth, scores, fetcher);
  }

  void lookAhead(Range keys, Index rows) {
    const Index count = lesser(keys.size(), kQueryKeys);
    prefetcher_.clear();
    prefetcher_.add<T>(head_.values().at(keys.begin, 0), count, head_.valueDepth);
    prefetcher_.add<T>(head_.keys().at(keys.begin, 0), count, head_.depth);
    linesPerRow_ = ceilDiv(prefetcher_.left(), rows);
  }

  template <class F> void forEachHidden(const F &f) const {
    for (std::uint64_t bits = lowBits(chunk.count) & ~mask_.unhidden(); bits; bits &= bits - 1)
      f(__builtin_ctzll(bits));
  }

  const Head &head_;
  const InvertedLists *lists_ = nullptr;
  BlockMask mask_;
  const Buffer<T> keys_;
  PairedKeys pairedKeys_;
  std::int32_t positions_[kQueryKeys];
  Prefetcher prefetcher_;
  Index linesPerRow_ = 0;
};

} // namespace
} // namespace popsparse_py::cpu
