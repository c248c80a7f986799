// Products, reductions and slices, with the tile mappings of their results.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "calls.hpp"

using namespace standin;
using poplar::DebugContext;
using poplar::Graph;
using poplar::Tensor;
using poplar::Type;
using poplar::program::Sequence;
using std::size_t;

namespace {

size_t bytesOf(const Graph &graph, const Tensor &tensor) {
  return graph.getTarget().getTypeSize(tensor.elementType());
}

Tensor linear(Graph &graph, Type type, const Shape &shape) {
  const Tensor tensor = graph.addVariable(type, shape);
  poputil::mapTensorLinearly(graph, tensor);
  return tensor;
}

// poplin's planner is not modelled. These are the orders in memory that it gives operands and
// results for its usual vertices, with a grain of 32 bytes of the summed dimension
// (Convolution.cpp).
constexpr size_t kGrainBytes = 32, kChannels = 16;

size_t grainOf(const Graph &graph, Type type, size_t depth) {
  return std::gcd(depth, kGrainBytes / graph.getTarget().getTypeSize(type));
}

// [groups, rows, columns], stored as [groups][columns / width][rows][width].
Tensor inColumns(Graph &graph, Type type, const Shape &shape, size_t width) {
  return linear(graph, type, {shape[0], shape[2] / width, shape[1], width})
      .dimShuffle({0, 2, 1, 3})
      .reshape(shape);
}

Tensor leftOperand(Graph &graph, Type type, const Shape &shape) {
  return inColumns(graph, type, shape, grainOf(graph, type, shape[2]));
}

// [groups, k, n], stored as small matrices, each of which may be transposed.
Tensor rightOperand(Graph &graph, Type type, const Shape &shape, bool hasKInnermost = true) {
  const size_t grain = grainOf(graph, type, shape[1]), width = std::gcd(shape[2], kChannels);
  const Shape stored{shape[0], shape[2] / width, shape[1] / grain, hasKInnermost ? width : grain,
                     hasKInnermost ? grain : width};
  return linear(graph, type, stored)
      .dimShuffle({0, 2, hasKInnermost ? 4u : 3u, 1, hasKInnermost ? 3u : 4u})
      .reshape(shape);
}

// An operand is copied into that order, or else into small matrices that vertices then transpose
// (popops/Rearrange.cpp). `operand` and `wanted` are [groups, k, n].
void addRearrangement(Traffic &traffic, Graph &scratch, const Tensor &operand,
                      const Tensor &wanted) {
  const Tensor turned = rightOperand(scratch, operand.elementType(), operand.shape(), false);
  traffic.addCopy(operand, runsOf(operand, turned) < runsOf(operand, wanted) ? turned : wanted);
}

void checkProduct(const Shape &a, const Shape &b) {
  require(a.size() == 3 && b.size() == 3 && a[0] == b[0] && a[2] == b[1],
          "matMulGrouped of mismatched shapes");
}

void checkSlicing(const Tensor &table, const Tensor &offsets, const Shape &offsetShape,
                  const Shape &dims, const Shape &sizes) {
  const Mapping *mapping = table.whole() ? &table.whole()->mapping : nullptr;
  require(mapping && mapping->isSliceable &&
              table.shape() == Shape{table.dim(0), mapping->rowLength} && dims == Shape{0} &&
              sizes == Shape{1},
          "only rows of a sliceable matrix can be sliced");
  require(offsets.elementType() == poplar::UNSIGNED_INT && offsets.shape() == offsetShape,
          "offsets must be unsigned, with one for each sliced dimension");
}

Cells::const_iterator rowAt(const Tensor &table, double offset) {
  require(offset < table.dim(0), "an offset is out of range");
  return table.cells().begin() + size_t(offset) * table.dim(1);
}

Values rowsAt(const Tensor &table, const Tensor &offsets) {
  Values values;
  for (const double offset : read(offsets))
    std::for_each_n(rowAt(table, offset), table.dim(1),
                    [&](const Cell *cell) { values.push_back(cell->value); });
  return values;
}

// Vertices run on the tiles of the table's first row, so rows from elsewhere need a copy there.
Load besideTheTable(const Graph &graph, const Tensor &table, size_t rows) {
  return scaled(elementsOf(graph, table.slice(0, 1, 0)), rows * bytesOf(graph, table));
}

void addIota(const Tensor &out, Type type, double first, Sequence &prog) {
  require(out.elementType() == type && out.shape().size() == 1, "iota needs a vector of its type");
  addCall("iota", prog, {}, out, [=] {
    Values values(out.numElements());
    std::iota(values.begin(), values.end(), first);
    return values;
  });
}

} // namespace

