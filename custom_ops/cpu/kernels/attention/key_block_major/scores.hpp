// What the forward and backward passes over inverted lists share: the scores of a chunk of
// consecutive keys, which lie in the lanes, against a batch of the queries that list them. Those
// are broadcast from where they lie in the tile, so nothing is copied for each query.
#pragma once

#include "../../simd/prefetch.hpp"
#include "../../simd/register_tile.hpp"
#include "../row_score_mods.hpp"
#include "inverted_lists.hpp"
#include "mask.hpp"
#include "paired_dims.hpp"

namespace popsparse_py::cpu {
namespace {

/// As many sums as hide the latency of a bfloat16 dot product.
constexpr Index kFusedRows = 12;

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

/// A row for each query of the tile, as floats and as words, which may be the same.
template <class W> class TileRows {
public:
  TileRows(Index rows, Index dim)
      : stride(wordsFor<W>(dim)), floats(rows * dim),
        pairs_(kIsPlain<W> ? 0 : rows * stride + kLanes<W>) {}

  const Index stride; ///< Of the words.
  const Buffer<SumOf<W>> floats;

  W *words() const {
    if constexpr (kIsPlain<W>)
      return floats;
    else
      return pairs_;
  }

  void makeWords([[maybe_unused]] Index rows) const {
    if constexpr (!kIsPlain<W>)
      pairUp(&floats[0], 0, 1, 1, 2 * rows * stride, pairs_, 0, 1);
  }

private:
  const Buffer<W> pairs_;
};

/// Prefetches rows of a matrix of the tile, one for each row of a batch, from within a product.
class RowFetcher {
public:
  template <class W>
  RowFetcher(const W *matrix, Index stride, const std::int32_t *rows)
      : matrix_(reinterpret_cast<const char *>(matrix)), bytes_(stride * sizeof(W)), rows_(rows) {}

