#include "buckets.hpp"

#include <algorithm>

#include <poputil/TileMapping.hpp>

#include "stages.hpp"
#include "storage.hpp"

namespace popsparse_py::detail {
namespace {

using poplar::Tensor;
using std::size_t;

// Each bucket is a product to plan, and its code on every tile. That is worse than moving this many
// bytes of padding to each tile, which takes a few microseconds.
constexpr size_t kPaddingBytesPerBucket = 32 * 1024;
// A slot counts as at least this, since each is a view to compile, and a piece to exchange.
constexpr size_t kLeastSlotBytes = 4096;

// Bool [1, tiles + 2, height, width]: the layout's tiles, then a full one and an empty one.
Tensor tilePool(const Builder &builder, const LayoutView &layout) {
  const size_t tiles = layout.numTiles, elements = layout.blockElements();
  const auto kept = std::make_unique<bool[]>((tiles + 2) * elements);
  for (size_t tile = 0; tile < tiles; ++tile)
    for (size_t bit = 0; bit < elements; ++bit)
      kept[tile * elements + bit] =
          layout.tiles[tile * layout.tileBytes() + bit / 8] >> bit % 8 & 1;
  std::fill_n(&kept[tiles * elements], elements, true);
  const Shape shape{1, tiles + 2, size_t(layout.blockHeight), size_t(layout.blockWidth)};
  const Tensor pool = builder.graph.addConstant(
      poplar::BOOL, shape, static_cast<const bool *>(kept.get()), builder.debug);
  poputil::mapTensorLinearly(builder.graph, pool);
  return pool;
}

Indices tilesOf(const LayoutView &layout, const Lines &lines, const Bucket &bucket) {
  Indices tiles;
  for (const size_t line : bucket.lines) {
    for (const Slot &slot : lines[line]) {
      const std::int32_t tile = layout.tileIds[slot.block];
      tiles.push_back(tile == kFullTile ? layout.numTiles : tile);
    }
    tiles.insert(tiles.end(), bucket.length - lines[line].size(), layout.numTiles + 1);
  }
  return tiles;
}

// Padding repeats a line's last slot.
Indices rowsOf(By by, const Sweep &sweep, const Bucket &bucket) {
  const Lines &lines = sweep.lines;
  Indices rows;
  if (by == By::Line) {
    for (const size_t line : bucket.lines)
      rows.push_back(sweep.origins.empty() ? line : sweep.origins[line]);
    return rows;
  }
  for (const size_t line : bucket.lines)
    for (size_t n = 0; n < bucket.length; ++n) {
      const Slot &slot = lines[line][std::min(n, lines[line].size() - 1)];
      rows.push_back(by == By::Block ? slot.block : slot.crossing);
    }
  return rows;
}

// Pairs results with operands of their form, each of which a loop reads only once.
void reuseBuffers(std::vector<Access> &accesses, const Tensors &operands, const Tensors &results) {
  std::vector<bool> taken(operands.size());
  for (size_t n = 0; n < results.size(); ++n) {
    Access &result = accesses[operands.size() + n];
    for (size_t m = 0; m < operands.size() && !result.replaces; ++m)
      if (!taken[m] && !accesses[m].repeats && accesses[m].perLine == result.perLine &&
          accesses[m].rowBytes == result.rowBytes &&
          operands[m].elementType() == results[n].elementType()) {
        result.replaces = m;
        taken[m] = true;
      }
  }
}

void fillEmptyLines(const Builder &builder, const Lines &lines, const Table &result) {
  Indices empty;
  for (size_t line = 0; line < lines.size(); ++line)
    if (lines[line].empty())
      empty.push_back(line);
  if (result.by != By::Line || empty.empty())
    return;
  builder.fill(gather(result.tensor.dimShuffle({1, 0, 2, 3}), empty), result.ofEmptyLines);
}

size_t rowBytesOf(const Builder &builder, const Tensor &table) {
  return table.dim(2) * table.dim(3) * builder.bytesOf(table.elementType());
}

// The slots of padding that a further bucket must save.
size_t worthABucket(const Builder &builder, const Sweep &sweep, size_t samples) {
  size_t slotBytes = sweep.workPerSlot;
  for (const Table &operand : sweep.operands)
    if (operand.tensor.valid() && operand.by != By::Line)
      slotBytes += rowBytesOf(builder, operand.tensor);
  return kPaddingBytesPerBucket * builder.graph.getTarget().getNumTiles() /
         std::max(samples * slotBytes, kLeastSlotBytes);
}

} // namespace

void runBuckets(const Builder &builder, const LayoutView &layout, const Sweep &sweep, size_t rounds,
                const Body &body) {
  const size_t samples = sweep.samples();
  Tensor pool;
  for (const Bucket &bucket :
       bucketsOf(sweep.lines, worthABucket(builder, sweep, rounds * samples))) {
    const size_t lines = bucket.lines.size();
    Demand demand{samples, lines, {}, sweep.workPerLine + bucket.length * sweep.workPerSlot};
    Tensors operands, results;
    std::vector<Allocate> allocators;
    const auto add = [&](Tensors &tables, const Tensor &table, const Indices &rows, bool repeats) {
      demand.accesses.push_back({rows, rows.size() / lines, rowBytesOf(builder, table),
                                 pieceBytesOf(builder, table), table.dim(1), repeats,
                                 table.dim(0) == 1});
      tables.push_back(table);
    };
    for (const Table &operand : sweep.operands)
      if (operand.tensor.valid()) {
        add(operands, operand.tensor, rowsOf(operand.by, sweep, bucket),
            operand.by == By::Crossing);
        allocators.push_back(operand.allocate);
      }
    const Indices tiles = tilesOf(layout, sweep.lines, bucket);
    const bool masks = sweep.needsMask || distinct(tiles) != Indices{size_t(layout.numTiles)};
    if (masks && !pool.valid())
      pool = tilePool(builder, layout);
    if (masks)
      add(operands, pool, tiles, true);
    for (const Table &result : sweep.results)
      add(results, result.tensor, rowsOf(result.by, sweep, bucket), false);
    reuseBuffers(demand.accesses, operands, results);

    const auto compute = [&](const Builder &inPass, const Tensors &parts) {
      Pass pass{{}, masks ? parts.back() : Tensor()};
      auto part = parts.begin();
      for (const Table &operand : sweep.operands)
        pass.in.push_back(operand.tensor.valid() ? *part++ : Tensor());
      return body(inPass, pass);
    };
    const Schedule schedule =
        scheduleFor(demand, builder.bound, builder.graph.getTarget().getNumTiles());
    const auto allocate = [&](size_t n, size_t groups) {
      return n < allocators.size() && allocators[n] ? allocators[n](builder, groups, bucket.length)
                                                    : Tensor();
    };
    runStages(builder, schedule, demand.accesses, operands, results, allocate, compute);
  }
  for (const Table &result : sweep.results)
    fillEmptyLines(builder, sweep.lines, result);
}

} // namespace popsparse_py::detail
