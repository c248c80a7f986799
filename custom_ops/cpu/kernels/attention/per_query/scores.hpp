// The scores of one query against a chunk of keys. This serves where a panel would leave most lanes
// idle: for a few queries, and for scattered layouts. Vectors run along the head dimension, then
// the keys.
#pragma once

#include "../../simd/register_tile.hpp"
#include "../chunk_rows.hpp"
#include "../row_score_mods.hpp"

namespace popsparse_py::cpu {
namespace {

/// out[d] += the sum of weights[k * stride] * rows[k][d] over `count` rows.
template <class T, class Element>
POPSPARSE_INLINE void addListedRows(const T *weights, Index stride, const Element *const *rows,
                                    Index count, Index dim, T *out) {
  Index d = 0;
  for (Index vectors; (vectors = lesser((dim - d) / kLanes<T>, RowTile::kVectors)) > 0;
       d += vectors * kLanes<T>)
    withConstant<RowTile::kVectors>(vectors, [&](auto constant) __attribute__((always_inline)) {
      multiplyTile<1, decltype(constant)::value>(
          Scalars<T>{weights, 0, stride}, ListedRows<Element>{rows, d}, count, out + d, 0, true);
    });
  for (; d < dim; ++d)
    for (Index k = 0; k < count; ++k)
      out[d] += weights[k * stride] * loadOne<T>(rows[k] + d);
}

/// A bit for each key of the chunk that the query in this lane sees.
inline std::uint64_t keysSeen(const KeyChunk &chunk, Index lane) {
  std::uint64_t seen = 0;
  for (Index n = 0; n < chunk.count; ++n)
    seen |= (chunk.seenBy[n] >> lane & 1) << n;
  return seen;
}

/// Calls `f(row, head, query)` for `heads` heads from `first` on at the first query, and so on.
template <class F>
POPSPARSE_INLINE void forEachQueryOfHeads(const Head &first, Index heads, Range queries,
                                          const F &f) {
  for (Index query = queries.begin, row = 0; query < queries.end; ++query)
    for (Index n = 0; n < heads; ++n)
      f(row++, first.sibling(n), query);
}

template <class T> class PerQueryScores {
public:
  /// `readers` is how many queries, of all heads, use each chunk.
  PerQueryScores(const Head &head, Index readers)
      : isListed(readers == 1 || head.problem.indices.data), dim(roundUp(head.dim, kLanes<T>)),
        valueDim(roundUp(head.valueDim, readers > 1 ? DenseTile::kWidth<T> : kLanes<T>)),
        keys(head.keys(), head.dim, dim, kQueryKeys, isListed),
        values(head.values(), head.valueDim, valueDim, kQueryKeys, isListed),
        scoring(head.problem) {}

  const bool isListed;       ///< Whether rows are read where they lie, however scattered.
  const Index dim, valueDim; ///< Padded with zeros.
  ChunkRows<T> keys, values;
  RowScoring<T> scoring;
  const T *keyRows[kQueryKeys], *valueRows[kQueryKeys]; ///< The last is repeated to fill a vector.
  T slopes[kQueryKeys];                                 ///< Of the latest query.

  void startChunk(const KeyChunk &chunk) {
    keys.start(chunk);
    values.start(chunk);
    for (Index n = 0; n < roundUp(chunk.count, kLanes<T>); ++n) {
      keyRows[n] = keys(lesser(n, chunk.count - 1));
      valueRows[n] = values(lesser(n, chunk.count - 1));
    }
  }

  /// Fills whole vectors of `scores` and `slopes`, as `RowScoring` says. `q` is the query's padded
  /// row.
  void compute(const KeyChunk &chunk, const Head &head, Index query, const T *q, std::uint64_t seen,
               T *scores) {
    for (Index n = 0; n < chunk.count; n += kLanes<T>)
      store(scores + n, dotEach<T>(q, ListedRows<T>{keyRows + n}, dim));
    modify(chunk, head, query, seen, scores);
  }

  /// Not inlined: see `Scoring::apply`.
  __attribute__((noinline)) void modify(const KeyChunk &chunk, const Head &head, Index query,
                                        std::uint64_t seen, T *scores) {
    scoring.apply(chunk, head, query, seen, scores, slopes);
  }
};

} // namespace
} // namespace popsparse_py::cpu