// poputil/TileMapping.cpp: grains of 8 bytes, and 128 bytes or more on a tile.
void poputil::mapTensorLinearly(Graph &graph, const Tensor &tensor) {
  require(tensor.whole(), "only a whole variable can be mapped");
  const size_t bytes = bytesOf(graph, tensor), size = tensor.numElements();
  const size_t grains = ceilDiv(size * bytes, 8 * graph.getTarget().getNumTiles());
  tensor.whole()->mapping = {size, std::max<size_t>(8 * grains, 128) / bytes};
}

Tensor poplin::createMatMulGroupedInputLHS(Graph &graph, const Type &type, const Type &,
                                           const Shape &a, const Shape &b, const DebugContext &,
                                           const poplar::OptionFlags &, PlanningCache *) {
  checkProduct(a, b);
  return leftOperand(graph, type, a);
}

Tensor poplin::createMatMulGroupedInputRHS(Graph &graph, const Type &type, const Type &,
                                           const Shape &a, const Shape &b, const DebugContext &,
                                           const poplar::OptionFlags &, PlanningCache *) {
  checkProduct(a, b);
  return rightOperand(graph, type, b);
}

Tensor poplin::matMulGrouped(Graph &graph, const Tensor &a, const Tensor &b, Sequence &prog,
                             const Type &outputType, const DebugContext &,
                             const poplar::OptionFlags &options, PlanningCache *cache) {
  checkProduct(a.shape(), b.shape());
  require(a.elementType() == b.elementType() && a.elementType() != poplar::BOOL,
          "matMulGrouped of mismatched types");
  for (const auto &[key, value] : options)
    ++counters()[key + "=" + value];
  ++counters()["cache=" + (cache ? cache->name : "none")];
  const size_t groups = a.dim(0), m = a.dim(1), k = a.dim(2), n = b.dim(2);
  const auto compute = [=] {
    counters()["multiply-adds"] += groups * m * k * n;
    const Values left = computed(read(a), a.elementType()),
                 right = computed(read(b), b.elementType());
    std::vector<float> sums(groups * m * n); // Partials are float, whatever the options.
    for (size_t row = 0; row < groups * m; ++row)
      for (size_t inner = 0; inner < k; ++inner)
        for (size_t col = 0; col < n; ++col)
          sums[row * n + col] +=
              float(left[row * k + inner]) * float(right[(row / m * k + inner) * n + col]);
    return computed(Values(sums.begin(), sums.end()), outputType);
  };
  // Assumed of the planner: one copy of each operand, and float partials, evenly on all tiles.
  const size_t tiles = graph.getTarget().getNumTiles();
  const size_t bytes = groups * ((m + n) * k * bytesOf(graph, a) + m * n * sizeof(float));
  const Tensor out = inColumns(graph, outputType, {groups, m, n}, std::gcd(n, kChannels));
  const auto exchange = [=](Traffic &traffic) {
    Graph scratch;
    const Tensor left = leftOperand(scratch, a.elementType(), a.shape());
    addRearrangement(traffic, scratch, a.dimShuffle({0, 2, 1}), left.dimShuffle({0, 2, 1}));
    addRearrangement(traffic, scratch, b, rightOperand(scratch, b.elementType(), b.shape()));
  };
  addCall(
      "matMulGrouped", prog, {a, b}, out, compute,
      [=] { return Load(tiles, ceilDiv(bytes, tiles)); }, exchange);
  return out;
}

void popops::iota(Graph &, const Tensor &out, unsigned first, Sequence &prog,
                  const DebugContext &) {
  addIota(out, poplar::UNSIGNED_INT, first, prog);
}

void popops::iota(Graph &, const Tensor &out, int first, Sequence &prog, const DebugContext &) {
  addIota(out, poplar::INT, first, prog);
}

