// A model of each tile's memory, and no measurement. docs/ipu.md has its assumptions.
#pragma once

#include "poplar.hpp"

namespace standin {

/// Each element lies with the same element of `like`.
Mapping alike(const poplar::Tensor &like);
/// As `Tensor::trace`, and on to the variables whose mappings those follow.
void locate(const poplar::Tensor &tensor, const Patch &patch, const Tracer &tracer);

/// How many of a tensor's elements each tile holds.
Load elementsOf(const poplar::Graph &graph, const poplar::Tensor &tensor);
Load scaled(Load load, std::size_t factor);
Load &operator+=(Load &sum, const Load &load);
/// Whether the same elements of two tensors share a tile, as far as a sample of them tells.
bool lieTogether(const poplar::Tensor &a, const poplar::Tensor &b);

struct Footprint {
  /// The most bytes that any tile holds at any step, constants included, beside inputs and outputs.
  std::size_t temporaries;
  /// The steps in the code. A loop or a function counts once, and so do copies that follow each
  /// other.
  std::size_t steps;
  /// The most pieces that any tile sends, or receives, in that code.
  std::size_t pieces;
};

Footprint footprintOf(const poplar::Graph &graph, const poplar::program::Program &program,
                      const std::vector<poplar::Tensor> &outputs);

} // namespace standin
