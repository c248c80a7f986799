// What the forward and backward passes share: the scores of a panel of queries against a chunk of
// keys.
#pragma once

#include "chunk_operand.hpp"
#include "diagonals.hpp"
#include "score_program.hpp"

namespace popsparse_py::cpu {
namespace {

/// Multiplies [dim][query] in place.
template <class T> void scalePanel(T *panel, Index dim, Index queries, T scale) {
  for (Index d = 0; d < dim && scale != 1; ++d)
    for (Index lane = 0; lane < queries; lane += kLanes<T>)
      store(panel + d * kPanelStride<T> + lane, load(panel + d * kPanelStride<T> + lane) * scale);
}

/// Packs the queries' rows of a matrix as [dim][query].
template <class W> void packTransposed(const Matrix &from, Index queries, Index dim, W *to) {
  packRight(from.transposed(), dim, queries, to, kPanelStride<W>, roundUp(queries, kStrip<W>));
}

template <class W> class QueryTiledScores {
  using T = SumOf<W>;

public:
  explicit QueryTiledScores(const Head &head)
      : keys(head.keys(), head.dim), values(head.values(), head.valueDim), scoring(head.problem),
        dropout(head.problem), diagonals(head), scores(kChunkKeys * kPanelStride<T>),
        slopes(scoring.hasCap ? kChunkKeys * kStrip<T> : 0), head_(head),
        queries_(wordsFor<W>(head.dim) * kPanelStride<W>),
        bias_(scoring.hasBias ? kChunkKeys * kPanelStride<T> : 0), program_(head) {}

  ChunkOperand<W> keys, values;
  const Scoring<T> scoring;
  const Dropout<T> dropout;
  PanelDiagonals<T, kChunkKeys> diagonals;
  const Buffer<T> scores;
  const Buffer<T> slopes; ///< [key][query] of the latest strip; see `Scoring`.

  void startPanel(Range queries) {
    range_ = queries;
    packTransposed<W>(head_.rows(head_.problem.q, queries.begin), queries.size(), head_.dim,
                      queries_);
    if constexpr (kIsPlain<W>) // pairs would be rounded again, so their products are scaled
      scalePanel<T>(queries_, head_.dim, queries.size(), T(head_.problem.scale));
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
                                Vec<T> (&peaks)[DenseTile::kVectors]) {
    keys.dot(strip, queries_, scores);
    T *const first = scores + strip.lane;
    const bool isPlain = scoring.isPlain() && !program_.exists();
    if (!scoring.isPlain() || (!isPlain && !kIsPlain<W>))
      applyScoring(strip);
    if constexpr (std::is_same_v<T, float>)
      if (program_.exists())
        program_.apply(chunk, strip, range_.begin, scores);
    const T scale = isPlain ? lateScale() : 1;
    strip.forEachKey([&](Index n) {
      T *const row = first + n * kPanelStride<T>;
      const QueryBits bits = chunk.seenBy[n] >> strip.lane;
      if constexpr (!kIsPlain<W>)
        forEachVector<T>([&](int, Index lane) { store(row + lane, load(row + lane) * scale); });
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
  T lateScale() const { return kIsPlain<W> ? 1 : T(head_.problem.scale); }

  /// Not inlined: see `Scoring::apply`.
  __attribute__((noinline)) void applyScoring(const Strip &strip) const {
    const Scoring<T> own = scoring; // which the compiler can keep in registers
    const T scale = lateScale();
    strip.forEachKey([&](Index n) {
      const T *const relative = own.hasRelative ? diagonals.biases(n) : scores;
      forEachVector<T>([&](int, Index lane) {
        const Index query = strip.lane + lane, at = n * kPanelStride<T> + query;
        if constexpr (!kIsPlain<W>)
          store(scores + at, load(scores + at) * scale);
        own.apply(scores + at, relative + query, bias_ + (own.hasBias ? at : 0),
                  slopes + (own.hasCap ? n * kStrip<T> + lane : 0));
      });
    });
  }

  const Head &head_;
  const Buffer<W> queries_;
  const Buffer<T> bias_;
  const ScoreProgram program_;
  Range range_ = {0, 0};
  std::uint32_t queryCodes_[kPanelQueries], keyCodes_[kChunkKeys];
};

} // namespace
} // namespace popsparse_py::cpu
