// The forward pass, query by query. The heads of a GQA group read their keys together.
#pragma once

#include "../../simd/prefetch.hpp"
#include "../../softmax.hpp"
#include "../row_totals.hpp"
#include "scores.hpp"

namespace popsparse_py::cpu {
namespace {

/// A row is one query of one head.
template <class T> class PerQueryForward {
public:
  /// For `heads` heads from `first` on, which share their keys and their group of the layout, and
  /// for `queries` queries at a time.
  PerQueryForward(const Head &first, Index heads, Index queries)
      : first_(first), heads_(heads), rows_(heads * queries), scores_(first, rows_),
        dim_(scores_.dim), valueDim_(scores_.valueDim), q_(rows_ * dim_),
        weights_(rows_ * kQueryKeys), out_(rows_ * valueDim_), recent_(rows_ * valueDim_),
        peaks_(rows_), sums_(rows_), isAlone_(rows_ == 1 && hasWholeVectors(first)) {
    zero<T>(recent_, rows_ * valueDim_);
  }

  void expect(Index key) const { scores_.keys.prefetch(key), scores_.values.prefetch(key); }

  /// Whether the query needs it. Before a backward pass, every query does.
  bool startSecondPass(Index query) const {
    const Attention &problem = first_.problem;
    return problem.gradOut.data ||
           !allFinite<T>(first_.rows(problem.out, query), 1, first_.valueDim);
  }

  void run(Range queries, const KeyList &list) {
    start(queries);
    list.forEachChunk(kQueryKeys, [&](const KeyChunk &chunk) { step(chunk, queries); });
    finish(queries);
  }

  void start(Range queries) {
    forEachRow(queries, [&](Index row, const Head &head, Index query) {
      pack(head.rows(head.problem.q, query), 1, head.dim, q_ + row * dim_, dim_, dim_);
      // Starting from the lowest finite value avoids inf - inf in an empty row.
      peaks_[row] = kLowest<T>, sums_[row] = 0;
    });
    zero<T>(out_, rows_ * valueDim_);
    chunks_ = 0;
  }

  void step(const KeyChunk &chunk, Range queries) {
    if (isAlone_)
      withElements<T>(first_.keys(),
                      [&](const auto *keys) { addAlone(chunk, queries.begin, keys); });
    else
      add(chunk, queries);
    if (++chunks_ % kChunksPerFlush == 0)
      flush();
  }

  void finish(Range queries) {
    flush();
    forEachRow(queries, [&](Index row, const Head &head, Index query) {
      scaleRow(out_, row, RowTotals<T>(head).finish(query, peaks_[row], T(sums_[row])));
      unpack(out_ + row * valueDim_, valueDim_, 1, head.valueDim,
             head.rows(head.problem.out, query));
    });
  }

private:
  static constexpr Index kChunksPerFlush = 32;

  static bool hasWholeVectors(const Head &head) {
    return head.keys().colStride == 1 && head.values().colStride == 1 &&
           head.dim % kLanes<T> == 0 && head.valueDim % kLanes<T> == 0;
  }

  template <class F> POPSPARSE_INLINE void forEachRow(Range queries, const F &f) const {
    forEachQueryOfHeads(first_, heads_, queries, f);
  }

  void scaleRow(T *matrix, Index row, T factor) const {
    for (Index d = row * valueDim_; d < (row + 1) * valueDim_; d += kLanes<T>)
      store(matrix + d, load(matrix + d) * factor);
  }

  /// Adding every chunk straight to a long KV cache's total would round away too much.
  void flush() const {
    for (Index d = 0; d < rows_ * valueDim_; d += kLanes<T>) {
      store(out_ + d, load(out_ + d) + load(recent_ + d));
      store(recent_ + d, Vec<T>{});
    }
  }

  void add(const KeyChunk &chunk, Range queries) {
    scores_.startChunk(chunk);
    Index linesPerRow = 0;
    if (chunk.following > 0) { // a long KV cache comes from memory
      chunk.lookAhead<T>(first_, prefetcher_);
      linesPerRow = ceilDiv(prefetcher_.left(), rows_);
    }
    std::uint64_t seen = 0;
    forEachRow(queries, [&](Index row, const Head &head, Index query) {
      if (head.head == first_.head)
        seen = keysSeen(chunk, query - queries.begin);
      prefetcher_.step(linesPerRow);
      T *const weights = weights_ + row * kQueryKeys;
      scores_.compute(chunk, head, query, q_ + row * dim_, seen, weights);
      weigh(row, weights, roundUp(chunk.count, kLanes<T>));
      scores_.scoring.drop(chunk, head, query, weights);
    });
    addValues(chunk);
  }

  /// `add` for a single row, which would not repay widening its keys first. Fetching the next chunk
  /// is spread over the arithmetic, since a burst of prefetches stalls it.
  template <class Element> void addAlone(const KeyChunk &chunk, Index query, const Element *keys) {
    constexpr Index lanes = kLanes<T>;
    const Matrix valueMatrix = first_.values();
    const Element *const values =
        static_cast<const Element *>(valueMatrix.data) + valueMatrix.offset;
    const Index keyStride = first_.keys().rowStride, padded = roundUp(chunk.count, lanes);
    const auto expect = [&](Index first, const Element *rows, Index stride, Index dim) {
      for (Index n = first; n < lesser(first + lanes, chunk.following); ++n)
        prefetchRow(rows + chunk.keys[chunk.count + n] * stride, dim);
    };
    const Element *keyRows[kQueryKeys], *valueRows[kQueryKeys];
    for (Index n = 0; n < padded; ++n) {
      const Index key = chunk.keys[lesser(n, chunk.count - 1)];
      keyRows[n] = keys + key * keyStride, valueRows[n] = values + key * valueMatrix.rowStride;
    }
    for (Index n = 0; n < padded; n += lanes) {
      expect(n, keys, keyStride, dim_);
      store(weights_ + n, dotEach<T>(q_, ListedRows<Element>{keyRows + n}, dim_));
    }
    scores_.modify(chunk, first_, query, lowBits(chunk.count), weights_);
    weigh(0, weights_, padded);
    scores_.scoring.drop(chunk, first_, query, weights_);
    const Index step = chunk.following > 0 ? lanes : chunk.count;
    for (Index n = 0; n < chunk.count; n += step) {
      expect(n, values, valueMatrix.rowStride, valueDim_);
      addListedRows<T>(weights_ + n, 1, valueRows + n, lesser(step, chunk.count - n), valueDim_,
                       recent_);
    }
  }

  /// One step of the online softmax: the scores become weights relative to the row's peak.
  void weigh(Index row, T *scores, Index length) const {
    const T peak = rowMaximum(scores, length, peaks_[row]);
    if (peak != peaks_[row] && sums_[row] != 0) {
      const T decay = exponential<T>(splat(peaks_[row] - peak))[0];
      scaleRow(out_, row, decay);
      scaleRow(recent_, row, decay);
      sums_[row] *= decay;
    }
    peaks_[row] = peak;
    sums_[row] += exponentiateRow(scores, length, peak);
  }

  void addValues(const KeyChunk &chunk) const {
    if (rows_ == 1)
      return addListedRows<T>(weights_, 1, scores_.valueRows, chunk.count, valueDim_, recent_);
    const Scalars<T> weights = {weights_, kQueryKeys, 1};
    if (scores_.isListed) {
      for (Index d = 0; d < valueDim_; d += DenseTile::kWidth<T>)
        multiplyRows<DenseTile>(rows_, weights, ListedRows<T>{scores_.valueRows, d}, chunk.count,
                                recent_ + d, valueDim_, true);
      return;
    }
    const ChunkRows<T> &values = scores_.values;
    values.forEachRun({0, chunk.count}, [&](Range run) {
      for (Index d = 0; d < valueDim_; d += DenseTile::kWidth<T>)
        multiplyRows<DenseTile>(rows_, Scalars<T>{weights_ + run.begin, kQueryKeys, 1},
                                StridedRows<T>{values(run.begin) + d, values.stride()}, run.size(),
                                recent_ + d, valueDim_, true);
    });
  }

  const Head &first_;
  const Index heads_, rows_;
  PerQueryScores<T> scores_;
  const Index dim_, valueDim_;
  const Buffer<T> q_, weights_, out_, recent_, peaks_;
  const Buffer<double> sums_;
  const bool isAlone_;
  Prefetcher prefetcher_;
  Index chunks_ = 0;
};

} // namespace
} // namespace popsparse_py::cpu
