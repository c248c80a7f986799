// The forward pass for a panel of queries.
#pragma once

#include "../../simd/prefetch.hpp"
#include "../row_totals.hpp"
#include "scores.hpp"

namespace popsparse_py::cpu {
namespace {

template <class W> class QueryTiledForward {
  using T = SumOf<W>;

public:
  explicit QueryTiledForward(const Head &head)
      : head_(head), selects_(head.problem.indices.data), panel_(head),
        out_(head.valueDim * kPanelStride<T>) {}

  void run(Range queries, const KeyList &list) {
    panel_.startPanel(queries);
    if (!selects_)
      lookAhead(queries, list.end());
    zero<T>(out_, head_.valueDim * kPanelStride<T>);
    // Starting from the lowest finite value avoids inf - inf in an empty row.
    for (Index lane = 0; lane < kPanelQueries; ++lane)
      peaks_[lane] = kLowest<T>, sums_[lane] = 0;
    list.forEachChunk(kChunkKeys, [&](const KeyChunk &chunk) {
      panel_.startChunk(chunk);
      if (selects_) { // then a panel shares few keys with the one before
        chunk.lookAhead<T>(head_, prefetcher_);
        linesPerKey_ =
            ceilDiv(prefetcher_.left(), chunk.count * ceilDiv(queries.size(), kStrip<T>));
      }
      for (Index lane = 0; lane < queries.size(); lane += kStrip<T>) {
        const Strip strip = Strip::find<W>(chunk, lane);
        if (strip.count > 0)
          add(chunk, strip);
      }
    });
    const RowTotals<T> totals(head_);
    T factors[kPanelQueries] = {};
    for (Index lane = 0; lane < queries.size(); ++lane)
      factors[lane] = totals.finish(queries.begin + lane, peaks_[lane], sums_[lane]);
    for (Index lane = 0; lane < queries.size(); lane += kLanes<T>)
      scaleOutput(lane, load(factors + lane));
    unpack<T>(out_, kPanelStride<T>, head_.valueDim, queries.size(),
              head_.rows(head_.problem.out, queries.begin).transposed());
  }

private:
  /// This panel's output, the next one's queries, and the keys that it most likely adds.
  void lookAhead(Range queries, Index nextKey) {
    const Attention &problem = head_.problem;
    const Index nextKeys = lesser(kPanelQueries, problem.k.size[2] - nextKey);
    const Index nextQueries = lesser(kPanelQueries, problem.q.size[2] - queries.end);
    prefetcher_.clear();
    prefetcher_.add<T>(head_.values().at(nextKey, 0), nextKeys, head_.valueDim);
    prefetcher_.add<T>(head_.keys().at(nextKey, 0), nextKeys, head_.dim);
    prefetcher_.add<T>(head_.rows(problem.q, queries.end), nextQueries, head_.dim);
    prefetcher_.add<T>(head_.rows(problem.out, queries.begin), queries.size(), head_.valueDim);
  }

  void scaleOutput(Index lane, Vec<T> factor) const {
    T *out = out_ + lane;
    for (Index d = head_.valueDim; d > 0; --d, out += kPanelStride<T>)
      store(out, load(out) * factor);
  }

  void add(const KeyChunk &chunk, const Strip &strip) {
    T *const oldPeaks = peaks_ + strip.lane, *const oldSums = sums_ + strip.lane;
    T *const scores = panel_.scores + strip.lane;
    Vec<T> peaks[DenseTile::kVectors], sums[DenseTile::kVectors] = {};
    forEachVector<T>([&](int v, Index lane) { peaks[v] = load(oldPeaks + lane); });
    panel_.compute(chunk, strip, peaks);
    strip.forEachKey([&](Index n) {
      prefetcher_.step(linesPerKey_);
      forEachVector<T>([&](int v, Index lane) {
        T *const score = scores + n * kPanelStride<T> + lane;
        const Vec<T> weight = exponential<T>(load(score) - peaks[v]);
        sums[v] += weight;
        store(score, weight);
      });
    });
    forEachVector<T>([&](int v, Index lane) {
      const Vec<T> decay = exponential<T>(load(oldPeaks + lane) - peaks[v]);
      store(oldPeaks + lane, peaks[v]);
      store(oldSums + lane, load(oldSums + lane) * decay + sums[v]);
      scaleOutput(strip.lane + lane, decay);
    });
    if (panel_.dropout.active)
      strip.forEachKey([&](Index n) {
        T factors[kStrip<T>], *const row = scores + n * kPanelStride<T>;
        panel_.dropoutFactors(strip, n, factors);
        forEachVector<T>(
            [&](int, Index lane) { store(row + lane, load(row + lane) * load(factors + lane)); });
      });
    panel_.values.addWeighted(strip, panel_.scores, out_);
  }

  const Head &head_;
  const bool selects_;
  QueryTiledScores<W> panel_;
  const Buffer<T> out_;
  Prefetcher prefetcher_;
  Index linesPerKey_ = 1;
  T peaks_[kPanelQueries], sums_[kPanelQueries];
};

} // namespace
} // namespace popsparse_py::cpu
