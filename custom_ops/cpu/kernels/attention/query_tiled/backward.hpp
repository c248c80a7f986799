// The backward pass for a panel of queries. It recomputes the scores of QueryTiledForward.
#pragma once

#include "../grad_sums.hpp"
#include "../row_totals.hpp"
#include "scores.hpp"

namespace popsparse_py::cpu {
namespace {

template <class W> class QueryTiledBackward {
  using T = SumOf<W>;

public:
  QueryTiledBackward(const Head &head, const HeadSums<T> &sums)
      : head_(head), sums_(sums), totals_(head), panel_(head),
        rowStride_(paddedStride<T>(roundUp(greater(head.dim, head.valueDim), kStrip<T>))),
        gradOut_(head.valueDim * kPanelStride<T>),
        gradQ_(greater(head.dim, head.valueDim) * kPanelStride<T>),
        gradScores_(kChunkKeys * kPanelStride<T>), qRows_(kPanelQueries * rowStride_),
        gradOutRows_(kPanelQueries * rowStride_), keySums_(kKeysAtOnce * rowStride_),
        gradOutWords_(head.valueDim * kPanelStride<T>), qRowWords_(kPanelQueries * rowStride_),
        gradOutRowWords_(kPanelQueries * rowStride_), weightWords_(kKeysAtOnce * kPanelStride<T>) {}

  void run(Range queries, const KeyList &list) {
    startPanel(queries);
    list.forEachChunk(kChunkKeys, [&](const KeyChunk &chunk) {
      panel_.startChunk(chunk);
      for (Index lane = 0; lane < queries.size(); lane += kStrip<T>)
        add(chunk, Strip::find<W>(chunk, lane));
      addToKeys(chunk, panel_.scores, gradOutRowWords_.latest(), 1, head_.valueDim, sums_.values);
      addToKeys(chunk, gradScores_, qRowWords_.latest(), T(head_.problem.scale), head_.dim,
                sums_.keys);
      if (sums_.relative.sums)
        panel_.diagonals.addGradsTo(sums_.relative);
    });
    finishPanel(queries);
  }

private:
  using Terms = typename RowTotals<T>::template Terms<Vec<T>>;
  static constexpr Index kKeysAtOnce = 2 * DenseTile::kRows;

  void startPanel(Range queries) {
    const Attention &problem = head_.problem;
    const Index first = queries.begin, count = queries.size();
    const Index dim = head_.dim, valueDim = head_.valueDim;
    firstQuery_ = first;
    panel_.startPanel(queries);
    pack<T>(head_.rows(problem.q, first), count, dim, qRows_, rowStride_, roundUp(dim, kStrip<T>));
    pack<T>(head_.rows(problem.gradOut, first), count, valueDim, gradOutRows_, rowStride_,
            roundUp(valueDim, kStrip<T>));
    packTransposed<T>(inScratch<T>(gradOutRows_, rowStride_), count, valueDim, gradOut_);
    gradOutWords_.right(gradOut_, valueDim, roundUp(count, kStrip<T>), kPanelStride<T>);
    qRowWords_.right(qRows_, count, roundUp(dim, kStrip<T>), rowStride_);
    gradOutRowWords_.right(gradOutRows_, count, roundUp(valueDim, kStrip<T>), rowStride_);

    T *const out = gradQ_;
    packTransposed<T>(head_.rows(problem.out, first), count, valueDim, out);
    for (Index lane = 0; lane < roundUp(count, kStrip<T>); lane += kLanes<T>) {
      Vec<T> mean = {};
      for (Index at = lane; at < valueDim * kPanelStride<T>; at += kPanelStride<T>)
        mean += load(out + at) * load(gradOut_ + at);
      Terms &terms = terms_[lane / kLanes<T>] = Terms{};
      for (int n = 0; n < lesser(kLanes<T>, count - lane); ++n) {
        const auto own = totals_.startBackward(first + lane + n, mean[n]);
        terms.peak[n] = own.peak, terms.toWeight[n] = own.toWeight;
        terms.meanGrad[n] = own.meanGrad, terms.fromLse[n] = own.fromLse;
      }
    }
    zero<T>(gradQ_, dim * kPanelStride<T>);
  }

  /// gradQ_ still lacks the scale, so that the scale's own gradient follows from it.
  void finishPanel(Range queries) const {
    const Attention &problem = head_.problem;
    if (problem.gradScale.data) {
      T dots[kPanelQueries] = {};
      for (Index d = 0; d < head_.dim; ++d)
        for (Index lane = 0; lane < queries.size(); ++lane)
          dots[lane] += qRows_[lane * rowStride_ + d] * gradQ_[d * kPanelStride<T> + lane];
      for (Index lane = 0; lane < queries.size(); ++lane)
        totals_.at(problem.gradScale, queries.begin + lane) = dots[lane];
    }
    scalePanel<T>(gradQ_, head_.dim, queries.size(), T(problem.scale));
    unpack<T>(gradQ_, kPanelStride<T>, head_.dim, queries.size(),
              head_.rows(problem.gradQ, queries.begin).transposed());
  }

  /// Leaves the strip's weights in the panel's scores, and in gradScores_ the gradients of its
  /// scaled products.
  void add(const KeyChunk &chunk, const Strip &strip) {
    Vec<T> unused[DenseTile::kVectors] = {};
    panel_.compute(chunk, strip, unused);
    panel_.values.dot(strip, gradOutWords_.latest(), gradScores_);
    if (panel_.dropout.active)
      differentiate<true>(strip);
    else
      differentiate<false>(strip);
    if (head_.problem.gradBias.data)
      addBiasGrads(chunk, strip);
    undoScoring(strip);
    panel_.keys.addWeighted(strip, gradScores_, gradQ_);

    Index n = 0;
    const auto zeroUpTo = [&](Index end) {
      for (; n < end; ++n) {
        zero(panel_.scores + n * kPanelStride<T> + strip.lane, kStrip<T>);
        zero(gradScores_ + n * kPanelStride<T> + strip.lane, kStrip<T>);
      }
    };
    for (const Range range : strip) {
      zeroUpTo(range.begin);
      n = range.end;
    }
    zeroUpTo(chunk.count);
  }

  template <bool Dropped> void differentiate(const Strip &strip) const {
    T *const scores = panel_.scores + strip.lane, *const grads = gradScores_ + strip.lane;
    const Terms *const terms = terms_ + strip.lane / kLanes<T>;
    strip.forEachKey([&](Index n) {
      T factors[kStrip<T>];
      if constexpr (Dropped)
        panel_.dropoutFactors(strip, n, factors);
      forEachVector<T>([&](int v, Index lane) {
        const Index at = n * kPanelStride<T> + lane;
        terms[v].differentiate(scores + at, grads + at,
                               Dropped ? load(factors + lane) : splat<T>(1));
      });
    });
  }

  void addBiasGrads(const KeyChunk &chunk, const Strip &strip) const {
    strip.forEachKey([&](Index n) {
      for (Index lane = strip.lane; lane < strip.lane + kStrip<T>; ++lane)
        if (chunk.seenBy[n] >> lane & 1)
          addToBias(head_, firstQuery_ + lane, chunk.keys[n],
                    gradScores_[n * kPanelStride<T> + lane]);
    });
  }

  /// From the gradients of the strip's scores to those of its scaled products.
  void undoScoring(const Strip &strip) const {
    const bool needsRelativeGrad = sums_.relative.sums, hasCap = panel_.scoring.hasCap;
    if (needsRelativeGrad || hasCap)
      strip.forEachKey([&](Index n) {
        forEachVector<T>([&](int, Index lane) {
          T *const grad = gradScores_ + n * kPanelStride<T> + strip.lane + lane;
          if (needsRelativeGrad) {
            T *const diagonal = panel_.diagonals.grads(n) + strip.lane + lane;
            store(diagonal, load(diagonal) + load(grad));
          }
          if (hasCap)
            store(grad, load(grad) * load(panel_.slopes + n * kStrip<T> + lane));
        });
      });
  }

  /// totals[key] += factor * the sum of weights[key][query] * rows[query] over its queries.
  void addToKeys(const KeyChunk &chunk, const T *weights, const W *rows, T factor, Index dim,
                 T *totals) {
    for (Index first = 0; first < chunk.count; first += kKeysAtOnce) {
      const Index count = lesser(kKeysAtOnce, chunk.count - first);
      QueryBits seenBy = 0;
      for (Index n = first; n < first + count; ++n)
        seenBy |= chunk.seenBy[n];
      const Range words = {__builtin_ctzll(seenBy) / kElementsOf<W>,
                           wordsFor<W>(64 - __builtin_clzll(seenBy))};
      const W *const left = weightWords_.left(weights + first * kPanelStride<T>, count,
                                              kPanelQueries, kPanelStride<T>);
      for (Index d = 0; d < dim; d += kStrip<T>)
        multiplyRows<DenseTile>(count, Scalars<W>{left + words.begin, kPanelStride<T>, 1},
                                StridedRows<W>{rows + words.begin * rowStride_ + d, rowStride_},
                                words.size(), keySums_ + d, rowStride_, false);
      for (Index n = 0; n < count; ++n)
        addRun(keySums_ + n * rowStride_, factor, totals + chunk.keys[first + n] * dim, dim);
    }
  }

  const Head &head_;
  const HeadSums<T> sums_;
  const RowTotals<T> totals_;
  QueryTiledScores<W> panel_;
  const Index rowStride_;
  const Buffer<T> gradOut_, gradQ_, gradScores_;  // queries in the lanes
  const Buffer<T> qRows_, gradOutRows_, keySums_; // dim in the lanes
  AsWords<W> gradOutWords_, qRowWords_, gradOutRowWords_, weightWords_;
  Index firstQuery_ = 0;
  Terms terms_[kPanelQueries / kLanes<T>];
};

} // namespace
} // namespace popsparse_py::cpu
