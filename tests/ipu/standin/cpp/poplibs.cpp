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

// The mapping of a sliceable tensor, by which slices know one.
struct Sliceable {
  size_t rowLength, piece;
  void operator()(Range range, Load &load) const { inPieces(rowLength, piece)(range, load); }
};

void checkSlicing(const Tensor &table, const Tensor &offsets, const Shape &offsetShape,
                  const Shape &dims, const Shape &sizes) {
  const Sliceable *mapping = table.whole() ? table.whole()->mapping.target<Sliceable>() : nullptr;
  require(mapping && table.shape() == Shape{table.dim(0), mapping->rowLength} && dims == Shape{0} &&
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
  tensor.whole()->mapping = inPieces(size, std::max<size_t>(8 * grains, 128) / bytes);
}

unsigned poputil::detectInnermostGrouping(const Graph &, const Tensor &tensor) {
  if (tensor.shape().back() < 2 || !tensor.numElements())
    return 1;
  std::vector<std::pair<Variable *, size_t>> places;
  for (const size_t n : {0, 1})
    tensor.visit({n, n + 1}, [&](Variable &variable, Range at) {
      places.push_back({&variable, at.begin - n});
    });
  return places[0] == places[1] ? 2 : 1;
}

Tensor poplin::matMulGrouped(Graph &graph, const Tensor &a, const Tensor &b, Sequence &prog,
                             const Type &outputType, const DebugContext &,
                             const poplar::OptionFlags &options, PlanningCache *cache) {
  require(a.shape().size() == 3 && b.shape().size() == 3 && a.dim(0) == b.dim(0) &&
              a.dim(2) == b.dim(1),
          "matMulGrouped of mismatched shapes");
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
  const Tensor out = linear(graph, outputType, {groups, m, n});
  addCall("matMulGrouped", prog, {a, b}, out, compute,
          [=] { return Load(tiles, ceilDiv(bytes, tiles)); });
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
  table.whole()->mapping = Sliceable{shape[1], piece};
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
  prog.add(Step{Step::Compute, {table, row, offset}, table, run, [&graph, table] {
                  return besideTheTable(graph, table, 1);
                }});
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
  addCall(
      "multiSlice", prog, {table, offsets}, out, [=] { return rowsAt(table, offsets); }, scratch);
  return out.reshape({count, 1, length});
}
