#include "stages.hpp"

#include <algorithm>
#include <utility>

#include <popops/DynamicSlice.hpp>
#include <poputil/TileMapping.hpp>

#include "storage.hpp"

namespace popsparse_py::detail {
namespace {

using poplar::Tensor;
using poplar::program::Sequence;
using std::size_t;
namespace pe = popops::expr;

template <class Values>
Tensor offsetsOf(const Builder &builder, const Shape &shape, Values values) {
  const Tensor offsets =
      builder.graph.addConstant(poplar::UNSIGNED_INT, shape, values, builder.debug);
  poputil::mapTensorLinearly(builder.graph, offsets);
  return offsets;
}

// Each row lies on the tiles in the same way, so slicing one moves no other.
Tensor sliceable(const Builder &builder, const poplar::Type &type, size_t rows, size_t length) {
  return popops::createSliceableTensor(builder.graph, type, {rows, length}, {0}, {1},
                                       kAtomBytes / builder.bytesOf(type), builder.debug);
}

Tensor linear(const Builder &builder, const poplar::Type &type, size_t size) {
  const Tensor tensor = builder.graph.addVariable(type, {size}, builder.debug);
  poputil::mapTensorLinearly(builder.graph, tensor);
  return tensor;
}

// The programs of a bucket that all its stages share: a loop of passes, and what comes around it.
struct Shared {
  const Builder &before, &pass, &after;
  Tensor counter;
};

// Carries one table between its place and the passes, through a buffer that holds a stage's rows.
// Every stage has its own copies, so the buffer keeps the table's order, and their pieces are long.
// Any finer rearrangement is left to the shared code.
class Channel {
public:
  Channel(const Tensor &table, const Access &access, const Schedule &schedule, size_t capacity)
      : access_(access), schedule_(schedule), capacity_(capacity), a_(table.dim(2)),
        b_(table.dim(3)), samples_(access.isShared ? 1 : schedule.samples),
        type_(table.elementType()), storage_(table) {
    const size_t sets = table.dim(0) / samples_, rows = table.dim(1);
    table_ = storage_.flattened(table)
                 .reshape({sets, samples_, rows, a_ * b_})
                 .dimShuffle({0, 2, 1, 3})
                 .reshape({sets * rows, samples_, a_ * b_});
  }

  // An operand's part of a stage that is one pass. `wanted` may be invalid.
  Tensor readWhole(const Builder &builder, const Tensor &wanted) {
    if (wanted.valid()) {
      const Tensor part = wanted.reshape({groups(), access_.perLine, a_, b_});
      if (schedule_.stages == 1 ? Storage(part).isTransposed() == storage_.isTransposed()
                                : storage_.keepsWhole(part)) {
        buffer_ = storage_.flattened(part);
        return part;
      }
    }
    buffer_ = linear(builder, type_, groups() * access_.perLine * a_ * b_);
    return asPart(buffer_);
  }

  // An operand's part of a loop's pass. `owner` may have its offsets already.
  Tensor readSlice(const Shared &shared, const Channel &owner) {
    const Builder &pass = shared.pass;
    const size_t slots = schedule_.perPass * access_.perLine;
    const auto slice = [&](const Tensor &rows) {
      return popops::dynamicSlice(pass.graph, rows, shared.counter, {0}, {1}, pass.prog,
                                  pass.debug);
    };
    buffer_ = dealt_ =
        capacity_ ? sliceable(pass, type_, capacity_, samples_ * a_ * b_)
                  : sliceable(pass, type_, schedule_.passes, slots * schedule_.samples * a_ * b_);
    if (schedule_.stages > 1) {
      buffer_ = linear(pass, type_, dealt_.numElements());
      shared.before.copy(buffer_, dealt_.flatten());
    }
    if (!capacity_)
      return asPart(slice(dealt_));
    if (&owner == this) {
      allOffsets_ = offsetsOfAllStages(pass);
      const Tensor offsets = sliceable(pass, poplar::UNSIGNED_INT, schedule_.passes, slots);
      stageOffsets_ = linear(pass, poplar::UNSIGNED_INT, offsets.numElements());
      shared.before.copy(stageOffsets_, offsets.flatten());
      passOffsets_ = slice(offsets).reshape({slots, 1});
    }
    const Tensor found =
        popops::multiSlice(pass.graph, dealt_, owner.passOffsets_, {0}, {1}, pass.prog,
                           popops::SlicePlan(), poplar::OptionFlags(), pass.debug);
    const Tensor ordered = bySample(found, schedule_.perPass).flatten();
    if (samples_ == schedule_.samples)
      return asPart(ordered);
    const Tensor copies = pass.variable(type_, ordered.shape());
    pass.copy(ordered, copies);
    return asPart(copies);
  }

  // A result's part of the pass.
  void write(const Shared &shared, const Tensor &result, const std::vector<Channel> &sources) {
    const Builder &pass = shared.pass;
    const Tensor part = result.reshape({groups(), access_.perLine, a_, b_});
    buffer_ = storage_.flattened(part);
    if (schedule_.passes > 1) {
      const Tensor row = buffer_.reshape({1, part.numElements()});
      if (access_.replaces) {
        buffer_ = sources[*access_.replaces].dealt_;
      } else {
        buffer_ = sliceable(pass, type_, schedule_.passes, part.numElements());
        shared.before.prog.add(poplar::program::WriteUndef(buffer_, pass.debug));
      }
      popops::dynamicUpdate(pass.graph, buffer_, row, shared.counter, {0}, {1}, pass.prog,
                            pass.debug);
    }
    if (schedule_.stages > 1 && (schedule_.passes > 1 || !storage_.keepsWhole(part))) {
      const Tensor inOrder = linear(pass, type_, buffer_.numElements());
      shared.after.copy(buffer_.flatten(), inOrder);
      buffer_ = inOrder;
    }
  }

