// Sub-block masks: applying a layout's tiles, and building those of a triangle.
#include <poputil/TileMapping.hpp>

#include "sweep.hpp"

namespace popsparse_py {

using namespace detail;
using poplar::Tensor;

Tensor applyMask(poplar::Graph &graph, const Layout &layout, const Tensor &values, float fill,
                 poplar::program::Sequence &prog, const Options &options,
                 const poplar::DebugContext &debug) {
  const Shape shape = valuesShape(layout, values.shape());
  const poplar::Type type = floatType({values});
  const Builder builder(graph, prog, options, debug);
  const Tensor out = builder.variable(type, shape);
  const Sweep sweep{linesOf(layout.view(), Axis::Rows),
                    {{values, By::Block}},
                    {{out, By::Block}},
                    0,
                    shape[2] * shape[3] * builder.bytesOf(type)};
  run(builder, layout.view(), sweep, [&](const Builder &build, const Pass &pass) {
    build.fillMasked(pass.in[0], pass.kept, fill);
    return pass.in;
  });
  return out;
}

MaskTensor createMaskTensor(poplar::Graph &graph, const BlockMask &mask, float maskedValue,
                            float unmaskedValue, const poplar::Type &type,
                            const poplar::DebugContext &debug) {
  checkBlockMask(mask);
  const MaskTiles triangle =
      createMaskTiles(mask.blockHeight, mask.blockWidth, mask.blockRows, mask.blockCols,
                      mask.sparsity.data(), mask.subBlockMask, mask.groups);
  const std::size_t elements = mask.blockHeight * mask.blockWidth;
  std::vector<Tensor> constants;
  for (std::size_t first = 0; first < triangle.tiles.size(); first += elements) {
    std::vector<float> tile(elements);
    for (std::size_t n = 0; n < elements; ++n)
      tile[n] = triangle.tiles[first + n] ? unmaskedValue : maskedValue;
    constants.push_back(graph.addConstant(type, Shape{elements}, tile.data(), debug));
    poputil::mapTensorLinearly(graph, constants.back());
  }
  MaskTensor result{triangle.diagBlocks, {}, triangle.emptyRows};
  for (const std::int64_t tile : triangle.tileIndex)
    result.maskBlocks.push_back(constants[tile]);
  return result;
}

} // namespace popsparse_py
