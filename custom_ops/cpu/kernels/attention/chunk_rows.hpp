// The keys or the values of a chunk, read where they lie if they can be, and otherwise packed.
#pragma once

#include "../prefetch.hpp"
#include "keys.hpp"

namespace popsparse_py::cpu {
namespace {

template <class T> class ChunkRows {
public:
  /// Rows are read `paddedDepth` long, with zeros after `depth`. Those that are `listed`
  /// are reached one by one, so they need not be packed for lying apart.
  ChunkRows(const Matrix &source, Index depth, Index paddedDepth, Index mostKeys,
            bool listed = false)
      : source_(source), depth_(depth), paddedDepth_(paddedDepth), listed_(listed),
        readable_(source.dtype == kDType<T> && source.colStride == 1 && depth == paddedDepth &&
                  (listed || source.rowStride <= greater(depth, kFarthestRows / sizeof(T)))),
        packed_(mostKeys * paddedStride<T>(paddedDepth)) {}

  void start(const KeyChunk &chunk) {
    chunk_ = chunk;
    Index runs = 0;
    if (readable_ && !listed_)
      chunk.forEachRun({0, chunk.count}, [&](Range) { ++runs; });
    inPlace_ = readable_ && (runs - 1) * kShortestRun < chunk.count;
    if (!inPlace_)
      chunk.packRows<T>(source_, depth_, packed_, stride(), paddedDepth_);
  }

  void prefetch(Index key) const {
    withElements<T>(source_.at(key, 0), [&](const auto *row) {
      prefetchRow(row, source_.colStride == 1 ? depth_ : 0);
    });
  }

  Index stride() const { return inPlace_ ? source_.rowStride : paddedStride<T>(paddedDepth_); }

  /// The row of the chunk's n-th key.
  const T *operator()(Index n) const {
    if (!inPlace_)
      return packed_ + n * stride();
    return static_cast<const T *>(source_.data) + source_.offset + chunk_.keys[n] * stride();
  }

  /// Calls `f(run)` for each part of `range` whose rows are `stride()` apart.
  template <class F> void forEachRun(Range range, const F &f) const {
    if (inPlace_)
      chunk_.forEachRun(range, f);
    else
      f(range);
  }

private:
  static constexpr Index kFarthestRows = 512; // bytes; farther ones crowd into a few cache sets
  static constexpr Index kShortestRun = 32;   // on average; shorter ones leave tiles part empty

  const Matrix source_;
  const Index depth_, paddedDepth_;
  const bool listed_, readable_;
  const Buffer<T> packed_;
  KeyChunk chunk_ = {};
  bool inPlace_ = false;
};

} // namespace
} // namespace popsparse_py::cpu
