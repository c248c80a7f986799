// The relative bias of a panel of queries against a chunk of keys. It is the same along each
// diagonal, so neighbouring keys read overlapping windows of one short array.
#pragma once

#include "../grad_sums.hpp"
#include "../key_list.hpp"
#include "../score_mods.hpp"

namespace popsparse_py::cpu {
namespace {

template <class T, Index MostKeys> class PanelDiagonals {
public:
  explicit PanelDiagonals(const Head &head)
      : table_(head), capacity_(head.problem.relativeBias.data ? MostKeys * kPanelQueries : 0),
        biases_(capacity_), grads_(capacity_) {}

  void start(const KeyChunk &chunk, Index firstQuery) {
    chunk_ = chunk, firstQuery_ = firstQuery;
    Index start = 0;
    for (Index n = chunk.count; n-- > 0;)
      starts_[n] = start += n + 1 < chunk.count ? newLanes(n) : 0;
    forEachDiagonal([&](Index at, Index slot) { biases_[at] = table_[slot], grads_[at] = 0; });
  }

  /// For the chunk's n-th key, with an element for each query of the panel.
  const T *biases(Index n) const { return biases_ + starts_[n]; }
  T *grads(Index n) const { return grads_ + starts_[n]; }

  void addGradsTo(const RelativeSums &total) const {
    forEachDiagonal([&](Index at, Index slot) { total.add(slot, grads_[at]); });
  }

private:
  /// How many lanes at the end of the n-th key's window are in no later key's.
  Index newLanes(Index n) const {
    return n + 1 < chunk_.count ? lesser(chunk_.keys[n + 1] - chunk_.keys[n], kPanelQueries)
                                : kPanelQueries;
  }

  /// Calls `f(at, slot)` for each place in the array.
  template <class F> void forEachDiagonal(const F &f) const {
    for (Index n = 0; n < chunk_.count; ++n)
      for (Index lane = kPanelQueries - newLanes(n); lane < kPanelQueries; ++lane)
        f(starts_[n] + lane, table_.slot(chunk_.keys[n], firstQuery_ + lane));
  }

  const RelativeBias<T> table_;
  const Index capacity_;
  const Buffer<T> biases_, grads_;
  KeyChunk chunk_ = {};
  Index firstQuery_ = 0, starts_[MostKeys];
};

} // namespace
} // namespace popsparse_py::cpu
