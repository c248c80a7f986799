#include "schedule.hpp"

#include <algorithm>

namespace popsparse_py::detail {
namespace {

using std::size_t;

constexpr size_t kItemsPerPaddingItem = 8;

class Planner {
public:
  Planner(const Demand &demand, size_t samples, size_t bound, size_t tiles)
      : demand_(demand), samples_(samples), items_(demand.samples / samples * demand.lines),
        bound_(bound), tiles_(tiles) {}

  // Each stage is one pass.
  std::optional<Schedule> withoutLoop() const {
    const size_t fit = bound_ / (samples_ * (demand_.workBytes + operandBytes()));
    if (!fit && samples_ > 1)
      return {};
    const size_t stages = ceilDiv(items_, std::max<size_t>(fit, 1));
    return divide(stages, items_);
  }

  // A stage gets what its passes leave of the bound.
  std::optional<Schedule> withLoop(size_t passBound, size_t maxStages) const {
    size_t workBytes = samples_ * demand_.workBytes;
    // A look-up is over before the work begins. It sends its offsets to every tile.
    for (const Access &access : demand_.accesses)
      if (isLookedUp(access))
        workBytes = std::max(
            workBytes, access.perLine * (spread(setRowBytes(access)) + tiles_ * sizeof(unsigned)));
    const size_t itemBytes = workBytes + samples_ * operandBytes();
    const size_t fit = passBound / itemBytes;
    for (size_t stages = 1; fit && stages < maxStages; stages += 1 + stages / 16) {
      Schedule schedule = divide(stages, fit);
      if (schedule.passes == 1)
        break;
      if (fitsStage(schedule, schedule.perPass * itemBytes))
        return schedule;
    }
    return {};
  }

private:
  size_t operandBytes() const {
    size_t bytes = 0;
    for (const Access &access : demand_.accesses)
      bytes += access.perLine * access.rowBytes;
    return bytes;
  }

  size_t setRowBytes(const Access &access) const {
    return access.rowBytes * (access.isShared ? 1 : samples_);
  }

  // A narrower row would leave over three quarters of the tiles idle.
  bool isLookedUp(const Access &access) const {
    return access.repeats && 4 * setRowBytes(access) >= kAtomBytes * tiles_;
  }

  // What a sliced row costs, if every tile is taken to be as full as the fullest.
  size_t spread(size_t bytes) const {
    return ceilDiv(bytes, kAtomBytes * tiles_) * kAtomBytes * tiles_;
  }

  // Into about so many stages, evenly, since all passes have one shape.
  Schedule divide(size_t stages, size_t maxPerPass) const {
    const size_t perStage = ceilDiv(items_, stages), passes = ceilDiv(perStage, maxPerPass);
    const size_t perPass = ceilDiv(perStage, passes);
    return {samples_, items_,  ceilDiv(items_, passes * perPass),
            passes,   perPass, Indices(demand_.accesses.size())};
  }

  // Also sets the capacities. A stage's buffers are dealt one by one, before its passes begin.
  bool fitsStage(Schedule &schedule, size_t passBytes) const {
    size_t bytes = 0, beside = passBytes;
    for (size_t n = 0; n < demand_.accesses.size() && bytes + beside <= bound_; ++n) {
      const Access &access = demand_.accesses[n];
      size_t &capacity = schedule.capacities[n];
      for (size_t stage = 0; isLookedUp(access) && stage < schedule.stages; ++stage)
        capacity = std::max(capacity, distinct(rowsOfStage(access, schedule, stage)).size());
      bytes += capacity * spread(setRowBytes(access));
      const size_t slotBytes = capacity ? sizeof(unsigned) : samples_ * access.rowBytes;
      if (!access.replaces && ownerOfOffsets(demand_.accesses, schedule, n) == n)
        bytes += schedule.passes * spread(schedule.perPass * access.perLine * slotBytes);
      if (schedule.stages > 1)
        beside = std::max(beside, capacity ? capacity * setRowBytes(access)
                                           : schedule.perStage() * access.perLine * slotBytes);
    }
    return bytes + beside <= bound_;
  }

