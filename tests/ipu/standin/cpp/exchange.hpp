// A model of what tiles exchange, and no measurement. docs/ipu.md has its assumptions.
//
// A piece is a run of elements that are neighbours on one tile both before and after a copy. Each
// costs its receiver code, and its sender too, once for all who receive it in that copy.
#pragma once

#include "poplar.hpp"

namespace standin {

struct Traffic {
  Load sent, received; ///< Pieces, for each tile.

  /// Where `from` is broadcast, a tile gets an element once for each run that it fills.
  void addCopy(const poplar::Tensor &from, const poplar::Tensor &to);
  /// For vertices that run where `out` lies. A tile gets a broadcast element only once.
  void addOperand(const poplar::Tensor &operand, const poplar::Tensor &out);
};

/// The pieces of a copy if tiles had no edges, which is quick to count.
std::size_t runsOf(const poplar::Tensor &from, const poplar::Tensor &to);

} // namespace standin
