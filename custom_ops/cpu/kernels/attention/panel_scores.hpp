// What the forward and backward passes share: the scores of a panel of queries against a chunk of
// keys. Queries lie in the vector lanes, so every matrix here is [key or depth][query], and softmax
// needs no sum across lanes. A strip is as many queries as one register tile is wide.
#pragma once

#include "../register_tile.hpp"
#include "chunk_rows.hpp"
#include "panel_diagonals.hpp"

namespace popsparse_py::cpu {
namespace {

template <class T> constexpr Index kStrip = DenseTile::kWidth<T>;
template <class T> constexpr Index kPanelStride = paddedStride<T>(kPanelQueries);
constexpr Index kChunkKeys = 192;

/// Calls `f(lane)` for the first lane of each vector of a strip.
template <class T, class F> POPSPARSE_INLINE void forEachVector(const F &f) {
  POPSPARSE_UNROLL
  for (int v = 0; v < DenseTile::kVectors; ++v)
    f(v, v * kLanes<T>);
}

/// The keys of a chunk that one strip sees, as ranges of positions in the chunk.
struct Strip {
  template <class T> static Strip find(const KeyChunk &chunk, Index lane) {
    constexpr Index shortestGap = 4; // computing and masking a shorter one is cheaper
    Strip strip;
    strip.lane = lane;
    const QueryBits own = lowBits(kStrip<T>) << lane;
    for (Index n = 0; n < chunk.count;) {
      while (n < chunk.count && !(chunk.seenBy[n] & own))
        ++n;
      const Index first = n;
      for (const QueryBits *bits = chunk.seenBy + n; n + 8 <= chunk.count; n += 8, bits += 8)
        if (!(own & bits[0] & bits[1] & bits[2] & bits[3] & bits[4] & bits[5] & bits[6] & bits[7]))
          break;
      while (n < chunk.count && chunk.seenBy[n] & own)
        ++n;
      if (first == n)
        break;
      if (strip.count > 0 && first - strip.ranges[strip.count - 1].end < shortestGap)
        strip.ranges[strip.count - 1].end = n;
      else
        strip.ranges[strip.count++] = {first, n};
    }
    return strip;
  }

  const Range *begin() const { return ranges; }
  const Range *end() const { return ranges + count; }

  template <class F> POPSPARSE_INLINE void forEachKey(const F &f) const {
    for (const Range range : *this)
      for (Index n = range.begin; n < range.end; ++n)
        f(n);
  }

