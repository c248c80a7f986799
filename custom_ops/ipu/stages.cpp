#include "stages.hpp"

#include <algorithm>
#include <utility>

#include <popops/DynamicSlice.hpp>
#include <poputil/TileMapping.hpp>
#include <poputil/VarStructure.hpp>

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

// Carries one table between its place and the passes, through a buffer that holds a stage's rows.
class Channel {
public:
  Channel(const Tensor &table, const Access &access, const Schedule &schedule, size_t capacity)
      : access_(access), schedule_(schedule), capacity_(capacity), a_(table.dim(2)),
        b_(table.dim(3)), samples_(access.isShared ? 1 : schedule.samples),
        type_(table.elementType()) {
    const size_t sets = table.dim(0) / samples_, rows = table.dim(1);
    table_ = table.reshape({sets, samples_, rows, a_ * b_})
                 .dimShuffle({0, 2, 1, 3})
                 .reshape({sets * rows, samples_, a_ * b_});
  }

  // In the shared code: an operand's part of the pass. `owner` may have its offsets already.
  Tensor read(const Builder &pass, const Tensor &counter, const Channel &owner) {
    const size_t slots = schedule_.perPass * access_.perLine;
    if (schedule_.passes == 1) {
      buffer_ = pass.graph.addVariable(type_, passShape(), pass.debug);
      poputil::mapTensorLinearly(pass.graph, buffer_);
      return buffer_;
    }
    const auto slice = [&](const Tensor &rows) {
      return popops::dynamicSlice(pass.graph, rows, counter, {0}, {1}, pass.prog, pass.debug);
    };
    if (!capacity_) {
      buffer_ = sliceable(pass, type_, schedule_.passes, slots * schedule_.samples * a_ * b_);
      return slice(buffer_).reshape(passShape());
    }
    buffer_ = sliceable(pass, type_, capacity_, samples_ * a_ * b_);
    if (&owner == this) {
      allOffsets_ = offsetsOfAllStages(pass);
      stageOffsets_ = sliceable(pass, poplar::UNSIGNED_INT, schedule_.passes, slots);
      passOffsets_ = slice(stageOffsets_).reshape({slots, 1});
    }
    const Tensor found =
        popops::multiSlice(pass.graph, buffer_, owner.passOffsets_, {0}, {1}, pass.prog,
                           popops::SlicePlan(), poplar::OptionFlags(), pass.debug);
    const Tensor ordered = bySample(found, schedule_.perPass).reshape(passShape());
    if (samples_ == schedule_.samples)
      return ordered;
    const Tensor copies = pass.variable(type_, passShape());
    pass.copy(ordered, copies);
    return copies;
  }

  // In the shared code: a result's part of the pass. `before` adds to the start of the stage.
  void write(const Builder &before, const Builder &pass, const Tensor &counter, const Tensor &part,
             const std::vector<Channel> &sources) {
    buffer_ = part;
    if (schedule_.passes == 1)
      return;
    if (access_.replaces) {
      buffer_ = sources[*access_.replaces].buffer_;
    } else {
      buffer_ = sliceable(pass, type_, schedule_.passes, part.numElements());
      before.prog.add(poplar::program::WriteUndef(buffer_, pass.debug));
    }
    popops::dynamicUpdate(pass.graph, buffer_, part.reshape({1, part.numElements()}), counter, {0},
                          {1}, pass.prog, pass.debug);
  }

  void load(const Builder &builder, size_t stage) const {
    const Indices rows = rowsOfStage(access_, schedule_, stage);
    if (!capacity_)
      return builder.copy(bySample(gather(table_, rows), schedule_.perStage()).flatten(),
                          buffer_.flatten());
    if (allOffsets_.valid())
      builder.copy(allOffsets_.slice(stage, stage + 1, 0).flatten(), stageOffsets_.flatten());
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
  Shape passShape() const {
    return {schedule_.perPass * schedule_.samples, access_.perLine, a_, b_};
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
  Tensor table_; // [sets * rows, samples, a * b]
  Tensor buffer_;
  Tensor allOffsets_, stageOffsets_, passOffsets_; // into the buffer, if its rows are looked up
};

// A copy that transposes is exchanged element by element, where a product has vertices for it.
bool liesTransposed(const Builder &builder, const Tensor &table) {
  return poputil::detectInnermostGrouping(builder.graph, transposed(table)) >
         poputil::detectInnermostGrouping(builder.graph, table);
}

} // namespace

void runStages(const Builder &builder, const Schedule &schedule,
               const std::vector<Access> &accesses, const Tensors &operands, const Tensors &results,
               const Compute &compute) {
  Sequence stageProg, passProg;
  const Builder stage(builder, stageProg), pass(builder, passProg);
  Tensor counter;
  if (schedule.passes > 1) {
    counter = stage.variable(poplar::UNSIGNED_INT, {1});
    stage.copy(offsetsOf(stage, {1}, 0u), counter);
  }

  std::vector<Channel> sources, targets;
  Tensors parts;
  for (size_t n = 0; n < operands.size(); ++n) {
    const bool turns = liesTransposed(builder, operands[n]);
    sources.emplace_back(turns ? transposed(operands[n]) : operands[n], accesses[n], schedule,
                         schedule.capacities[n]);
    const Tensor part =
        sources.back().read(pass, counter, sources[ownerOfOffsets(accesses, schedule, n)]);
    parts.push_back(turns ? transposed(part) : part);
  }
  parts = compute(pass, parts);
  for (size_t n = 0; n < results.size(); ++n) {
    targets.emplace_back(results[n], accesses[operands.size() + n], schedule, 0);
    targets.back().write(stage, pass, counter, parts[n], sources);
  }

  if (schedule.passes > 1) {
    pass.mapInPlace(pe::Add(pe::_1, pe::Const(1u)), {counter});
    stageProg.add(poplar::program::Repeat(schedule.passes, passProg, builder.debug));
  } else {
    stageProg.add(passProg);
  }
  const poplar::Function shared = builder.graph.addFunction(stageProg);
  for (size_t n = 0; n < schedule.stages; ++n) {
    for (const Channel &source : sources)
      source.load(builder, n);
    builder.prog.add(poplar::program::Call(shared, builder.debug));
    for (const Channel &target : targets)
      target.store(builder, n);
  }
}

} // namespace popsparse_py::detail
