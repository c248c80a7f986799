// Moves blocks between their stored order and the grid of a pass, as static views where it can.
#pragma once

#include "checks.hpp"
#include "passes.hpp"
#include "popsparse_py.hpp"

namespace popsparse_py::detail {

inline std::size_t bytesOf(const poplar::Type &type) { return type == poplar::HALF ? 2 : 4; }

inline poplar::Tensor transposed(const poplar::Tensor &matrices) {
  return matrices.dimShuffle({0, 1, 3, 2});
}

/// A view of these entries of the first dimension. There must be at least one.
poplar::Tensor gather(const poplar::Tensor &tensor, const Indices &indices);

/// [batch, n, ...] as a view [indices, samples of the pass, ...].
poplar::Tensor gather(const poplar::Tensor &tensor, const Indices &indices, const Pass &pass);

/// Builds one operation on one layout, in one element type.
class BlockBuilder {
public:
  BlockBuilder(poplar::Graph &graph, const Layout &layout, const poplar::Type &type,
               poplar::program::Sequence &prog, const poplar::DebugContext &debug);

  /// For a result that the passes to come write piece by piece.
  poplar::Tensor variable(const Shape &shape) const;
  /// Four dimensions of one value. Only the last two take memory.
  poplar::Tensor constant(const poplar::Type &type, const Shape &shape, float value) const;
  void copy(const poplar::Tensor &from, const poplar::Tensor &to) const;

  /// The pass's part of `values` as `type`, [lines, length, samples, height, width], with `fill` in
  /// the padding and outside the mask.
  poplar::Tensor load(const poplar::Tensor &values, const Pass &pass, const poplar::Type &type,
                      float fill) const;
  /// The reverse: writes a grid to its part of `values`, with zeros outside the mask.
  void store(const poplar::Tensor &grid, const Pass &pass, const poplar::Tensor &values) const;

  /// `blocks` is [blocks of the pass, samples, height, width]. Only those with a tile are copied.
  poplar::Tensor fillMasked(const poplar::Tensor &blocks, const Pass &pass, float fill) const;

private:
  poplar::Graph &graph_;
  const LayoutView &layout_;
  poplar::Type type_;
  poplar::program::Sequence &prog_;
  const poplar::DebugContext &debug_;
  poplar::Tensor pool_; ///< Bool [tiles, 1, height, width], if there are any tiles.
};

} // namespace popsparse_py::detail