  const Demand &demand_;
  size_t samples_, items_, bound_, tiles_;
};

// A stage adds one exchange. A loop adds a counter, and a slice of each access or of its offsets. A
// look-up adds itself, and then a copy if samples share its table.
size_t stepsOf(const Demand &demand, const Schedule &schedule) {
  size_t steps = schedule.stages + (schedule.passes > 1);
  for (size_t n = 0; schedule.passes > 1 && n < demand.accesses.size(); ++n) {
    steps += ownerOfOffsets(demand.accesses, schedule, n) == n;
    if (schedule.capacities[n])
      steps += 1 + (demand.accesses[n].isShared && schedule.samples > 1);
  }
  return steps;
}

// An estimate of the pieces that the busiest tile exchanges, with the steps in the same unit.
size_t sizeOfCode(const Demand &demand, const Schedule &schedule, size_t tiles) {
  size_t pieces = kPiecesPerStep * stepsOf(demand, schedule);
  for (size_t n = 0; n < demand.accesses.size(); ++n) {
    const Access &access = demand.accesses[n];
    const size_t capacity = schedule.capacities[n], slots = schedule.perPass * access.perLine;
    const size_t samples = capacity && access.isShared ? 1 : schedule.samples;
    const size_t rows = capacity ? capacity : schedule.passes * slots;
    const size_t onATile = ceilDiv(rows * samples * access.rowBytes, tiles);
    pieces += schedule.stages * ceilDiv(onATile, access.pieceBytes);
    // Every tile gets a piece of each row of a sliced buffer, and gives one for each look-up.
    if (schedule.passes > 1)
      pieces += capacity ? capacity + 2 * slots : schedule.passes;
  }
  return pieces;
}

bool padsLittle(const Schedule &schedule) {
  const size_t padding = schedule.stages * schedule.perStage() - schedule.items;
  return padding * kItemsPerPaddingItem <= schedule.items;
}

} // namespace

Indices rowsOfStage(const Access &access, const Schedule &schedule, size_t stage) {
  const size_t lines = access.rows.size() / access.perLine;
  Indices rows;
  for (size_t n = 0; n < schedule.perStage(); ++n) {
    const size_t item = std::min(stage * schedule.perStage() + n, schedule.items - 1);
    const size_t firstRow = access.isShared ? 0 : item / lines * access.tableRows;
    for (size_t slot = 0; slot < access.perLine; ++slot)
      rows.push_back(firstRow + access.rows[item % lines * access.perLine + slot]);
  }
  return rows;
}

Indices distinct(Indices rows) {
  std::sort(rows.begin(), rows.end());
  rows.erase(std::unique(rows.begin(), rows.end()), rows.end());
  return rows;
}

size_t ownerOfOffsets(const std::vector<Access> &accesses, const Schedule &schedule, size_t n) {
  for (size_t other = 0; schedule.capacities[n] && other < n; ++other)
    if (schedule.capacities[other] && accesses[other].isShared == accesses[n].isShared &&
        accesses[other].tableRows == accesses[n].tableRows &&
        accesses[other].rows == accesses[n].rows)
      return other;
  return n;
}

Schedule scheduleFor(const Demand &demand, size_t bound, size_t tiles) {
  Schedule best = *Planner(demand, 1, bound, tiles).withoutLoop();
  const auto cost = [&](const Schedule &schedule) { return sizeOfCode(demand, schedule, tiles); };
  // Larger sets and passes win ties, as they make fewer views, and keep more tiles busy.
  const auto consider = [&](const std::optional<Schedule> &schedule) {
    if (schedule && padsLittle(*schedule) && cost(*schedule) <= cost(best))
      best = *schedule;
  };
  for (size_t samples = 1; samples <= demand.samples; ++samples)
    if (demand.samples % samples == 0) {
      const Planner planner(demand, samples, bound, tiles);
      for (const size_t passBound : {bound / 8, bound / 4})
        consider(planner.withLoop(passBound, cost(best) / kPiecesPerStep));
      consider(planner.withoutLoop());
    }
  return best;
}

} // namespace popsparse_py::detail
