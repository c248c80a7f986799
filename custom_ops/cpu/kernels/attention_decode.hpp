// The forward pass for a few queries, which would leave most lanes idle: here the vectors run along
// the depth and the keys, and the heads that share keys read them together.
#pragma once

#include "attention_head.hpp"
#include "attention_rows.hpp"
#include "prefetch.hpp"
#include "softmax.hpp"

namespace popsparse_py::cpu {
namespace {

constexpr Index kFewQueries = 8;

/// A row is one query of one head.
template <class T> class FewQueries {
public:
  /// `heads` share their keys and their group of the layout.
  FewQueries(const Attention &problem, Index batch, Range heads)
      : problem_(problem), first_(problem, batch, heads.begin), dropout_(problem),
        queries_(problem.q.size[2]), rows_(heads.size() * queries_),
        depth_(roundUp(first_.depth, kLanes<T>)),
        valueDepth_(roundUp(first_.valueDepth, DenseTile::kWidth<T>)), q_(rows_ * depth_),
        weights_(rows_ * kKeys), out_(rows_ * valueDepth_), recent_(rows_ * valueDepth_),
        statistics_(rows_ * 2), sums_(rows_), keys_(first_.keys(), first_.depth, depth_, kKeys),
        values_(first_.values(), first_.valueDepth, valueDepth_, kKeys) {}

  void run(const Layout &layout) {
    for (Index row = 0; row < rows_; row += queries_)
      pack(headOf(row).rows(problem_.q, 0), queries_, first_.depth, q_ + row * depth_, depth_,
           depth_);
    for (Index row = 0; row < rows_; ++row)
      peak(row) = kLowest<T>, sums_[row] = 0;
    zero<T>(out_, rows_ * valueDepth_);
    zero<T>(recent_, rows_ * valueDepth_);

    const QueryPanels panels(layout, first_.head);
    KeyList list(layout, problem_, panels, {0, 1});
    list.collect(first_.batch, 0);
    Index chunks = 0;
    list.forEachChunk(kKeys, [&](const KeyChunk &chunk) {
      add(chunk, list.end());
      if (++chunks % kChunksPerFlush == 0)
        flush();
    });
    flush();

    for (Index row = 0; row < rows_; ++row) {
      inverseSum(row) = reciprocalOrZero(T(sums_[row]));
      scaleOutput(row, inverseSum(row));
    }
    for (Index row = 0; row < rows_; row += queries_) {
      const Head head = headOf(row);
      unpack(out_ + row * valueDepth_, valueDepth_, queries_, head.valueDepth,
             head.rows(problem_.out, 0));
      unpack(statistics_ + row * 2, 2, queries_, 2, head.rows(problem_.statistics, 0));
    }
  }

private:
  static constexpr Index kKeys = 32, kChunksPerFlush = 32;

  Head headOf(Index row) const { return {problem_, first_.batch, first_.head + row / queries_}; }
  T &peak(Index row) const { return statistics_[2 * row]; }
  T &inverseSum(Index row) const { return statistics_[2 * row + 1]; }

  void scaleOutput(Index row, T factor) const {
    for (Index d = row * valueDepth_; d < (row + 1) * valueDepth_; d += kLanes<T>) {
      store(out_ + d, load(out_ + d) * factor);
      store(recent_ + d, load(recent_ + d) * factor);
    }
  }

  /// Adding every chunk straight to a long cache's total would round away too much.
  void flush() const {
    for (Index d = 0; d < rows_ * valueDepth_; d += kLanes<T>) {
      store(out_ + d, load(out_ + d) + load(recent_ + d));
      store(recent_ + d, Vec<T>{});
    }
  }

  void add(const KeyChunk &chunk, Index endKey) {
    keys_.start(chunk);
    values_.start(chunk);
    for (Index n = 0; n < kKeys; ++n)
      keyRows_[n] = keys_(lesser(n, chunk.count - 1));
    // A long cache comes from memory, so the keys that most likely follow are fetched meanwhile.
    const Index next = chunk.keys[chunk.count - 1] + 1, ahead = lesser(kKeys, endKey - next);
    prefetcher_.clear();
    prefetcher_.add<T>(first_.values().at(next, 0), ahead, first_.valueDepth);
    prefetcher_.add<T>(first_.keys().at(next, 0), ahead, first_.depth);
    const Index linesPerRow = ceilDiv(prefetcher_.left(), rows_);
    for (Index query = 0; query < queries_; ++query) {
      std::uint64_t seen = 0;
      for (Index n = 0; n < chunk.count; ++n)
        seen |= (chunk.seenBy[n] >> query & 1) << n;
      for (Index row = query; row < rows_; row += queries_) {
        for (Index line = 0; line < linesPerRow; ++line)
          prefetcher_.step();
        weigh(chunk, row, query, seen);
      }
    }
    values_.forEachRun({0, chunk.count}, [&](Range run) {
      for (Index d = 0; d < valueDepth_; d += DenseTile::kWidth<T>)
        multiplyRows<DenseTile>(rows_, Scalars<T>{weights_ + run.begin, kKeys, 1},
                                StridedRows<T>{values_(run.begin) + d, values_.stride()},
                                run.size(), recent_ + d, valueDepth_, true);
    });
  }

  void weigh(const KeyChunk &chunk, Index row, Index query, std::uint64_t seen) const {
    T *const weights = weights_ + row * kKeys;
    const Index length = roundUp(chunk.count, kLanes<T>);
    T bias[kKeys] = {};
    if (problem_.bias.data)
      chunk.packRows<T>(headOf(row).rows(problem_.bias, query).transposed(), 1, bias, 1);
    for (Index n = 0; n < length; n += kLanes<T>) {
      const Vec<T> dots =
          dotEach<T>(q_ + row * depth_, [&](int lane) { return keyRows_[n + lane]; }, depth_);
      store(weights + n,
            keepLanes(seen >> n, dots * T(problem_.scale) + load(bias + n), -kInfinity<T>));
    }
    const T highest = rowMaximum(weights, length, peak(row));
    if (highest != peak(row)) {
      const T decay = exponential<T>(splat(peak(row) - highest))[0];
      scaleOutput(row, decay);
      sums_[row] *= decay;
      peak(row) = highest;
    }
    sums_[row] += exponentiateRow(weights, length, highest);
    if (dropout_.active) {
      const std::uint32_t code = dropout_.queryCode(headOf(row), query);
      for (Index n = 0; n < chunk.count; ++n)
        weights[n] *= dropout_.factor(code, dropout_.keyCode(chunk.keys[n]));
    }
  }

  const Attention &problem_;
  const Head first_;
  const Dropout<T> dropout_;
  const Index queries_, rows_, depth_, valueDepth_;
  const Buffer<T> q_, weights_, out_, recent_, statistics_;
  const Buffer<double> sums_;
  ChunkRows<T> keys_, values_;
  const T *keyRows_[kKeys]; // the last one is repeated to fill a vector
  Prefetcher prefetcher_;
};

template <class T>
void attendFewQueries(const Layout &layout, const Attention &problem, int threads) {
  const Index heads = problem.q.size[1];
  const Index sharing = layout.groups > 1 ? 1 : heads / problem.k.size[1];
  const Index teams = problem.q.size[0] * heads / sharing;
  const Index step = ceilDiv(sharing, ceilDiv(threads, teams)), parts = ceilDiv(sharing, step);
  parallelFor(teams * parts, threads, [&](Index task) {
    const Index first = task / parts * sharing;
    const Range own = piece(task % parts, step, sharing);
    FewQueries<T>(problem, first / heads, {first % heads + own.begin, first % heads + own.end})
        .run(layout);
  });
}

} // namespace
} // namespace popsparse_py::cpu
