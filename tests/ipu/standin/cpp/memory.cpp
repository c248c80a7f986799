#include "memory.hpp"

#include <algorithm>
#include <set>

#include "exchange.hpp"

using poplar::Graph;
using poplar::Tensor;
using poplar::program::Program;
using std::size_t;

namespace standin {
namespace {

using Variables = std::set<const Variable *>;

// In the order in which they run. Two rounds of a loop show all that lives across rounds.
void unroll(const Program &program, std::vector<const Step *> &steps) {
  if (program.step)
    steps.push_back(program.step.get());
  for (size_t time = 0; time < std::min<size_t>(program.times, 2); ++time)
    for (const auto &part : program.parts)
      unroll(*part, steps);
}

// Copies merge only within one sequence, since a call or a loop has code of its own.
void collectCode(const Program &program, std::set<const Step *> &code) {
  bool followsCopy = false;
  for (const auto &part : program.parts) {
    const Step *step = part->step.get();
    if (step && step->kind == Step::Undefine)
      continue;
    const bool isCopy = step && step->kind == Step::Copy;
    if (step && !(isCopy && followsCopy))
      code.insert(step);
    collectCode(*part, code);
    followsCopy = isCopy;
  }
}

size_t piecesOf(const std::vector<const Step *> &steps, const Load &nothing) {
  Traffic traffic{nothing, nothing};
  for (const Step *step : std::set(steps.begin(), steps.end()))
    if (step->exchange)
      step->exchange(traffic);
  return std::max(*std::max_element(traffic.sent.begin(), traffic.sent.end()),
                  *std::max_element(traffic.received.begin(), traffic.received.end()));
}

size_t tileOf(const Tensor &tensor, size_t element) {
  size_t tile = 0;
  locate(tensor, {element, 0, {}},
         [&](Variable &variable, const Patch &at) { tile = variable.mapping.tileOf(at.start); });
  return tile;
}

// Those that a step writes in full. One that is written in part stays alive.
Variables overwritten(const Step &step) {
  std::map<const Variable *, size_t> written;
  step.writes.visit({0, step.writes.numElements()}, [&](Variable &variable, Range range) {
    written[&variable] += range.end - range.begin;
  });
  Variables variables;
  for (const auto &[variable, count] : written)
    if (count == variable->size)
      variables.insert(variable);
  return variables;
}

} // namespace

Mapping alike(const Tensor &like) {
  return {0, 0, false, [like] { return like; }};
}

void locate(const Tensor &tensor, const Patch &patch, const Tracer &tracer) {
  tensor.trace(patch, [&](Variable &variable, const Patch &own) {
    const Tensor like = variable.mapping.like ? variable.mapping.like() : Tensor();
    like.valid() ? locate(like, own, tracer) : tracer(variable, own);
  });
}

Load elementsOf(const Graph &graph, const Tensor &tensor) {
  Load load(graph.getTarget().getNumTiles());
  locate(tensor, Patch::of({0, tensor.numElements()}), [&](Variable &variable, Patch patch) {
    const size_t run = patch.takeRuns(false);
    patch.forEach([&](size_t first, size_t) {
      for (size_t at = first, count; at < first + run; at += count) {
        count = std::min(variable.mapping.restOfTile(at), first + run - at);
        load.at(variable.mapping.tileOf(at)) += count;
      }
    });
  });
  return load;
}

Load scaled(Load load, size_t factor) {
  for (size_t &amount : load)
    amount *= factor;
  return load;
}

Load &operator+=(Load &sum, const Load &load) {
  sum.resize(std::max(sum.size(), load.size()));
  for (size_t tile = 0; tile < load.size(); ++tile)
    sum[tile] += load[tile];
  return sum;
}

bool lieTogether(const Tensor &a, const Tensor &b) {
  constexpr size_t kSamples = 16, kScatter = 2654435761;
  for (size_t sample = 1; sample <= kSamples; ++sample) {
    const size_t element = sample * kScatter % a.numElements();
    if (tileOf(a, element) != tileOf(b, element))
      return false;
  }
  return true;
}

Footprint footprintOf(const Graph &graph, const Program &program,
                      const std::vector<Tensor> &outputs) {
  Variables results, alive;
  for (const Tensor &output : outputs)
    results.insert(output.variables().begin(), output.variables().end());
  const Load nothing(graph.getTarget().getNumTiles());
  std::map<const Variable *, Load> temporaries;
  Load constants = nothing;
  for (const Variable &variable : graph.variables())
    if (variable.size && variable.role != Role::Input && !results.count(&variable)) {
      const Load elements = elementsOf(graph, {const_cast<Variable &>(variable), {variable.size}});
      (variable.role == Role::Constant ? constants : temporaries[&variable]) +=
          scaled(elements, graph.getTarget().getTypeSize(variable.type));
    }

  std::vector<const Step *> steps;
  unroll(program, steps);
  std::set<std::pair<const Step *, Variables>> seen;
  std::map<const Step *, Variables> ends;
  size_t peak = 0;
  const auto add = [&](const Tensor &tensor) {
    for (const Variable *variable : tensor.variables())
      if (temporaries.count(variable))
        alive.insert(variable);
  };
  // Backwards: a variable lives from its last use up to the step that overwrites it.
  for (auto next = steps.rbegin(); next != steps.rend(); ++next) {
    const Step &step = **next;
    add(step.writes);
    std::for_each(step.reads.begin(), step.reads.end(), add);
    if (seen.insert({&step, alive}).second) {
      Load bytes = step.scratch ? step.scratch() : nothing;
      bytes += constants;
      for (const Variable *variable : alive)
        bytes += temporaries[variable];
      peak = std::max(peak, *std::max_element(bytes.begin(), bytes.end()));
    }
    if (!ends.count(&step))
      ends[&step] = overwritten(step);
    for (const Variable *variable : ends[&step])
      alive.erase(variable);
    std::for_each(step.reads.begin(), step.reads.end(), add);
  }
  std::set<const Step *> code;
  collectCode(program, code);
  return {peak, code.size(), piecesOf(steps, nothing)};
}

} // namespace standin

bool Tensor::isContiguous() const {
  using namespace standin;
  std::set<std::pair<const Variable *, size_t>> origins;
  bool isInOrder = true;
  locate(*this, Patch::of({0, numElements()}), [&](Variable &variable, const Patch &patch) {
    origins.insert({&variable, patch.start - patch.partner});
    for (const Patch::Axis &axis : patch.axes)
      isInOrder &= axis.stride == axis.partnerStride;
  });
  return isInOrder && origins.size() == 1;
}