  POPSPARSE_INLINE void operator()(Range own) const {
    for (Index m = own.begin; m < own.end; ++m)
      prefetchRow(matrix_ + rows_[m] * bytes_, bytes_);
  }

private:
  const char *matrix_;
  Index bytes_;
  const std::int32_t *rows_;
};

/// out[m][key] = rows[m] . columns[key], where `columns` is [dim][kQueryKeys].
template <class W, class T = SumOf<W>>
void dotBatch(const BatchRows<W> &rows, Index count, const W *columns, Index keys, Index dim,
              const BatchMatrix<T> &out, const RowFetcher &fetcher) {
  constexpr Index width = DenseTile::kWidth<T>;
  const Index padded = roundUp(keys, kLanes<T>), wide = padded / width * width;
  const Index words = wordsFor<W>(dim);
  for (Index k = 0; k == 0 || k < words; k += kLongestSum) {
    const W *const right = columns + k * kQueryKeys;
    const Index length = lesser(kLongestSum, words - k);
    if (wide > 0)
      multiplyListed<DenseTile, W>(count, {rows.rows, k}, {right, kQueryKeys}, length, {out.rows},
                                   wide, k > 0, fetcher);
    if (padded > wide)
      multiplyListed<NarrowTile, W>(count, {rows.rows, k}, {right + wide, kQueryKeys}, length,
                                    {out.rows, wide}, padded - wide, k > 0, fetcher);
  }
}

/// out[m] += the sum of weights[m][key] * rows[key], where `rows` is [keys][dim].
template <class W, class T = SumOf<W>>
void addWeightedToBatch(const BatchMatrix<T> &weights, Index count, const W *rows, Index keys,
                        Index dim, const BatchRows<T> &out, const RowFetcher &fetcher) {
  const auto multiply = [&](const BatchMatrix<W> &left) {
    multiplyListed<DenseTile, W>(count, {left.rows}, {rows, dim}, wordsFor<W>(keys), {out.rows},
                                 dim, true, fetcher);
  };
  if constexpr (kIsPlain<W>) {
    multiply(weights);
  } else {
    BatchMatrix<W> pairs;
    for (Index m = 0; m < count; ++m)
      narrowRun(weights.elements[m], keys, pairs.elements[m]);
    multiply(pairs);
  }
}

template <class W> class KeyBlockMajorScores {
  using T = SumOf<W>;

public:
  KeyBlockMajorScores(const Layout &layout, const Head &head, Index tileRows)
      : dim(roundUp(head.dim, DenseTile::kWidth<T>)),
        valueDim(roundUp(head.valueDim, DenseTile::kWidth<T>)), q(tileRows, dim),
        scoring(head.problem), head_(head), mask_(layout, head), keys_(dim * kQueryKeys),
        unhidden_(greater(dim, valueDim) * kQueryKeys), pairedKeys_(head.dim) {}

  const Index dim, valueDim; ///< Padded with zeros.
  const TileRows<W> q;       ///< The pass fills it.
  RowScoring<T> scoring;
  KeyChunk chunk = {};
  BatchRows<W> qRows;
  BatchMatrix<T> scores, slopes;

  /// Calls `start()`, `add(batch)` for each batch, and `finish()`, for each chunk of listed keys.
  template <class Start, class Add, class Finish>
  void forEachBatch(const InvertedLists &lists, const Start &start, const Add &add,
                    const Finish &finish) {
    lists_ = &lists;
    mask_.startTile(lists.queries);
    for (Index n = 0; n < lists.listedCount(); ++n) {
      const Range keys = lists.keys(n), places = lists.places(n);
      const Index step = roundUp(ceilDiv(places.size(), ceilDiv(places.size(), kBatchRows)),
                                 kIsPlain<W> ? DenseTile::kRows : kFusedRows);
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

  /// The chunk's rows of keys or values as [key][paddedCols], with zeros for masked ones.
  void packRows(const Matrix &from, Index cols, Index paddedCols, W *to) const {
    packRight(unhiddenRows(from, cols), chunk.count, cols, to, paddedCols, paddedCols);
  }

  /// The same as [cols][kQueryKeys].
  void packColumns(const Matrix &from, Index cols, W *to) const {
    packRight(unhiddenRows(from, cols).transposed(), cols, chunk.count, to, kQueryKeys,
              roundUp(chunk.count, kLanes<T>));
  }

  /// Fills `qRows`, `scores` and `slopes`. Not inlined: see `Scoring::apply`.
  __attribute__((noinline)) void compute(const Batch &batch, const RowFetcher &fetcher) {
    qRows.pointInto(q.words(), q.stride, batch);
    multiply(batch.count, fetcher);
    if (mask_.isAlikeForAll() && scoring.isPlain())
      return scoring.applyPlainly(chunk, mask_.unhidden(), scores.elements, batch.count);
    const KeyChunk own = chunk; // which the compiler can keep in registers
    for (Index m = 0; m < batch.count; ++m) {
      const Index query = lists_->queries.begin + batch.rows[m];
      scoring.apply(own, head_, query, mask_.seenBy(query), scores.elements[m], slopes.elements[m]);
    }
  }

  /// [word][key], as the right operand of the scores.
  StridedRows<W> keyColumns() const { return {keys_, kQueryKeys}; }

  /// For each row of a batch, a bit for each key that it sees.
  void findSeen(const Batch &batch, std::uint32_t *seen) {
    if (mask_.isAlikeForAll())
      std::fill_n(seen, kBatchRows, mask_.unhidden());
    else
      for (Index m = 0; m < batch.count; ++m)
        seen[m] = mask_.seenBy(lists_->queries.begin + batch.rows[m]);
  }

  /// To be called for all rows of a batch. It fetches some of the next chunk.
  POPSPARSE_INLINE void fetchAhead(Index rows = 1) { prefetcher_.step(rows * linesPerRow_); }

  /// For the rows of `q` that follow this batch's.
  RowFetcher nextQueries(const Batch &batch) const {
    return {q.words(), q.stride, batch.rows + batch.count};
  }

private:
  /// Returns whether any of its keys is unmasked.
  bool startChunk(Range keys) {
    for (Index n = 0; n < keys.size(); ++n)
      positions_[n] = std::int32_t(keys.begin + n);
    chunk = {positions_, nullptr, keys.size()};
    mask_.start(keys);
    if (mask_.unhidden())
      packKeys();
    return mask_.unhidden();
  }

  bool isPaired() const { return chunk.count <= PairedKeys::kMost && dim <= 2 * kLongestSum; }

  void packKeys() {
    if constexpr (std::is_same_v<W, float>)
      if (isPaired()) {
        packRows(head_.keys(), head_.dim, dim, keys_);
        zero<T>(keys_ + chunk.count * dim, (PairedKeys::padded(chunk.count) - chunk.count) * dim);
        return pairedKeys_.pack(keys_, chunk.count, dim);
      }
    packColumns(head_.keys(), head_.dim, keys_);
  }

  POPSPARSE_INLINE void multiply(Index rows, const RowFetcher &fetcher) {
    if constexpr (std::is_same_v<W, float>)
      if (isPaired())
        return pairedKeys_.dot(qRows.rows, rows, scores.rows, fetcher);
    dotBatch<W>(qRows, rows, keys_, chunk.count, head_.dim, scores, fetcher);
  }

  void lookAhead(Range keys, Index rows) {
    const Index count = lesser(keys.size(), kQueryKeys);
    prefetcher_.clear();
    prefetcher_.add<T>(head_.values().at(keys.begin, 0), count, head_.valueDim);
    prefetcher_.add<T>(head_.keys().at(keys.begin, 0), count, head_.dim);
    linesPerRow_ = ceilDiv(prefetcher_.left(), rows);
  }

  Matrix unhiddenRows(const Matrix &from, Index cols) const {
    std::uint64_t hidden = lowBits(chunk.count) & ~mask_.unhidden();
    if (!hidden)
      return from.at(chunk.keys[0], 0);
    pack<T>(from.at(chunk.keys[0], 0), chunk.count, cols, unhidden_, cols);
    for (; hidden; hidden &= hidden - 1)
      zero(unhidden_ + __builtin_ctzll(hidden) * cols, cols);
    return inScratch<T>(unhidden_, cols);
  }

  const Head &head_;
  const InvertedLists *lists_ = nullptr;
  BlockMask mask_;
  const Buffer<W> keys_;
  const Buffer<T> unhidden_;
  PairedKeys pairedKeys_;
  std::int32_t positions_[kQueryKeys];
  Prefetcher prefetcher_;
  Index linesPerRow_ = 0;
};

} // namespace
} // namespace popsparse_py::cpu
