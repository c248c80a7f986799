// Each pass is one grouped matrix product, with a group for every line of every sample.
#include <algorithm>
#include <map>

#include "schedule.hpp"
#include "storage.hpp"
#include "sweep.hpp"

namespace popsparse_py {
namespace {

using namespace detail;
using poplar::Tensor;
using std::size_t;
namespace pe = popops::expr;

// Narrower parts of a dense operand would make a poor product, and too many rounds.
constexpr size_t kLeastColumns = 64, kColumnGrain = 16;
// Strips with pieces of this length cost little code as they are.
constexpr size_t kLongPieceBytes = 256;

// A dense operand's columns, in equal parts that count as samples.
struct Parts {
  size_t count, columns;

  static Parts atMost(size_t most, size_t n) {
    if (most >= n)
      return {1, n};
    const size_t grain = most < kLeastColumns ? 1 : kColumnGrain;
    const size_t columns = ceilDiv(n, ceilDiv(n, most / grain * grain) * grain) * grain;
    return {ceilDiv(n, columns), columns};
  }

  /// [batch, lines, size, count * columns] as [batch * count, lines, size, columns].
  Tensor split(const Tensor &strips) const {
    const size_t batch = strips.dim(0), lines = strips.dim(1), size = strips.dim(2);
    return strips.reshape({batch, lines * size, count, columns})
        .dimShuffle({0, 2, 1, 3})
        .reshape({batch * count, lines, size, columns});
  }

