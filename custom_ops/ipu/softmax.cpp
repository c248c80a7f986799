// Softmax and its gradient. Rows are reduced in float, whatever the type of the values.
#include <limits>
#include <stdexcept>

#include "sweep.hpp"

namespace popsparse_py {
namespace {

using namespace detail;
using poplar::Tensor;
using popops::Operation;
namespace pe = popops::expr;
using Limits = std::numeric_limits<float>;

// `body` holds up to `grids` float copies of a pass at once, and two statistics for each row.
Tensor overRows(const Builder &builder, const Layout &layout, const Tensors &operands,
                std::size_t grids,
                const std::function<Tensor(const Builder &, const Pass &)> &body) {
  const Shape shape = valuesShape(layout, operands[0].shape());
  const poplar::Type type = floatType(operands);
  const Tensor out = builder.variable(type, shape);
  const std::size_t columnBytes = shape[2] * sizeof(float);
  Sweep sweep{linesOf(layout.view(), Axis::Rows),
              {},
              {{out, By::Block}},
              2 * columnBytes,
              grids * shape[3] * columnBytes};
  for (const Tensor &operand : operands)
    sweep.operands.push_back({operand, By::Block});
  run(builder, layout.view(), sweep, [&](const Builder &build, const Pass &pass) {
    const Tensor result = build.cast(body(build, pass), type);
    build.fillMasked(result, pass.kept, 0); // a row with a NaN has one in every slot
    return Tensors{result};
  });
  return out;
}

Tensor floats(const Builder &build, const Pass &pass, std::size_t operand) {
  const Tensor grid = build.cast(pass.in[operand], poplar::FLOAT);
  build.fillMasked(grid, pass.kept, 0);
  return grid;
}

Tensor softmaxOf(const Builder &build, const Pass &pass) {
  const Tensor grid = build.widen(pass.in[0]);
  build.fillMasked(grid, pass.kept, -Limits::infinity());
  const Tensor peaks = build.reduce(grid, {1, 3}, Operation::MAX);
  // A finite peak spares an empty row the NaN of inf - inf. Its sum is then 0, while that of any
  // other row is at least 1.
  build.mapInPlace(pe::Max(pe::_1, pe::Const(Limits::lowest())), {peaks});
  build.mapInPlace(pe::Sub(pe::_1, pe::_2), {grid, peaks});
  build.mapInPlace(pe::Exp(pe::_1), {grid});
  const Tensor sums = build.reduce(grid, {1, 3}, Operation::ADD);
  build.mapInPlace(pe::Inv(pe::Max(pe::_1, pe::Const(1.0f))), {sums});
  build.mapInPlace(pe::Mul(pe::_1, pe::_2), {grid, sums});
  return grid;
}

Tensor gradientOf(const Builder &build, const Pass &pass) {
  const Tensor probabilities = floats(build, pass, 0), grad = floats(build, pass, 1);
  const Tensor weighted = build.map(pe::Mul(pe::_1, pe::_2), {probabilities, grad});
  build.mapInPlace(pe::Sub(pe::_1, pe::_2), {grad, build.reduce(weighted, {1, 3}, Operation::ADD)});
  build.mapInPlace(pe::Mul(pe::_1, pe::_2), {grad, probabilities});
  return grad;
}

} // namespace

Tensor softmax(poplar::Graph &graph, const Layout &layout, const Tensor &values,
               poplar::program::Sequence &prog, const Options &options,
               const poplar::DebugContext &debug) {
  return overRows({graph, prog, options, debug}, layout, {values}, 2, softmaxOf);
}

Tensor softmaxGrad(poplar::Graph &graph, const Layout &layout, const Tensor &probabilities,
                   const Tensor &grad, poplar::program::Sequence &prog, const Options &options,
                   const poplar::DebugContext &debug) {
  if (grad.shape() != probabilities.shape())
    throw std::invalid_argument("grad must have the shape of probabilities");
  return overRows({graph, prog, options, debug}, layout, {probabilities, grad}, 3, gradientOf);
}

} // namespace popsparse_py
