// Runs a computation on every line of a layout, in passes that fit the bound on memory.
#pragma once

#include <functional>

#include "builder.hpp"

namespace popsparse_py::detail {

/// Which row of a table a line gets: its own, or one for each of its slots.
enum class By { Line, Block, Crossing };

/// Makes an operand's part of a pass, `stacked`, where the body's first product wants it. It takes
/// the number of groups, and the length of the bucket.
using Allocate = std::function<poplar::Tensor(const Builder &, std::size_t, std::size_t)>;

/// [samples or 1, rows, a, b]. An operand may be an invalid tensor, and is then that in every pass.
/// Samples that share a result run in turn, so it can be an operand too, to which each adds.
struct Table {
  poplar::Tensor tensor;
  By by;
  Allocate allocate = {};
  /// For a result by line: the value of the lines that have no block.
  float ofEmptyLines = 0;
};

/// Some lines of some samples, each of which is a group. The tensors are copies, which the body may
/// overwrite, and lie on all tiles.
struct Pass {
  Tensors in; ///< [groups, 1 or length, a, b] for each operand.
  /// Bool [groups, length, height, width], false outside the mask and in padding. It is invalid if
  /// all is kept, unless the sweep `needsMask`.
  poplar::Tensor kept;
};

struct Sweep {
  Lines lines;
  std::vector<Table> operands, results;
  /// The bytes of the body's intermediate results, for one sample.
  std::size_t workPerLine, workPerSlot;
  bool needsMask = false;
  /// For each line, its row of the operands by line. If empty, each has its own.
  Indices origins = {};

  std::size_t samples() const;
};

/// Gives [groups, 1 or length, a, b] for each result. It is called once for each bucket.
using Body = std::function<Tensors(const Builder &, const Pass &)>;

void run(const Builder &builder, const LayoutView &layout, const Sweep &sweep, const Body &body);

/// A pass's [groups, length, a, b] as [groups, length * a, b].
inline poplar::Tensor stacked(const poplar::Tensor &slots) {
  return slots.reshape({slots.dim(0), slots.dim(1) * slots.dim(2), slots.dim(3)});
}

/// The same as [groups, a, length * b].
inline poplar::Tensor sideBySide(const poplar::Tensor &slots) {
  return slots.dimShuffle({0, 2, 1, 3})
      .reshape({slots.dim(0), slots.dim(2), slots.dim(1) * slots.dim(3)});
}

} // namespace popsparse_py::detail
