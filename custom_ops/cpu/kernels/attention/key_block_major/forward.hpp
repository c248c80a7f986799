// The forward pass over inverted lists. Each query of the tile keeps its online softmax in memory,
// and nothing is summed across lanes until the end.
#pragma once

#include "scores.hpp"

namespace popsparse_py::cpu {
namespace {

template <class W> class KeyBlockMajorForward {
  using T = SumOf<W>;

public:
  KeyBlockMajorForward(const Layout &layout, const Head &head, Index tileRows)
      : head_(head), block_(layout, head, tileRows), valueDim_(block_.valueDim),
        stride_(roundUp(valueDim_ + kLanes<T>, kCacheLine<T>)), state_((tileRows + 1) * stride_),
        peaks_(tileRows), values_(kQueryKeys * valueDim_), spare_(state_ + tileRows * stride_) {
    zero(spare_, stride_);
  }

  void run(const InvertedLists &lists) {
    const Range queries = lists.queries;
    packLeft(head_.rows(head_.problem.q, queries.begin), queries.size(), head_.dim,
             block_.q.words(), block_.q.stride, block_.q.stride);
    zero<T>(state_, queries.size() * stride_);
    // Starting from the lowest finite value avoids inf - inf in an empty row.
    std::fill_n(&peaks_[0], queries.size(), kLowest<T>);
    block_.forEachBatch(
        lists, [&] { block_.packRows(head_.values(), head_.valueDim, valueDim_, values_); },
        [&](const Batch &batch) { add(batch, queries.begin); }, [] {});
    const RowTotals<T> totals(head_);
    for (Index row = 0; row < queries.size(); ++row) {
      T *const own = state_ + row * stride_;
      scale(own, totals.finish(queries.begin + row, peaks_[row], sumLanes<T>(load(mass(own)))));
    }
    unpack<T>(state_, stride_, queries.size(), head_.valueDim,
              head_.rows(head_.problem.out, queries.begin));
  }

private:
  /// A row's peak moves only when a score passes it by this much, which is rare.
  static constexpr T kSlack = 6;

  // A row of the state is its weighted sum of values, and a vector of sums of weights.
  T *mass(T *row) const { return row + valueDim_; }

  void scale(T *row, T factor) const {
    for (Index d = 0; d <= valueDim_; d += kLanes<T>)
      store(row + d, load(row + d) * factor);
  }

  void add(const Batch &batch, Index firstQuery) {
    if constexpr (!kIsPlain<W>)
      if (block_.chunk.count <= kLanes<T> && block_.scoring.isPlain() &&
          head_.problem.dropout == 0 && block_.q.stride <= kLongestSum)
        return addFused(batch);
    block_.compute(batch, {&state_[0], stride_, batch.rows});
    rows_.pointInto(state_, stride_, batch);
    const KeyChunk chunk = block_.chunk;
    withConstant<kQueryKeys / kLanes<T>>(ceilDiv(chunk.count, kLanes<T>), [&](auto vectors) {
      for (Index m = 0; m < batch.count; ++m) {
        block_.fetchAhead();
        weigh<decltype(vectors)::value>(rows_.rows[m], peaks_[batch.rows[m]],
                                        block_.scores.elements[m]);
      }
    });
    for (Index m = 0; m < batch.count && head_.problem.dropout > 0; ++m)
      block_.scoring.drop(chunk, head_, firstQuery + batch.rows[m], block_.scores.elements[m]);
    addWeightedToBatch<W>(block_.scores, batch.count, values_, chunk.count, valueDim_, rows_,
                          block_.nextQueries(batch));
  }

  /// `add` for one vector of keys, whose scores then never leave the registers. bfloat16 products
  /// are so quick that the passes between them would otherwise take as long.
  void addFused(const Batch &batch) {
    std::uint32_t seen[kBatchRows + 4];
    block_.findSeen(batch, seen);
    std::fill_n(seen + batch.count, 4, 0);
    for (Index done = 0; done < batch.count; done += kFusedRows)
      withConstant<kFusedRows / 4>(ceilDiv(batch.count - done, 4), [&](auto fours) {
        addFused<4 * decltype(fours)::value>({batch.rows + done, batch.count - done}, seen + done);
      });
  }

  /// Rows past the batch's end see no key, and add to the spare row.
  template <int Rows> void addFused(const Batch &batch, const std::uint32_t *seen) {
    const W *queries[Rows];
    T *state[Rows], scores[Rows][kLanes<T>];
    POPSPARSE_UNROLL
    for (int m = 0; m < Rows; ++m) {
      queries[m] = block_.q.words() + batch.rows[m] * block_.q.stride;
      state[m] = m < Rows - 3 || m < batch.count ? state_ + batch.rows[m] * stride_ : spare_;
    }
    multiplyTile<Rows, 1, T>(
        ListedRows<W>{queries}, block_.keyColumns(), wordsFor<W>(head_.dim),
        [&](Index m) __attribute__((always_inline)) { return scores[m]; }, false);
    Vec<T> weights[Rows], highest = {};
    const T scale = T(head_.problem.scale);
    POPSPARSE_UNROLL
    for (int m = 0; m < Rows; ++m) {
      store(scores[m], keepLanes(seen[m], load(scores[m]) * scale, -kInfinity<T>));
      weights[m] = load(scores[m]) - peaks_[batch.rows[m]];
      highest = larger(weights[m], highest);
    }
    if (__builtin_expect(laneMask<T>(highest > kSlack), 0)) {
      POPSPARSE_UNROLL
      for (int m = 0; m < Rows; ++m) {
        T &peak = peaks_[batch.rows[m]];
        if (laneMask<T>(weights[m] > kSlack))
          raisePeak(state[m], peak, largestLane<T>(larger(load(scores[m]), splat(peak))));
        weights[m] = load(scores[m]) - peak;
      }
    }
    alignas(64) W pairs[Rows][kLanes<T> / 2];
    POPSPARSE_UNROLL
    for (int m = 0; m < Rows; m += 2) {
      const Vec<T> first = exponential<T>(weights[m]), second = exponential<T>(weights[m + 1]);
      store(mass(state[m]), load(mass(state[m])) + first);
      store(mass(state[m + 1]), load(mass(state[m + 1])) + second);
      storeWords(pairs[m], pairsAlong(first, second));
    }
    block_.fetchAhead(Rows);
    const Index depth = wordsFor<W>(block_.chunk.count);
    for (int m = 0; m < Rows; m += 4) {
      block_.nextQueries({batch.rows, Rows})({m, m + 4});
      for (Index d = 0; d < valueDim_; d += 4 * kLanes<T>)
        withConstant<2>(
            (valueDim_ - d) / (2 * kLanes<T>), [&](auto twos) __attribute__((always_inline)) {
              multiplyTile<4, 2 * decltype(twos)::value, T>(
                  Scalars<W>{pairs[m], kLanes<T> / 2, 1}, StridedRows<W>{values_ + d, valueDim_},
                  depth, ListedRows<T, T>{state + m, d}, true);
            });
    }
  }

  /// Turns a row's scores into weights relative to its peak.
  template <int Vectors> POPSPARSE_INLINE void weigh(T *row, T &peak, T *scores) const {
    Vec<T> highest = splat(peak);
    for (int v = 0; v < Vectors; ++v)
      highest = larger(load(scores + v * kLanes<T>), highest);
    if (__builtin_expect(laneMask<T>(highest > peak + kSlack), 0))
      raisePeak(row, peak, largestLane<T>(highest));
    const T reference = peak;
    Vec<T> sum = {};
    for (int v = 0; v < Vectors; ++v) {
      const Vec<T> weight = exponential<T>(load(scores + v * kLanes<T>) - reference);
      store(scores + v * kLanes<T>, weight);
      sum += weight;
    }
    store(mass(row), load(mass(row)) + sum);
  }

  __attribute__((noinline)) void raisePeak(T *row, T &peak, T higher) const {
    scale(row, exponential<T>(splat(peak - higher))[0]);
    peak = higher;
  }

  const Head &head_;
  KeyBlockMajorScores<W> block_;
  const Index valueDim_, stride_;
  const Buffer<T> state_, peaks_;
  const Buffer<W> values_;
  T *const spare_; // a row of the state that belongs to no query
  BatchRows<T> rows_;
};

} // namespace
} // namespace popsparse_py::cpu
