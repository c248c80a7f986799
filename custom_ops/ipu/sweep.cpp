// Stages copy a strip once for each block that meets it. If it lies in short pieces, as a few
// columns of a matrix do, each copy costs much code. So such an operand is first regrouped, once,
// into whole strips. If that takes too much memory, it is done for a few samples at a time, in
// rounds that share the code of all the stages.
#include "sweep.hpp"

#include <algorithm>

#include "buckets.hpp"
#include "schedule.hpp"
#include "storage.hpp"

namespace popsparse_py::detail {
namespace {

using poplar::Tensor;
using std::size_t;

size_t bytesOf(const Builder &builder, const Tensor &table) {
  return table.numElements() * builder.bytesOf(table.elementType());
}

// Whether regrouping saves more pieces than it costs.
bool isScattered(const Builder &builder, const Sweep &sweep, const Table &operand) {
  const Tensor &table = operand.tensor;
  if (!table.valid() || !table.numElements() || Storage(table).keepsWhole(table))
    return false;
  size_t uses = 0;
  for (const auto &line : sweep.lines)
    uses += operand.by == By::Line ? !line.empty() : line.size();
  const size_t rows = table.dim(1), tiles = builder.graph.getTarget().getNumTiles();
  const size_t piece = pieceBytesOf(builder, table), bytes = bytesOf(builder, table);
  return bytes / rows * uses / piece >
         bytes / std::min(piece, kGrainBytes) + kPiecesPerStep * tiles;
}

// A new table for some of the samples of another.
Tensor tableLike(const Builder &builder, const Tensor &table, size_t samples, bool regroups) {
  const Storage own(table);
  const Tensor flat =
      builder.variable(table.elementType(), {table.numElements() / table.dim(0) * samples});
  return (regroups ? own.forProducts(builder, table.elementType()) : own)
      .restored(flat, samples, table.dim(1));
}

void runAtOnce(const Builder &builder, const LayoutView &layout, Sweep sweep,
               const std::vector<bool> &scattered, const Body &body) {
  size_t held = 0;
  // Backwards, since operands by crossing come later, and gain more.
  for (size_t n = scattered.size(); n--;)
    if (Tensor &table = sweep.operands[n].tensor;
        scattered[n] && held + bytesOf(builder, table) <= builder.boundOnTables()) {
      const Tensor regrouped = tableLike(builder, table, table.dim(0), true);
      builder.copy(table, regrouped);
      table = regrouped;
      held += bytesOf(builder, table);
    }
  runBuckets({builder, builder.prog, builder.bound - held}, layout, sweep, 1, body);
}

// The most samples that divide them all and whose tables fit, or else 0.
size_t samplesInARound(const Builder &builder, const Sweep &sweep) {
  const size_t samples = sweep.samples();
  size_t bytes = 0;
  for (const auto *tables : {&sweep.operands, &sweep.results})
    for (const Table &table : *tables)
      if (table.tensor.valid() && table.tensor.dim(0) == samples)
        bytes += bytesOf(builder, table.tensor) / samples;
  size_t count = std::min(samples, builder.boundOnTables() / bytes);
  while (count && samples % count)
    --count;
  return count;
}

void runInRounds(const Builder &builder, const LayoutView &layout, const Sweep &sweep,
                 const std::vector<bool> &scattered, size_t count, const Body &body) {
  const size_t samples = sweep.samples();
  const auto isOwn = [&](const Table &x) { return x.tensor.valid() && x.tensor.dim(0) == samples; };
  poplar::program::Sequence prog;
  Sweep round = sweep;
  size_t held = 0;
  for (size_t n = 0; n < round.operands.size(); ++n)
    if (Table &operand = round.operands[n]; isOwn(operand)) {
      operand.tensor = tableLike(builder, operand.tensor, count, scattered[n]);
      held += bytesOf(builder, operand.tensor);
    }
  for (Table &result : round.results)
    if (isOwn(result)) {
      result.tensor = tableLike({builder, prog, builder.bound}, result.tensor, count, false);
      held += bytesOf(builder, result.tensor);
    }
  runBuckets({builder, prog, builder.bound - held}, layout, round, samples / count, body);

  const poplar::Function shared = builder.graph.addFunction(prog);
  for (size_t first = 0; first < samples; first += count) {
    const auto part = [&](const Table &x) { return x.tensor.slice(first, first + count, 0); };
    for (size_t n = 0; n < round.operands.size(); ++n)
      if (isOwn(sweep.operands[n]))
        builder.copy(part(sweep.operands[n]), round.operands[n].tensor);
    builder.prog.add(poplar::program::Call(shared, builder.debug));
    for (size_t n = 0; n < round.results.size(); ++n)
      if (isOwn(sweep.results[n]))
        builder.copy(round.results[n].tensor, part(sweep.results[n]));
  }
}

} // namespace

size_t Sweep::samples() const {
  size_t most = 1;
  for (const Table &operand : operands)
    most = std::max(most, operand.tensor.valid() ? operand.tensor.dim(0) : 1);
  return most;
}

void run(const Builder &builder, const LayoutView &layout, const Sweep &sweep, const Body &body) {
  std::vector<bool> scattered;
  size_t bytes = 0;
  for (const Table &operand : sweep.operands) {
    scattered.push_back(isScattered(builder, sweep, operand));
    bytes += scattered.back() ? bytesOf(builder, operand.tensor) : 0;
  }
  const bool accumulates = sweep.results.front().tensor.dim(0) < sweep.samples();
  const size_t count = accumulates                       ? 1
                       : bytes > builder.boundOnTables() ? samplesInARound(builder, sweep)
                                                         : 0;
  if (count)
    runInRounds(builder, layout, sweep, scattered, count, body);
  else
    runAtOnce(builder, layout, sweep, scattered, body);
}

} // namespace popsparse_py::detail
