// The keys or the values of a chunk, read where they lie if they can be, and otherwise packed.
#pragma once

#include "../simd/prefetch.hpp"
#include "key_list.hpp"

namespace popsparse_py::cpu {
namespace {

template <class T> class ChunkRows {
public:
  /// Rows are read `paddedDim` long, with zeros after `dim`. Those that are `listed`
  /// are reached one by one, so they need not be packed for lying apart.
  ChunkRows(const Matrix &source, Index dim, Index paddedDim, Index mostKeys, bool listed = false)
      : source_(source), dim_(dim), paddedDim_(paddedDim), listed_(listed),
        readable_(source.dtype == kDType<T> && source.colStride == 1 && dim == paddedDim &&
                  (listed || source.rowStride <= greater(dim, kFarthestRows / sizeof(T)))),
        packed_(mostKeys * paddedStride<T>(paddedDim)) {}

  void start(const KeyChunk &chunk) {
    chunk_ = chunk;
    Index runs = 0;
    if (readable_ && !listed_)
      chunk.forEachRun({0, chunk.count}, [&](Range) { ++runs; });
    inPlace_ = readable_ && (runs - 1) * kShortestRun < chunk.count;
    if (!inPlace_)
      chunk.packRows<T>(source_, dim_, packed_, stride(), paddedDim_);
  }

  void prefetch(Index key) const {
    withElements<T>(source_.at(key, 0),
                    [&](const auto *row) { prefetchRow(row, source_.colStride == 1 ? dim_ : 0); });
  }

  Index stride() const { return inPlace_ ? source_.rowStride : paddedStride<T>(paddedDim_); }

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
  const Index dim_, paddedDim_;
  const bool listed_, readable_;
  const Buffer<T> packed_;
  KeyChunk chunk_ = {};
  bool inPlace_ = false;
};

} // namespace
} // namespace popsparse_py::cpu
