#include "blocks.hpp"

#include <popops/Cast.hpp>
#include <popops/ElementWise.hpp>
#include <popops/Expr.hpp>
#include <poputil/TileMapping.hpp>

namespace popsparse_py::detail {

using poplar::Tensor;
using std::size_t;
namespace pe = popops::expr;

Tensor gather(const Tensor &tensor, const Indices &indices) {
  // Neighbours share a slice, as Poplar's compile time follows the number of views.
  std::vector<Tensor> runs;
  for (size_t first = 0, end = 1; first < indices.size(); ++end)
    if (end == indices.size() || indices[end] != indices[end - 1] + 1) {
      runs.push_back(tensor.slice(indices[first], indices[end - 1] + 1, 0));
      first = end;
    }
  return poplar::concat(runs, 0);
}

Tensor gather(const Tensor &tensor, const Indices &indices, const Pass &pass) {
  const Tensor samples = tensor.slice(pass.firstSample, pass.firstSample + pass.samples, 0);
  return gather(samples.dimShuffle({1, 0, 2, 3}), indices);
}

BlockBuilder::BlockBuilder(poplar::Graph &graph, const Layout &layout, const poplar::Type &type,
                           poplar::program::Sequence &prog, const poplar::DebugContext &debug)
    : graph_(graph), layout_(layout.view()), type_(type), prog_(prog), debug_(debug) {
  const size_t tiles = layout_.numTiles, elements = layout_.blockElements();
  if (!tiles)
    return;
  const auto kept = std::make_unique<bool[]>(tiles * elements);
  for (size_t tile = 0; tile < tiles; ++tile)
    for (size_t bit = 0; bit < elements; ++bit)
      kept[tile * elements + bit] =
          layout_.tiles[tile * layout_.tileBytes() + bit / 8] >> bit % 8 & 1;
  const Shape shape{tiles, 1, size_t(layout_.blockHeight), size_t(layout_.blockWidth)};
  pool_ = graph.addConstant(poplar::BOOL, shape, static_cast<const bool *>(kept.get()), debug);
  poputil::mapTensorLinearly(graph, pool_);
}

Tensor BlockBuilder::variable(const Shape &shape) const {
  const Tensor tensor = graph_.addVariable(type_, shape, debug_);
  poputil::mapTensorLinearly(graph_, tensor);
  // Poplar keeps a variable that several steps write alive for the whole program, unless told.
  prog_.add(poplar::program::WriteUndef(tensor, debug_));
  return tensor;
}

Tensor BlockBuilder::constant(const poplar::Type &type, const Shape &shape, float value) const {
  const Tensor matrix = graph_.addConstant(type, Shape{1, 1, shape[2], shape[3]}, value, debug_);
  poputil::mapTensorLinearly(graph_, matrix);
  return matrix.broadcast(shape[0], 0).broadcast(shape[1], 1);
}

void BlockBuilder::copy(const Tensor &from, const Tensor &to) const {
  prog_.add(poplar::program::Copy(from, to, false, debug_));
}

Tensor BlockBuilder::load(const Tensor &values, const Pass &pass, const poplar::Type &type,
                          float fill) const {
  const size_t height = values.dim(2), width = values.dim(3), count = pass.blocks.size();
  Tensor blocks = gather(values, pass.blocks, pass);
  if (type != blocks.elementType())
    blocks = popops::cast(graph_, blocks, type, prog_, debug_);
  blocks = fillMasked(blocks, pass, fill);
  if (count < pass.crossings.size()) {
    Indices sources(pass.crossings.size(), count);
    for (size_t n = 0; n < count; ++n)
      sources[pass.slots[n]] = n;
    const Tensor padding = constant(type, {1, pass.samples, height, width}, fill);
    blocks = gather(poplar::concat(blocks, padding, 0), sources);
  }
  return blocks.reshape({pass.lines.size(), pass.length, pass.samples, height, width});
}

void BlockBuilder::store(const Tensor &grid, const Pass &pass, const Tensor &values) const {
  const Tensor slots =
      grid.reshape({pass.crossings.size(), pass.samples, values.dim(2), values.dim(3)});
  copy(fillMasked(gather(slots, pass.slots), pass, 0), gather(values, pass.blocks, pass));
}

Tensor BlockBuilder::fillMasked(const Tensor &blocks, const Pass &pass, float fill) const {
  Indices partial, tiles, sources;
  for (size_t n = 0; n < pass.blocks.size(); ++n) {
    const std::int32_t tile = layout_.tileIds[pass.blocks[n]];
    sources.push_back(tile == kFullTile ? n : pass.blocks.size() + partial.size());
    if (tile != kFullTile) {
      partial.push_back(n);
      tiles.push_back(tile);
    }
  }
  if (partial.empty())
    return blocks;
  // A selection rather than a product with the mask, which would let a NaN through.
  const Tensor kept = gather(pool_, tiles).broadcast(pass.samples, 1);
  const Tensor filled = popops::map(graph_, pe::Select(pe::_1, pe::Const(fill), pe::_2),
                                    {gather(blocks, partial), kept}, prog_, debug_);
  return gather(poplar::concat(blocks, filled, 0), sources);
}

} // namespace popsparse_py::detail
