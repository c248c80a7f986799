// The gradients of fused attention. The weights are computed again from the saved row statistics.
#pragma once

#include "attention_scores.hpp"

namespace popsparse_py::cpu {
namespace {

/// Contiguous [keys][depth] sums for the gradients of one head's keys and values.
template <class T> struct KeyGradients {
  T *keys, *values;
};

template <class T> POPSPARSE_INLINE void addRun(const T *from, T *to, Index count) {
  Index n = 0;
  for (; n + kLanes<T> <= count; n += kLanes<T>)
    store(to + n, load(to + n) + load(from + n));
  for (; n < count; ++n)
    to[n] += from[n];
}

template <class T> class BackwardPass {
public:
  BackwardPass(const Head &head, KeyGradients<T> totals)
      : head_(head), totals_(totals), panel_(head),
        rowStride_(paddedStride<T>(roundUp(greater(head.depth, head.valueDepth), kStrip<T>))),
        gradOut_(head.valueDepth * kPanelStride<T>),
        gradQ_(greater(head.depth, head.valueDepth) * kPanelStride<T>),
        gradScores_(kChunkKeys * kPanelStride<T>), qRows_(kPanelQueries * rowStride_),
        gradOutRows_(kPanelQueries * rowStride_), keySums_(kKeysAtOnce * rowStride_) {}

  void run(Range queries, const KeyList &list) {
    startPanel(queries);
    list.forEachChunk(kChunkKeys, [&](const KeyChunk &chunk) {
      panel_.startChunk(chunk);
      for (Index lane = 0; lane < queries.size(); lane += kStrip<T>)
        add(chunk, Strip::find<T>(chunk, lane));
      addToKeys(chunk, panel_.scores, gradOutRows_, head_.valueDepth, totals_.values);
      addToKeys(chunk, gradScores_, qRows_, head_.depth, totals_.keys);
    });
    unpack<T>(gradQ_, kPanelStride<T>, head_.depth, queries.size(),
              head_.rows(head_.problem.gradQ, queries.begin).transposed());
  }

private:
  enum { kPeak, kScale };
  static constexpr Index kKeysAtOnce = 2 * DenseTile::kRows;

  void startPanel(Range queries) {
    const Attention &problem = head_.problem;
    const Index first = queries.begin, count = queries.size();
    const Index depth = head_.depth, valueDepth = head_.valueDepth;
    panel_.startPanel(queries);
    pack<T>(head_.rows(problem.q, first), count, depth, qRows_, rowStride_,
            roundUp(depth, kStrip<T>));
    pack<T>(head_.rows(problem.gradOut, first), count, valueDepth, gradOutRows_, rowStride_,
            roundUp(valueDepth, kStrip<T>));
    packTransposed<T>(Matrix{gradOutRows_, kDType<T>, 0, rowStride_, 1}, count, valueDepth, 1,
                      gradOut_);
    pack<T>(head_.rows(problem.statistics, first).transposed(), 2, count, statistics_[0],
            kPanelQueries, kPanelQueries);

    // The weighted mean of the weights' gradients, which softmax subtracts, is out . gradOut.
    T *const out = gradQ_;
    packTransposed<T>(head_.rows(problem.out, first), count, valueDepth, 1, out);
    for (Index lane = 0; lane < roundUp(count, kStrip<T>); lane += kLanes<T>) {
      Vec<T> mean = {};
      for (Index at = lane; at < valueDepth * kPanelStride<T>; at += kPanelStride<T>)
        mean += load(out + at) * load(gradOut_ + at);
      store(means_ + lane, mean);
    }
    zero<T>(gradQ_, depth * kPanelStride<T>);
  }

  /// Leaves the strip's weights in the panel's scores, and the gradients of q . k in gradScores_.
  void add(const KeyChunk &chunk, const Strip &strip) {
    Vec<T> unused[DenseTile::kVectors] = {};
    panel_.compute(chunk, strip, unused);
    dotKeys<T>(strip, panel_.values, head_.valueDepth, gradOut_, gradScores_);
    if (panel_.dropout.active)
      differentiate<true>(strip);
    else
      differentiate<false>(strip);
    addWeightedRows<T>(strip, panel_.keys, head_.depth, gradScores_, gradQ_);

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
    const T scale = T(head_.problem.scale);
    strip.forEachKey([&](Index n) {
      T factors[kStrip<T>];
      if constexpr (Dropped)
        panel_.dropoutFactors(strip, n, factors);
      forEachVector<T>([&](int, Index lane) {
        const Index at = n * kPanelStride<T> + lane, query = strip.lane + lane;
        const Vec<T> weight = exponential<T>(load(scores + at) - load(statistics_[kPeak] + query)) *
                              load(statistics_[kScale] + query);
        const Vec<T> factor = Dropped ? load(factors + lane) : splat<T>(1);
        store(scores + at, weight * factor);
        store(grads + at, weight * scale * (load(grads + at) * factor - load(means_ + query)));
      });
    });
  }

  /// totals[key] += the sum of weights[key][query] * rows[query] over the queries that see it.
  void addToKeys(const KeyChunk &chunk, const T *weights, const T *rows, Index depth,
                 T *totals) const {
    for (Index first = 0; first < chunk.count; first += kKeysAtOnce) {
      const Index count = lesser(kKeysAtOnce, chunk.count - first);
      QueryBits seenBy = 0;
      for (Index n = first; n < first + count; ++n)
        seenBy |= chunk.seenBy[n];
      const Range queries = {__builtin_ctzll(seenBy), 64 - __builtin_clzll(seenBy)};
      for (Index d = 0; d < depth; d += kStrip<T>)
        multiplyRows<DenseTile>(
            count,
            Scalars<T>{weights + first * kPanelStride<T> + queries.begin, kPanelStride<T>, 1},
            StridedRows<T>{rows + queries.begin * rowStride_ + d, rowStride_}, queries.size(),
            keySums_ + d, rowStride_, false);
      for (Index n = 0; n < count; ++n)
        addRun(keySums_ + n * rowStride_, totals + chunk.keys[first + n] * depth, depth);
    }
  }

  const Head &head_;
  const KeyGradients<T> totals_;
  PanelScores<T> panel_;
  const Index rowStride_;
  const Buffer<T> gradOut_, gradQ_, gradScores_;  // queries in the lanes
  const Buffer<T> qRows_, gradOutRows_, keySums_; // depth in the lanes
  T statistics_[2][kPanelQueries], means_[kPanelQueries];
};

/// One unit is a sample's key head with all the query heads that read it. When there are too few
/// to occupy the threads, each is cut into parts with sums of their own, added in a fixed order.
template <class T> class BackwardSchedule {
public:
  BackwardSchedule(const Layout &layout, const Attention &problem)
      : layout_(layout), problem_(problem), keyHeads_(problem.k.size[1]),
        units_(problem.k.size[0] * keyHeads_), keySize_(layout.cols * problem.k.size[3]),
        valueSize_(layout.cols * problem.v.size[3]) {}

  void run(int threads) const {
    const Index size = keySize_ + valueSize_, parts = partsFor(threads);
    const bool inPlace = problem_.gradK.dtype == kDType<T>;
    if (parts == 1)
      return parallelFor(units_, threads, [&](Index unit) {
        const Buffer<T> sums(inPlace ? 0 : size);
        accumulate(unit, 0, 1, inPlace ? results(unit) : KeyGradients<T>{sums, sums + keySize_});
        if (!inPlace)
          finish(unit, sums);
      });
    const Buffer<T> sums(units_ * parts * size);
    parallelFor(units_ * parts, threads, [&](Index n) {
      accumulate(n / parts, n % parts, parts, {sums + n * size, sums + n * size + keySize_});
    });
    parallelFor(units_, threads, [&](Index unit) {
      T *const total = sums + unit * parts * size;
      for (Index part = 1; part < parts; ++part)
        addRun(total + part * size, total, size);
      finish(unit, total);
    });
  }

private:
  static constexpr Index kPartSumBytes = 256 << 20;

  Index partsFor(int threads) const {
    const Index bytes = greater(1, units_ * (keySize_ + valueSize_) * sizeof(T));
    const Index most = lesser(greater(units_ < threads ? 2 : 1, kPartSumBytes / bytes),
                              ceilDiv(layout_.rows, kPanelQueries));
    Index parts = 1;
    while (parts < most && 10 * units_ * parts < 9 * roundUp(units_ * parts, threads))
      ++parts;
    return parts;
  }

  KeyGradients<T> results(Index unit) const {
    return {static_cast<T *>(problem_.gradK.data) + unit * keySize_,
            static_cast<T *>(problem_.gradV.data) + unit * valueSize_};
  }

  void accumulate(Index unit, Index part, Index parts, KeyGradients<T> totals) const {
    if (keySize_ > 0)
      zero(totals.keys, keySize_);
    if (valueSize_ > 0)
      zero(totals.values, valueSize_);
    const Index sharing = problem_.q.size[1] / keyHeads_;
    for (Index n = 0; n < sharing; ++n) {
      const Head head(problem_, unit / keyHeads_, unit % keyHeads_ * sharing + n);
      const QueryPanels panels(layout_, head.head);
      const Range share = panels.share(part, parts);
      KeyList list(layout_, problem_, panels, share);
      BackwardPass<T> pass(head, totals);
      for (Index panel = share.begin; panel < share.end; ++panel) {
        list.collect(head.batch, panel);
        pass.run(panels.queries(panel), list);
      }
    }
  }

  void finish(Index unit, const T *sums) const {
    for (const Tensor *grad : {&problem_.gradK, &problem_.gradV}) {
      const Index depth = grad->size[3];
      unpack(sums, depth, layout_.cols, depth, matrixOf(*grad, unit / keyHeads_, unit % keyHeads_));
      sums += layout_.cols * depth;
    }
  }

  const Layout &layout_;
  const Attention &problem_;
  const Index keyHeads_, units_, keySize_, valueSize_;
};

/// The gradients of the keys and values must be contiguous.
template <class T>
void attentionBackward(const Layout &layout, const Attention &problem, int threads) {
  BackwardSchedule<T>(layout, problem).run(attentionThreads(layout, problem, threads));
}

} // namespace
} // namespace popsparse_py::cpu
