// The calls of Poplar and PopLibs that the operations share, with an operation's options.
#pragma once

#include <popops/Expr.hpp>
#include <popops/Reduce.hpp>

#include "checks.hpp"
#include "lines.hpp"
#include "popsparse_py.hpp"

namespace popsparse_py::detail {

using Tensors = std::vector<poplar::Tensor>;

inline poplar::Tensor transposed(const poplar::Tensor &matrices) {
  return matrices.dimShuffle({0, 1, 3, 2});
}

inline poplar::Tensor flipped(const poplar::Tensor &matrices) {
  return matrices.dimShuffle({0, 2, 1});
}

/// [groups, m, k] x [groups, k, n]
struct GroupedProduct {
  poplar::Type type, resultType;
  std::size_t groups, m, k, n;
};

/// A view of these entries of the first dimension. There must be at least one.
poplar::Tensor gather(const poplar::Tensor &tensor, const Indices &indices);

class Builder {
public:
  Builder(poplar::Graph &graph, poplar::program::Sequence &prog, const Options &options,
          const poplar::DebugContext &debug);
  /// The same, for another program or within another bound.
  Builder(const Builder &other, poplar::program::Sequence &prog, std::size_t bound);

  std::size_t bytesOf(const poplar::Type &type) const {
    return graph.getTarget().getTypeSize(type);
  }

  /// The part of the bound that tables may take for the length of a whole operation.
  std::size_t boundOnTables() const { return bound / 2; }

  /// Spread over all tiles. It may be written piece by piece.
  poplar::Tensor variable(const poplar::Type &type, const Shape &shape) const;
  /// A broadcast of one value.
  poplar::Tensor constant(const poplar::Type &type, const Shape &shape, float value) const;
  /// For an expression. PopLibs misprints some constants, such as 1e10, into a fused codelet.
  poplar::Tensor scalar(float value) const;
  /// [batch, groups, rows, n] as a view [batch, lines, size, n], padded with zeros.
  poplar::Tensor strips(poplar::Tensor dense, std::size_t size) const;

  void copy(const poplar::Tensor &from, const poplar::Tensor &to) const;
  void fill(const poplar::Tensor &tensor, float value) const;
  /// The tensor itself, if it has that type.
  poplar::Tensor cast(const poplar::Tensor &tensor, const poplar::Type &type) const;
  /// As `cast` to float, but keeps a half's -inf, which the chip would turn into NaN.
  poplar::Tensor widen(const poplar::Tensor &tensor) const;
  /// With a broadcast operand, PopLibs makes a temporary for every operation of an expression.
  poplar::Tensor map(const popops::expr::Expr &expression, const Tensors &operands) const;
  void mapInPlace(const popops::expr::Expr &expression, const Tensors &operands) const;
  /// In place, if `kept` is valid. A product with the mask would let a NaN through.
  void fillMasked(const poplar::Tensor &tensor, const poplar::Tensor &kept, float fill) const;
  /// To float, or from bool to bool. The reduced dimensions stay, with a size of 1.
  poplar::Tensor reduce(const poplar::Tensor &tensor, const Shape &dims,
                        popops::Operation operation) const;
  /// [groups, m, k] x [groups, k, n]
  poplar::Tensor multiply(const poplar::Tensor &a, const poplar::Tensor &b,
                          const poplar::Type &type) const;
  /// New operands, which lie where that product wants them.
  poplar::Tensor leftOperand(const GroupedProduct &product) const;
  poplar::Tensor rightOperand(const GroupedProduct &product) const;

  poplar::Graph &graph;
  poplar::program::Sequence &prog;
  const poplar::DebugContext &debug;
  /// On temporaries, in bytes over all tiles.
  const std::size_t bound;

private:
  poplar::OptionFlags matMulOptions_;
  std::shared_ptr<poplin::PlanningCache> ownCache_;
  poplin::PlanningCache *cache_;
};

/// The reverse of `Builder::strips`.
poplar::Tensor joinStrips(const poplar::Tensor &strips, std::size_t groups, std::size_t rows);

} // namespace popsparse_py::detail
