// Each pass is one grouped matrix product, with a group for every line of every sample.
#include <algorithm>

#include "schedule.hpp"
#include "sweep.hpp"

namespace popsparse_py {
namespace {

using namespace detail;
using poplar::Tensor;
using std::size_t;

// How many bytes a slot may have of its dense strip, if the longest line is to fit in the bound.
// A product rearranges the strip, so it is there twice. Half of the bound is left for the rest.
size_t stripBytesThatFit(const Builder &builder, const Lines &lines) {
  size_t longest = 1;
  for (const auto &line : lines)
    longest = std::max(longest, line.size());
  return builder.bound / (4 * longest);
}

// A sampled product's blocks do not depend on each other, so a long line can be several short ones.
// Each piece takes the strip of the line that it came from.
Lines cut(const Lines &lines, size_t length, Indices &origins) {
  Lines pieces;
  for (size_t line = 0; line < lines.size(); ++line)
    for (size_t n = 0; n < lines[line].size(); ++n) {
      if (n % ceilDiv(lines[line].size(), ceilDiv(lines[line].size(), length)) == 0) {
        pieces.emplace_back();
        origins.push_back(line);
      }
      pieces.back().push_back(lines[line][n]);
    }
  return pieces;
}

// [batch, lines, size, n] as [batch * parts, lines, size, n / parts].
Tensor splitColumns(const Tensor &strips, size_t parts) {
  const size_t batch = strips.dim(0), lines = strips.dim(1), size = strips.dim(2);
  const size_t n = strips.dim(3) / parts;
  return strips.reshape({batch, lines * size, parts, n})
      .dimShuffle({0, 2, 1, 3})
      .reshape({batch * parts, lines, size, n});
}

} // namespace

Tensor sampledMatMul(poplar::Graph &graph, const Layout &layout, const Tensor &a, const Tensor &b,
                     poplar::program::Sequence &prog, const Options &options,
                     const poplar::DebugContext &debug) {
  const Shape shape = sampledShape(layout, a.shape(), b.shape());
  const poplar::Type type = floatType({a, b});
  const Builder builder(graph, prog, options, debug);
  const size_t height = shape[2], width = shape[3], depth = a.dim(3), bytes = builder.bytesOf(type);
  const Tensor out = builder.variable(type, shape);
  if (!layout.view().numBlocks())
    return out;

  const size_t perSlot = width * depth * bytes + height * width * sizeof(float);
  Indices origins;
  const Lines lines = cut(linesOf(layout.view(), Axis::Rows),
                          std::max<size_t>(builder.bound / (4 * perSlot), 1), origins);
  const Tensor left = gather(builder.strips(a, height).dimShuffle({1, 0, 2, 3}), origins);
  const Sweep sweep{lines,
                    {{left.dimShuffle({1, 0, 2, 3}), By::Line},
                     {builder.strips(transposed(b), width), By::Crossing}},
                    {{out, By::Block}},
                    height * depth * bytes,
                    perSlot};
  run(builder, layout.view(), sweep, [&](const Builder &build, const Pass &pass) {
    const Tensor cols = stacked(pass.in[1]).dimShuffle({0, 2, 1});
    const Tensor blocks = build.multiply(stacked(pass.in[0]), cols, type)
                              .reshape({cols.dim(0), height, pass.in[1].dim(1), width})
                              .dimShuffle({0, 2, 1, 3});
    build.fillMasked(blocks, pass.kept, 0);
    return Tensors{blocks};
  });
  return out;
}

Tensor sparseMatMul(poplar::Graph &graph, const Layout &layout, const Tensor &values,
                    const Tensor &dense, Product product, poplar::program::Sequence &prog,
                    const Options &options, const poplar::DebugContext &debug) {
  const Shape shape = productShape(layout, values.shape(), dense.shape(), product);
  const poplar::Type type = floatType({values, dense});
  const Builder builder(graph, prog, options, debug);
  // D S is computed as (S' D')'. From here on, the sparse matrix comes first.
  const bool flipped = product.transpose != product.denseFirst;
  const size_t batch = shape[0], groups = shape[1], bytes = builder.bytesOf(type);
  const size_t rows = shape[product.denseFirst ? 3 : 2], n = shape[product.denseFirst ? 2 : 3];
  const size_t height = values.dim(flipped ? 3 : 2), width = values.dim(flipped ? 2 : 3);
  const Lines lines = linesOf(layout.view(), flipped ? Axis::Columns : Axis::Rows);

  // If one line is too much for the bound, parts of the dense columns count as samples. Parts that
  // are narrower than a block would save little.
  const size_t fit = std::max(stripBytesThatFit(builder, lines) / (width * bytes), height);
  const size_t parts = ceilDiv(n, fit), columns = ceilDiv(n, parts);
  const Tensor padded =
      builder.strips(product.denseFirst ? dense : transposed(dense), parts * columns);
  const Tensor strips = builder.strips(transposed(padded), width);
  const Tensor out = builder.variable(type, {batch, lines.size(), height, parts * columns});
  const Tensor forEachPart =
      values.reshape({batch, 1, values.dim(1), height * width})
          .broadcast(parts, 1)
          .reshape({batch * parts, values.dim(1), values.dim(2), values.dim(3)});

  const Sweep sweep{lines,
                    {{forEachPart, By::Block}, {splitColumns(strips, parts), By::Crossing}},
                    {{splitColumns(out, parts), By::Line}},
                    height * columns * sizeof(float),
                    width * (height + columns) * bytes};
  run(builder, layout.view(), sweep, [&](const Builder &build, const Pass &pass) {
    build.fillMasked(pass.in[0], pass.kept, 0);
    // With a line's blocks side by side, the product itself sums along the line.
    const Tensor weights = sideBySide(flipped ? transposed(pass.in[0]) : pass.in[0]);
    return Tensors{build.multiply(weights, stacked(pass.in[1]), type)};
  });
  const Tensor result = joinStrips(out, groups, rows).slice(0, n, 3);
  return product.denseFirst ? transposed(result) : result;
}

} // namespace popsparse_py
