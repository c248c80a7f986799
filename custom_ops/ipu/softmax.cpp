// Softmax and its gradient. Rows are reduced in float, whatever the type of the values.
#include <limits>
#include <stdexcept>

#include <popops/ElementWise.hpp>
#include <popops/Expr.hpp>
#include <popops/Reduce.hpp>

#include "blocks.hpp"

namespace popsparse_py {
namespace {

using namespace detail;
using poplar::Tensor;
namespace pe = popops::expr;
using Limits = std::numeric_limits<float>;

// Up to `grids` float copies of a pass are alive at once, and two statistics for each row.
std::vector<Pass> rowPasses(const Layout &layout, const Shape &shape, std::size_t grids,
                            const Options &options) {
  const std::size_t columnBytes = shape[2] * sizeof(float);
  const Budget budget{2 * columnBytes, grids * shape[3] * columnBytes, options.maxTemporaryBytes};
  return planPasses(layout.view(), Axis::Rows, shape[0], budget).passes;
}

// [lines, length, samples, height, width] to [lines, 1, samples, height, 1].
Tensor reduceRows(poplar::Graph &graph, const Tensor &grid, popops::Operation operation,
                  poplar::program::Sequence &prog, const poplar::DebugContext &debug) {
  return popops::reduce(graph, grid, poplar::FLOAT, {1, 4}, operation, prog, debug)
      .reshape({grid.dim(0), 1, grid.dim(2), grid.dim(3), 1});
}

} // namespace

Tensor softmax(poplar::Graph &graph, const Layout &layout, const Tensor &values,
               poplar::program::Sequence &prog, const Options &options,
               const poplar::DebugContext &debug) {
  const Shape shape = valuesShape(layout, values.shape());
  const poplar::Type type = floatType({values});
  const BlockBuilder builder(graph, layout, type, prog, debug);
  const Tensor out = builder.variable(shape);
  // A finite peak spares an empty row the NaN of inf - inf. Its sum is then 0, while that of any
  // other row is at least 1.
  const auto weigh = pe::Exp(pe::Sub(pe::_1, pe::Max(pe::_2, pe::Const(Limits::lowest()))));
  const auto normalise = pe::Cast(pe::Divide(pe::_1, pe::Max(pe::_2, pe::Const(1.0f))), type);
  for (const Pass &pass : rowPasses(layout, shape, 3, options)) {
    const Tensor scores = builder.load(values, pass, poplar::FLOAT, -Limits::infinity());
    const Tensor peaks = reduceRows(graph, scores, popops::Operation::MAX, prog, debug);
    const Tensor weights = popops::map(graph, weigh, {scores, peaks}, prog, debug);
    const Tensor sums = reduceRows(graph, weights, popops::Operation::ADD, prog, debug);
    builder.store(popops::map(graph, normalise, {weights, sums}, prog, debug), pass, out);
  }
  return out;
}

Tensor softmaxGrad(poplar::Graph &graph, const Layout &layout, const Tensor &probabilities,
                   const Tensor &grad, poplar::program::Sequence &prog, const Options &options,
                   const poplar::DebugContext &debug) {
  const Shape shape = valuesShape(layout, probabilities.shape());
  if (grad.shape() != shape)
    throw std::invalid_argument("grad must have the shape of probabilities");
  const poplar::Type type = floatType({probabilities, grad});
  const BlockBuilder builder(graph, layout, type, prog, debug);
  const Tensor out = builder.variable(shape);
  const auto difference = pe::Cast(pe::Mul(pe::_1, pe::Sub(pe::_2, pe::_3)), type);
  for (const Pass &pass : rowPasses(layout, shape, 4, options)) {
    const Tensor p = builder.load(probabilities, pass, poplar::FLOAT, 0);
    const Tensor g = builder.load(grad, pass, poplar::FLOAT, 0);
    const Tensor weighted = popops::map(graph, pe::Mul(pe::_1, pe::_2), {p, g}, prog, debug);
    const Tensor means = reduceRows(graph, weighted, popops::Operation::ADD, prog, debug);
    builder.store(popops::map(graph, difference, {p, g, means}, prog, debug), pass, out);
  }
  return out;
}

} // namespace popsparse_py