  Index lane, count = 0;
  Range ranges[kChunkKeys / 4 + 1];
};

/// Multiplies [depth][query] in place.
template <class T> void scalePanel(T *panel, Index depth, Index queries, T scale) {
  for (Index d = 0; d < depth && scale != 1; ++d)
    for (Index lane = 0; lane < queries; lane += kLanes<T>)
      store(panel + d * kPanelStride<T> + lane, load(panel + d * kPanelStride<T> + lane) * scale);
}

/// Packs the queries' rows of a matrix as [depth][query].
template <class T> void packTransposed(const Matrix &from, Index queries, Index depth, T *to) {
  pack(from.transposed(), depth, queries, to, kPanelStride<T>, roundUp(queries, kStrip<T>));
}

/// out[key][query] = rows[key] . columns[query], for the strip's keys.
template <class T>
void dotKeys(const Strip &strip, const ChunkRows<T> &rows, Index depth, const T *columns, T *out) {
  for (const Range range : strip)
    rows.forEachRun(range, [&](Range run) {
      for (Index k = 0; k == 0 || k < depth; k += kLongestSum)
        multiplyRows<DenseTile>(
            run.size(), Scalars<T>{rows(run.begin) + k, rows.stride(), 1},
            StridedRows<T>{columns + k * kPanelStride<T> + strip.lane, kPanelStride<T>},
            lesser(kLongestSum, depth - k), out + run.begin * kPanelStride<T> + strip.lane,
            kPanelStride<T>, k > 0);
    });
}

/// out[d][query] += the sum of rows[key][d] * weights[key][query] over the strip's keys.
template <class T>
void addWeightedRows(const Strip &strip, const ChunkRows<T> &rows, Index depth, const T *weights,
                     T *out) {
  for (const Range range : strip)
    rows.forEachRun(range, [&](Range run) {
      multiplyRows<DenseTile>(
          depth, Scalars<T>{rows(run.begin), 1, rows.stride()},
          StridedRows<T>{weights + run.begin * kPanelStride<T> + strip.lane, kPanelStride<T>},
          run.size(), out + strip.lane, kPanelStride<T>, true);
    });
}

template <class T> class PanelScores {
public:
  explicit PanelScores(const Head &head)
      : keys(head.keys(), head.depth, head.depth, kChunkKeys),
        values(head.values(), head.valueDepth, head.valueDepth, kChunkKeys), scoring(head.problem),
        dropout(head.problem), diagonals(head), scores(kChunkKeys * kPanelStride<T>),
        slopes(scoring.hasCap ? kChunkKeys * kStrip<T> : 0), head_(head),
        queries_(head.depth * kPanelStride<T>),
        bias_(scoring.hasBias ? kChunkKeys * kPanelStride<T> : 0) {}

  ChunkRows<T> keys, values;
  const Scoring<T> scoring;
  const Dropout<T> dropout;
  PanelDiagonals<T, kChunkKeys> diagonals;
  const Buffer<T> scores;
  const Buffer<T> slopes; ///< [key][query] of the latest strip; see `Scoring`.

  void startPanel(Range queries) {
    range_ = queries;
    packTransposed<T>(head_.rows(head_.problem.q, queries.begin), queries.size(), head_.depth,
                      queries_);
    scalePanel<T>(queries_, head_.depth, queries.size(), T(head_.problem.scale));
    for (Index lane = 0; lane < kPanelQueries && dropout.active; ++lane)
      queryCodes_[lane] = dropout.queryCode(head_, queries.begin + lane);
  }

  void startChunk(const KeyChunk &chunk) {
    keys.start(chunk);
    values.start(chunk);
    if (scoring.hasRelative)
      diagonals.start(chunk, range_.begin);
    if (scoring.hasBias)
      chunk.packRows<T>(head_.rows(head_.problem.bias, range_.begin).transposed(), range_.size(),
                        bias_, kPanelStride<T>, roundUp(range_.size(), kStrip<T>));
    for (Index n = 0; n < chunk.count && dropout.active; ++n)
      keyCodes_[n] = dropout.keyCode(chunk.keys[n]);
  }

  /// Fills the strip's part of `scores`, with -inf where masked, and raises `peaks` to cover it.
  POPSPARSE_INLINE void compute(const KeyChunk &chunk, const Strip &strip,
                                Vec<T> (&peaks)[DenseTile::kVectors]) const {
    dotKeys<T>(strip, keys, head_.depth, queries_, scores);
    T *const first = scores + strip.lane;
    if (!scoring.isPlain())
      applyScoring(strip);
    strip.forEachKey([&](Index n) {
      T *const row = first + n * kPanelStride<T>;
      const QueryBits bits = chunk.seenBy[n] >> strip.lane;
      if (~bits & lowBits(kStrip<T>))
        forEachVector<T>([&](int, Index lane) {
          store(row + lane, keepLanes(bits >> lane, load(row + lane), -kInfinity<T>));
        });
      forEachVector<T>([&](int v, Index lane) { peaks[v] = larger(load(row + lane), peaks[v]); });
    });
  }

  /// The dropout factors of a strip for the chunk's n-th key.
  POPSPARSE_INLINE void dropoutFactors(const Strip &strip, Index n, T (&factors)[kStrip<T>]) const {
    for (Index lane = 0; lane < kStrip<T>; ++lane)
      factors[lane] = dropout.factor(queryCodes_[strip.lane + lane], keyCodes_[n]);
  }

private:
  /// Not inlined, as `Scoring` asks.
  __attribute__((noinline)) void applyScoring(const Strip &strip) const {
    const Scoring<T> own = scoring; // which the compiler can keep in registers
    strip.forEachKey([&](Index n) {
      const T *const relative = own.hasRelative ? diagonals.biases(n) : scores;
      forEachVector<T>([&](int, Index lane) {
        const Index query = strip.lane + lane, at = n * kPanelStride<T> + query;
        own.apply(scores + at, relative + query, bias_ + (own.hasBias ? at : 0),
                  slopes + (own.hasCap ? n * kStrip<T> + lane : 0));
      });
    });
  }

  const Head &head_;
  const Buffer<T> queries_, bias_;
  Range range_ = {0, 0};
  std::uint32_t queryCodes_[kPanelQueries], keyCodes_[kChunkKeys];
};

} // namespace
} // namespace popsparse_py::cpu
