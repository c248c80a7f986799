// The order in which a table's matrices lie in memory. A copy between two tables of one order has
// long pieces, whatever their views look like, and so needs little exchange code.
#pragma once

#include "builder.hpp"

namespace popsparse_py::detail {

/// PopLibs' products want their operands in columns of this many bytes, one after the other.
constexpr std::size_t kGrainBytes = 32;

/// For tables [samples, rows, a, b]. A matrix, or its transpose, is stored in columns of a grain.
class Storage {
public:
  /// The order that suits the way in which this table lies.
  explicit Storage(const poplar::Tensor &table);
  /// The same way round, in the grain of a product. Turning it would exchange each element alone.
  Storage forProducts(const Builder &builder, const poplar::Type &type) const;

  bool isTransposed() const { return isTransposed_; }
  /// A view [samples, rows, a * b], in this order.
  poplar::Tensor flattened(const poplar::Tensor &table) const;
  /// The reverse, for any tensor with so many elements.
  poplar::Tensor restored(const poplar::Tensor &flat, std::size_t samples, std::size_t rows) const;
  /// How many of the elements of the table's first matrix are neighbours when read in this order.
  std::size_t runOf(const poplar::Tensor &table) const;
  bool keepsWhole(const poplar::Tensor &table) const { return runOf(table) == outer_ * inner_; }

private:
  bool isTransposed_;
  std::size_t outer_, inner_, grain_;
};

/// The length of the pieces in which a table's matrices can be copied.
std::size_t pieceBytesOf(const Builder &builder, const poplar::Tensor &table);

} // namespace popsparse_py::detail