  /// The same for the strips of [batch, groups, rows, n], padded with zeros.
  Tensor strips(const Builder &builder, const Tensor &dense, size_t size) const {
    return split(
        builder.strips(transposed(builder.strips(transposed(dense), count * columns)), size));
  }
};

// Whether the strips of [batch, groups, rows, n] are best regrouped, but are too large for that.
bool needsRounds(const Builder &builder, const Tensor &dense, size_t size, size_t bytes) {
  return bytes > builder.boundOnTables() &&
         pieceBytesOf(builder, builder.strips(dense, size)) < kLongPieceBytes;
}

size_t longestOf(const Lines &lines) {
  size_t longest = 1;
  for (const auto &line : lines)
    longest = std::max(longest, line.size());
  return longest;
}

// The length up to `most` at which cut lines move the fewest bytes, padding included.
size_t bestLength(const Lines &lines, size_t most, size_t perLine, size_t perSlot) {
  std::map<size_t, size_t> histogram;
  for (const auto &line : lines)
    ++histogram[line.size()];
  size_t best = 1, least = SIZE_MAX;
  for (size_t length = 1; length <= std::min(most, longestOf(lines)); ++length) {
    size_t bytes = 0;
    for (const auto &[size, count] : histogram)
      bytes += count * ceilDiv(size, length) * (perLine + length * perSlot);
    if (bytes <= least)
      best = length, least = bytes;
  }
  return best;
}

// A sampled product's blocks do not depend on each other, so a long line can be several short ones.
// All lines then have about one length, and share a bucket.
void cutLines(Sweep &sweep, size_t bound) {
  const Lines lines = std::move(sweep.lines);
  const size_t length =
      bestLength(lines, bound / (4 * sweep.workPerSlot), sweep.workPerLine, sweep.workPerSlot);
  sweep.lines = {};
  for (size_t line = 0; line < lines.size(); ++line)
    for (size_t n = 0; n < lines[line].size(); ++n) {
      if (n % length == 0) {
        sweep.lines.emplace_back();
        sweep.origins.push_back(line);
      }
      sweep.lines.back().push_back(lines[line][n]);
    }
}

// From strips [samples, lines, size, depth] to `out`. If that has fewer samples, they add to it.
void sample(const Builder &builder, const LayoutView &layout, const Tensor &rows,
            const Tensor &columns, const Tensor &out) {
  const poplar::Type type = rows.elementType(), outType = out.elementType();
  const size_t height = rows.dim(2), width = columns.dim(2), depth = rows.dim(3);
  const size_t bytes = builder.bytesOf(type);
  const bool adds = out.dim(0) < rows.dim(0);
  const auto shapeFor = [=](size_t groups, size_t length) {
    return GroupedProduct{type, outType, groups, height, depth, length * width};
  };
  const Allocate forRows = [=](const Builder &build, size_t groups, size_t length) {
    return build.leftOperand(shapeFor(groups, length));
  };
  const Allocate forColumns = [=](const Builder &build, size_t groups, size_t length) {
    return flipped(build.rightOperand(shapeFor(groups, length)));
  };
  Sweep sweep{linesOf(layout, Axis::Rows),
              {{rows, By::Line, forRows},
               {columns, By::Crossing, forColumns},
               {adds ? out : Tensor(), By::Block}},
              {{out, By::Block}},
              height * depth * bytes,
              width * depth * bytes + height * width * sizeof(float)};
  cutLines(sweep, builder.bound);
  run(builder, layout, sweep, [&](const Builder &build, const Pass &pass) {
    const Tensor blocks = build.multiply(stacked(pass.in[0]), flipped(stacked(pass.in[1])), outType)
                              .reshape({pass.in[1].dim(0), height, pass.in[1].dim(1), width})
                              .dimShuffle({0, 2, 1, 3});
    if (adds)
      build.mapInPlace(pe::Add(pe::_1, pe::_2), {blocks, pass.in[2]});
    build.fillMasked(blocks, pass.kept, 0);
    return Tensors{blocks};
  });
}

} // namespace

Tensor sampledMatMul(poplar::Graph &graph, const Layout &layout, const Tensor &a, const Tensor &b,
                     poplar::program::Sequence &prog, const Options &options,
                     const poplar::DebugContext &debug) {
  const Shape shape = sampledShape(layout, a.shape(), b.shape());
  const poplar::Type type = floatType({a, b});
  const Builder builder(graph, prog, options, debug);
  if (!layout.view().numBlocks())
    return builder.variable(type, shape);

  const size_t height = shape[2], width = shape[3], depth = a.dim(3);
  const Tensor rows = builder.strips(a, height), columns = builder.strips(transposed(b), width);
  const size_t bytes = (rows.numElements() + columns.numElements()) * builder.bytesOf(type);
  const size_t sumBytes = shape[1] * height * width * sizeof(float);
  // A weight's gradient sums over all tokens, which rounds can take in parts.
  if (shape[0] == 1 && sumBytes <= builder.boundOnTables() &&
      needsRounds(builder, transposed(b), width, bytes)) {
    const Builder rest(builder, prog, builder.bound - sumBytes);
    if (const size_t fit = rest.boundOnTables() / (bytes / depth); fit >= kLeastColumns) {
      const Parts parts = Parts::atMost(fit, depth);
      const Tensor sums = builder.variable(poplar::FLOAT, shape);
      builder.fill(sums, 0);
      sample(rest, layout.view(), parts.strips(builder, a, height),
             parts.strips(builder, transposed(b), width), sums);
      return builder.cast(sums, type);
    }
  }
  const Tensor out = builder.variable(type, shape);
  sample(builder, layout.view(), rows, columns, out);
  return out;
}

Tensor sparseMatMul(poplar::Graph &graph, const Layout &layout, const Tensor &values,
                    const Tensor &dense, Product product, poplar::program::Sequence &prog,
                    const Options &options, const poplar::DebugContext &debug) {
  const Shape shape = productShape(layout, values.shape(), dense.shape(), product);
  const poplar::Type type = floatType({values, dense});
  const Builder builder(graph, prog, options, debug);
  // D S is described as (S' D')'. From here on, the sparse matrix comes first.
  const bool denseFirst = product.denseFirst, turned = product.transpose != denseFirst;
  const Tensor right = denseFirst ? transposed(dense) : dense;
  const size_t batch = shape[0], groups = shape[1], bytes = builder.bytesOf(type);
  const size_t rows = shape[denseFirst ? 3 : 2], n = right.dim(3);
  const size_t height = values.dim(turned ? 3 : 2), width = values.dim(turned ? 2 : 3);
  const Lines lines = linesOf(layout.view(), turned ? Axis::Columns : Axis::Rows);

  // The longest line must fit in the half of the bound that regrouping leaves, and a product has a
  // copy of its strips. Parts that are narrower than a block would save little.
  size_t fit = std::max(builder.bound / (4 * longestOf(lines) * width * bytes), height);
  if (needsRounds(builder, right, width, right.numElements() * bytes)) {
    // A round holds one part of the operand and of the result, and any values of its own.
    const size_t own = batch > 1 ? values.numElements() / batch * bytes : 0;
    const size_t room = builder.boundOnTables() - std::min(own, builder.boundOnTables());
    const size_t perColumn = (builder.strips(right, width).dim(1) * width + lines.size() * height);
    if (const size_t most = room / (perColumn * bytes); most >= kLeastColumns)
      fit = std::min(fit, most);
  }
  const Parts parts = Parts::atMost(fit, n);
  const size_t columns = parts.columns, padded = parts.count * columns;
  const Tensor out = denseFirst
                         ? transposed(builder.variable(type, {batch, lines.size(), padded, height}))
                         : builder.variable(type, {batch, lines.size(), height, padded});
  const size_t copies = batch > 1 ? parts.count : 1; // all samples can share a table of one
  const Tensor forEachPart =
      values.reshape({batch, 1, values.dim(1), height * width})
          .broadcast(copies, 1)
          .reshape({batch * copies, values.dim(1), values.dim(2), values.dim(3)});

  const Allocate forStrips = [&](const Builder &build, size_t groups, size_t length) {
    return denseFirst
               ? flipped(build.leftOperand({type, type, groups, columns, length * width, height}))
               : build.rightOperand({type, type, groups, height, length * width, columns});
  };
  const Sweep sweep{
      lines,
      {{forEachPart, By::Block}, {parts.strips(builder, right, width), By::Crossing, forStrips}},
      {{parts.split(out), By::Line}},
      height * columns * sizeof(float),
      width * (height + columns) * bytes};
  run(builder, layout.view(), sweep, [&](const Builder &build, const Pass &pass) {
    build.fillMasked(pass.in[0], pass.kept, 0);
    // With a line's blocks side by side, the product itself sums along the line.
    const Tensor weights = sideBySide(turned ? transposed(pass.in[0]) : pass.in[0]);
    const Tensor strips = stacked(pass.in[1]);
    return Tensors{denseFirst ? flipped(build.multiply(flipped(strips), flipped(weights), type))
                              : build.multiply(weights, strips, type)};
  });
  const Tensor result = joinStrips(out, groups, rows).slice(0, n, 3);
  return denseFirst ? transposed(result) : result;
}

} // namespace popsparse_py
