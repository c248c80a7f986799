// The scores of one query against a chunk of keys. This serves where a panel would leave most lanes
// idle: for a few queries, and for scattered layouts. Vectors run along the depth, then the keys.
#pragma once

#include "../register_tile.hpp"
#include "chunk_rows.hpp"
#include "scoring.hpp"

namespace popsparse_py::cpu {
namespace {

constexpr Index kQueryKeys = 32; // of a chunk

/// A right operand whose rows lie anywhere.
template <class T> struct ListedRows {
  const T *const *rows;
  Index column = 0;
  const T *operator()(Index k) const { return rows[k] + column; }
};

/// out[d] += the sum of weights[k * stride] * rows[k][d] over `count` rows.
template <class T>
POPSPARSE_INLINE void addListedRows(const T *weights, Index stride, const T *const *rows,
                                    Index count, Index depth, T *out) {
  Index d = 0;
  for (Index vectors; (vectors = lesser((depth - d) / kLanes<T>, RowTile::kVectors)) > 0;
       d += vectors * kLanes<T>)
    withConstant<RowTile::kVectors>(vectors, [&](auto constant) __attribute__((always_inline)) {
      multiplyTile<1, decltype(constant)::value>(Scalars<T>{weights, 0, stride},
                                                 ListedRows<T>{rows, d}, count, out + d, 0, true);
    });
  for (; d < depth; ++d)
    for (Index k = 0; k < count; ++k)
      out[d] += weights[k * stride] * rows[k][d];
}

/// A bit for each key of the chunk that the query in this lane sees.
inline std::uint64_t keysSeen(const KeyChunk &chunk, Index lane) {
  std::uint64_t seen = 0;
  for (Index n = 0; n < chunk.count; ++n)
    seen |= (chunk.seenBy[n] >> lane & 1) << n;
  return seen;
}

template <class T> class QueryScores {
public:
  /// `readers` is how many queries, of all heads, use each chunk.
  QueryScores(const Head &head, Index readers)
      : depth(roundUp(head.depth, kLanes<T>)),
        valueDepth(roundUp(head.valueDepth, readers > 1 ? DenseTile::kWidth<T> : kLanes<T>)),
        keys(head.keys(), head.depth, depth, kQueryKeys, readers == 1),
        values(head.values(), head.valueDepth, valueDepth, kQueryKeys, readers == 1),
        scoring(head.problem), dropout(head.problem) {}

  const Index depth, valueDepth; ///< Padded with zeros.
  ChunkRows<T> keys, values;
  const Scoring<T> scoring;
  const Dropout<T> dropout;
  const T *keyRows[kQueryKeys], *valueRows[kQueryKeys]; ///< The last is repeated to fill a vector.
  T slopes[kQueryKeys];                                 ///< See `Scoring`.

  void startChunk(const KeyChunk &chunk) {
    keys.start(chunk);
    values.start(chunk);
    for (Index n = 0; n < roundUp(chunk.count, kLanes<T>); ++n) {
      keyRows[n] = keys(lesser(n, chunk.count - 1));
      valueRows[n] = values(lesser(n, chunk.count - 1));
    }
  }

  /// Fills whole vectors of `scores`, with -inf for the keys that are not `seen`. `q` is the
  /// query's padded row. Not inlined, as `Scoring` asks.
  __attribute__((noinline)) void compute(const KeyChunk &chunk, const Head &head, Index query,
                                         const T *q, std::uint64_t seen, T *scores) {
    if (scoring.hasBias)
      chunk.packRows<T>(head.rows(head.problem.bias, query).transposed(), 1, bias_, 1);
    if (scoring.hasRelative) {
      const RelativeBias<T> table(head);
      for (Index n = 0; n < chunk.count; ++n)
        relative_[n] = table[table.slot(chunk.keys[n], query)];
    }
    const T scale = T(head.problem.scale);
    for (Index n = 0; n < chunk.count; n += kLanes<T>) {
      store(scores + n, dotEach<T>(q, ListedRows<T>{keyRows + n}, depth) * scale);
      scoring.apply(scores + n, relative_ + n, bias_ + n, slopes + n);
      store(scores + n, keepLanes(seen >> n, load(scores + n), -kInfinity<T>));
    }
  }

  /// Multiplies an element for each key by dropout's factor.
  void drop(const KeyChunk &chunk, const Head &head, Index query, T *weights) const {
    const std::uint32_t code = dropout.queryCode(head, query);
    for (Index n = 0; n < chunk.count; ++n)
      weights[n] *= dropout.factor(code, dropout.keyCode(chunk.keys[n]));
  }

private:
  T bias_[kQueryKeys] = {}, relative_[kQueryKeys] = {};
};

} // namespace
} // namespace popsparse_py::cpu
