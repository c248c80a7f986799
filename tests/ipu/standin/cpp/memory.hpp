// A model of each tile's memory, and no measurement. docs/development.md has its assumptions.
#pragma once

#include "poplar.hpp"

namespace standin {

/// Rows of `rowLength` elements, each dealt to the tiles in pieces of `piece`, from tile 0 on.
Mapping inPieces(std::size_t rowLength, std::size_t piece);
/// Each element lies with the same element of `like`.
Mapping alike(const poplar::Tensor &like);

/// How many of a tensor's elements each tile holds.
Load elementsOf(const poplar::Graph &graph, const poplar::Tensor &tensor);
Load scaled(Load load, std::size_t factor);
Load &operator+=(Load &sum, const Load &load);
/// Whether the same elements of two tensors share a tile, as far as a sample of them tells.
bool lieTogether(const poplar::Graph &graph, const poplar::Tensor &a, const poplar::Tensor &b);

struct Footprint {
  /// The most bytes that any tile holds at any step, constants included, beside inputs and outputs.
  std::size_t temporaries;
  /// The steps in the code. A loop or a function counts once, and so do copies that follow each
  /// other.
  std::size_t steps;
};

Footprint footprintOf(const poplar::Graph &graph, const poplar::program::Program &program,
                      const std::vector<poplar::Tensor> &outputs);

} // namespace standin