  size_t groups() const { return schedule_.perPass * schedule_.samples; }

  void load(const Builder &builder, size_t stage) const {
    const Indices rows = rowsOfStage(access_, schedule_, stage);
    if (!capacity_)
      return builder.copy(bySample(gather(table_, rows), schedule_.perStage()).flatten(),
                          buffer_.flatten());
    if (allOffsets_.valid())
      builder.copy(allOffsets_.slice(stage, stage + 1, 0).flatten(), stageOffsets_);
    Indices held = distinct(rows);
    held.resize(capacity_, held.back());
    builder.copy(gather(table_, held).flatten(), buffer_.flatten());
  }

  void store(const Builder &builder, size_t stage) const {
    const Indices rows = rowsOfStage(access_, schedule_, stage);
    const size_t items =
        std::min(schedule_.perStage(), schedule_.items - stage * schedule_.perStage());
    Indices slots, places;
    for (size_t slot = 0; slot < items * access_.perLine; ++slot)
      if (!slot || rows[slot] != rows[slot - 1]) {
        slots.push_back(slot);
        places.push_back(rows[slot]);
      }
    const Tensor bySlot =
        buffer_.reshape({schedule_.perStage(), samples_, access_.perLine, a_ * b_})
            .dimShuffle({0, 2, 1, 3})
            .reshape({rows.size(), samples_, a_ * b_});
    builder.copy(gather(bySlot, slots), gather(table_, places));
  }

private:
  Tensor asPart(const Tensor &flat) const {
    return storage_.restored(flat, groups(), access_.perLine);
  }

  // One constant, since each of many small ones would lie on the first tiles.
  Tensor offsetsOfAllStages(const Builder &builder) const {
    std::vector<unsigned> offsets;
    for (size_t stage = 0; stage < schedule_.stages; ++stage) {
      const Indices rows = rowsOfStage(access_, schedule_, stage), held = distinct(rows);
      for (const size_t row : rows)
        offsets.push_back(std::lower_bound(held.begin(), held.end(), row) - held.begin());
    }
    const Shape shape{schedule_.stages, offsets.size() / schedule_.stages};
    return offsetsOf(builder, shape, std::as_const(offsets).data());
  }

  // The table's rows for some items, as [items, samples of a set, slots of a line, a * b].
  Tensor bySample(const Tensor &rows, size_t items) const {
    return rows.reshape({items, access_.perLine, samples_, a_ * b_})
        .dimShuffle({0, 2, 1, 3})
        .broadcast(schedule_.samples / samples_, 1);
  }

  const Access &access_;
  const Schedule &schedule_;
  size_t capacity_, a_, b_, samples_;
  poplar::Type type_;
  Storage storage_;
  Tensor table_;                                   // [sets * rows, samples, a * b]
  Tensor buffer_, dealt_;                          // the second is what a loop slices
  Tensor allOffsets_, stageOffsets_, passOffsets_; // into the buffer, if its rows are looked up
};

} // namespace

void runStages(const Builder &builder, const Schedule &schedule,
               const std::vector<Access> &accesses, const Tensors &operands, const Tensors &results,
               const Wanted &wanted, const Compute &compute) {
  Sequence stageProg, passProg, lastProg;
  const Builder stage(builder, stageProg, builder.bound), pass(builder, passProg, builder.bound),
      last(builder, lastProg, builder.bound);
  Shared shared{stage, pass, last, {}};
  const bool loops = schedule.passes > 1;
  if (loops) {
    shared.counter = stage.variable(poplar::UNSIGNED_INT, {1});
    stage.copy(offsetsOf(stage, {1}, 0u), shared.counter);
  }

  std::vector<Channel> sources, targets;
  Tensors parts;
  for (size_t n = 0; n < operands.size(); ++n) {
    Channel &source =
        sources.emplace_back(operands[n], accesses[n], schedule, schedule.capacities[n]);
    parts.push_back(loops ? source.readSlice(shared, sources[ownerOfOffsets(accesses, schedule, n)])
                          : source.readWhole(pass, wanted(n, source.groups())));
  }
  parts = compute(pass, parts);
  for (size_t n = 0; n < results.size(); ++n) {
    targets.emplace_back(results[n], accesses[operands.size() + n], schedule, 0);
    targets.back().write(shared, parts[n], sources);
  }

  if (loops) {
    pass.mapInPlace(pe::Add(pe::_1, pe::Const(1u)), {shared.counter});
    stageProg.add(poplar::program::Repeat(schedule.passes, passProg, builder.debug));
  } else {
    stageProg.add(passProg);
  }
  stageProg.add(lastProg);
  const poplar::Function function = builder.graph.addFunction(stageProg);
  for (size_t n = 0; n < schedule.stages; ++n) {
    for (const Channel &source : sources)
      source.load(builder, n);
    builder.prog.add(poplar::program::Call(function, builder.debug));
    for (const Channel &target : targets)
      target.store(builder, n);
  }
}

} // namespace popsparse_py::detail
