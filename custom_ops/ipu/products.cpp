// Each pass is one grouped matrix product, with a group for every line of every sample.
#include <poplin/Convolution.hpp>
#include <poplin/MatMul.hpp>

#include "blocks.hpp"

namespace popsparse_py {
namespace {

using namespace detail;
using poplar::Tensor;
using std::size_t;

// [batch, groups, rows, n] as [batch, lines, size, n], padded with zeros.
Tensor splitRows(const BlockBuilder &builder, Tensor dense, size_t size) {
  const size_t batch = dense.dim(0), groups = dense.dim(1), n = dense.dim(3);
  if (const size_t excess = dense.dim(2) % size)
    dense = poplar::concat(
        dense, builder.constant(dense.elementType(), {batch, groups, size - excess, n}, 0), 2);
  return dense.reshape({batch, groups * dense.dim(2) / size, size, n});
}

// The strips that cross each line, end to end: [lines * samples, length * size, n].
Tensor crossingStrips(const Tensor &strips, const Pass &pass) {
  const size_t lines = pass.lines.size(), size = strips.dim(2), n = strips.dim(3);
  return gather(strips, pass.crossings, pass)
      .reshape({lines, pass.length, pass.samples, size, n})
      .dimShuffle({0, 2, 1, 3, 4})
      .reshape({lines * pass.samples, pass.length * size, n});
}

// A line has one dense strip of its own. A slot has a strip, a block and its masked copy.
Budget budgetOf(size_t height, size_t width, size_t n, const poplar::Type &type,
                const Options &options) {
  const size_t bytes = bytesOf(type);
  return {height * n * bytes, (width * n + 2 * height * width) * bytes, options.maxTemporaryBytes};
}

} // namespace

Tensor sampledMatMul(poplar::Graph &graph, const Layout &layout, const Tensor &a, const Tensor &b,
                     poplar::program::Sequence &prog, const Options &options,
                     const poplar::DebugContext &debug) {
  const Shape shape = sampledShape(layout, a.shape(), b.shape());
  const poplar::Type type = floatType({a, b});
  const size_t height = shape[2], width = shape[3], depth = a.dim(3);
  const BlockBuilder builder(graph, layout, type, prog, debug);
  const Tensor out = builder.variable(shape);
  const Tensor left = splitRows(builder, a, height);
  const Tensor right = splitRows(builder, transposed(b), width);

  const Budget budget = budgetOf(height, width, depth, type, options);
  poplin::PlanningCache cache;
  for (const Pass &pass : planPasses(layout.view(), Axis::Rows, shape[0], budget).passes) {
    const size_t lines = pass.lines.size();
    const Tensor rows =
        gather(left, pass.lines, pass).reshape({lines * pass.samples, height, depth});
    const Tensor cols = crossingStrips(right, pass).dimShuffle({0, 2, 1});
    const Tensor grid = poplin::matMulGrouped(graph, rows, cols, prog, type, debug, {}, &cache)
                            .reshape({lines, pass.samples, height, pass.length, width})
                            .dimShuffle({0, 3, 1, 2, 4});
    builder.store(grid, pass, out);
  }
  return out;
}

Tensor sparseMatMul(poplar::Graph &graph, const Layout &layout, const Tensor &values,
                    const Tensor &dense, Product product, poplar::program::Sequence &prog,
                    const Options &options, const poplar::DebugContext &debug) {
  const Shape shape = productShape(layout, values.shape(), dense.shape(), product);
  const poplar::Type type = floatType({values, dense});
  // D S is computed as (S' D')'. From here on, the sparse matrix comes first.
  const bool flipped = product.transpose != product.denseFirst;
  const size_t batch = shape[0], groups = shape[1];
  const size_t rows = shape[product.denseFirst ? 3 : 2], n = shape[product.denseFirst ? 2 : 3];
  const size_t height = values.dim(flipped ? 3 : 2), width = values.dim(flipped ? 2 : 3);
  const size_t gridRows = (rows + height - 1) / height;
  const BlockBuilder builder(graph, layout, type, prog, debug);
  const Tensor out = builder.variable({batch, groups * gridRows, height, n});
  const Tensor strips = splitRows(builder, product.denseFirst ? transposed(dense) : dense, width);

  const Plan plan = planPasses(layout.view(), flipped ? Axis::Columns : Axis::Rows, batch,
                               budgetOf(height, width, n, type, options));
  poplin::PlanningCache cache;
  for (const Pass &pass : plan.passes) {
    const size_t lines = pass.lines.size();
    const Tensor grid = builder.load(values, pass, type, 0);
    // With a line's blocks side by side, the product itself sums along the line.
    const Tensor weights =
        (flipped ? grid.dimShuffle({0, 2, 4, 1, 3}) : grid.dimShuffle({0, 2, 3, 1, 4}))
            .reshape({lines * pass.samples, height, pass.length * width});
    const Tensor sums = poplin::matMulGrouped(graph, weights, crossingStrips(strips, pass), prog,
                                              type, debug, {}, &cache);
    builder.copy(sums.reshape({lines, pass.samples, height, n}), gather(out, pass.lines, pass));
  }
  if (!plan.emptyLines.empty()) {
    const Tensor empty = gather(out.dimShuffle({1, 0, 2, 3}), plan.emptyLines);
    builder.copy(builder.constant(type, empty.shape(), 0), empty);
  }
  const Tensor result = out.reshape({batch, groups, gridRows * height, n}).slice(0, rows, 2);
  return product.denseFirst ? transposed(result) : result;
}

} // namespace popsparse_py