Tensor popops::reduce(Graph &graph, const Tensor &in, const Type &outType, const Shape &dims,
                      Operation operation, Sequence &prog, const DebugContext &) {
  require(operation == Operation::ADD || outType == in.elementType(), "MAX cannot change type");
  require((operation == Operation::LOGICAL_OR) == (in.elementType() == poplar::BOOL),
          "bool reduces only by LOGICAL_OR");
  Shape shape;
  std::vector<unsigned> order;
  for (unsigned axis = 0; axis < in.shape().size(); ++axis)
    if (!std::count(dims.begin(), dims.end(), axis)) {
      order.push_back(axis);
      shape.push_back(in.dim(axis));
    }
  order.insert(order.end(), dims.begin(), dims.end());
  const Tensor rows = in.dimShuffle(order), out = linear(graph, outType, shape);
  addCall("reduce", prog, {in}, out, [=] {
    const Values values = read(rows);
    std::vector<float> totals(product(shape), operation == Operation::ADD ? 0 : -INFINITY);
    const size_t length = values.size() / totals.size();
    for (size_t n = 0; n < values.size(); ++n) {
      float &total = totals[n / length];
      total = operation == Operation::ADD ? total + values[n] : std::fmax(total, values[n]);
    }
    return Values(totals.begin(), totals.end());
  });
  return out;
}

// popops/DynamicSlice.cpp. It starts at a tile that it gets from a hash; tile 0 is the worst case.
Tensor popops::createSliceableTensor(Graph &graph, const Type &type, const Shape &shape,
                                     const Shape &dims, const Shape &sizes, size_t minGrainSize,
                                     const DebugContext &) {
  require(shape.size() == 2 && dims == Shape{0} && sizes == Shape{1}, "only rows can be sliced");
  const Tensor table = graph.addVariable(type, shape);
  size_t piece = std::max(ceilDiv(shape[1], graph.getTarget().getNumTiles()), minGrainSize);
  if (const size_t atom = 4 / bytesOf(graph, table); minGrainSize >= atom)
    piece = ceilDiv(piece, atom) * atom;
  table.whole()->mapping = {shape[1], piece, true};
  return table;
}

Tensor popops::dynamicSlice(Graph &graph, const Tensor &table, const Tensor &offset,
                            const Shape &dims, const Shape &sizes, Sequence &prog,
                            const DebugContext &) {
  checkSlicing(table, offset, {1}, dims, sizes);
  const Tensor out = graph.addVariable(table.elementType(), {1, table.dim(1)});
  out.whole()->mapping = alike(table);
  addCall("dynamicSlice", prog, {table, offset}, out, [=] { return rowsAt(table, offset); });
  return out;
}

void popops::dynamicUpdate(Graph &graph, const Tensor &table, const Tensor &row,
                           const Tensor &offset, const Shape &dims, const Shape &sizes,
                           Sequence &prog, const DebugContext &) {
  checkSlicing(table, offset, {1}, dims, sizes);
  require(row.shape() == Shape{1, table.dim(1)} && row.elementType() == table.elementType(),
          "dynamicUpdate of mismatched shapes or types");
  requireWriteable(table);
  const auto run = [=] {
    auto target = rowAt(table, read(offset)[0]);
    for (const Cell *cell : row.cells())
      **target++ = *cell;
  };
  prog.add(Step{Step::Compute,
                {table, row, offset},
                table,
                run,
                [&graph, table] { return besideTheTable(graph, table, 1); },
                [=](Traffic &traffic) { traffic.addCopy(row, table.slice(0, 1, 0)); }});
}

Tensor popops::multiSlice(Graph &graph, const Tensor &table, const Tensor &offsets,
                          const Shape &dims, const Shape &sizes, Sequence &prog, const SlicePlan &,
                          const poplar::OptionFlags &, const DebugContext &) {
  const size_t count = offsets.dim(0), length = table.dim(1);
  checkSlicing(table, offsets, {count, 1}, dims, sizes);
  const Tensor out = createSliceableTensor(graph, table.elementType(), {count, length}, {0}, {1});
  const auto scratch = [&graph, table, count] {
    Load load(graph.getTarget().getNumTiles(), count * sizeof(unsigned)); // each has all offsets
    return load += besideTheTable(graph, table, count);
  };
  const auto exchange = [=](Traffic &traffic) {
    traffic.addCopy(table.slice(0, 1, 0).broadcast(count, 0), out);
  };
  addCall(
      "multiSlice", prog, {table, offsets}, out, [=] { return rowsAt(table, offsets); }, scratch,
      exchange);
  return out.reshape({count, 1, length});
}
