#include "memory.hpp"

#include <algorithm>
#include <set>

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

size_t sizeOfCode(const std::vector<const Step *> &steps) {
  std::set<const Step *> counted;
  Step::Kind previous = Step::Compute;
  for (const Step *step : steps)
    if (step->kind != Step::Undefine) {
      if (step->kind == Step::Compute || previous == Step::Compute)
        counted.insert(step);
      previous = step->kind;
    }
  return counted.size();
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

Mapping inPieces(size_t rowLength, size_t piece) {
  return [=](Range range, Load &load) {
    for (size_t at = range.begin; at < range.end;) {
      const size_t column = at % rowLength;
      const size_t count = std::min({piece - column % piece, rowLength - column, range.end - at});
      load.at(column / piece) += count;
      at += count;
    }
  };
}

Mapping alike(const Tensor &like) {
  return [like](Range range, Load &load) {
    like.visit(range, [&](Variable &variable, Range piece) { variable.mapping(piece, load); });
  };
}

Load elementsOf(const Graph &graph, const Tensor &tensor) {
  Load load(graph.getTarget().getNumTiles());
  alike(tensor)({0, tensor.numElements()}, load);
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

bool lieTogether(const Graph &graph, const Tensor &a, const Tensor &b) {
  constexpr size_t kSamples = 16, kScatter = 2654435761;
  for (size_t sample = 1; sample <= kSamples; ++sample) {
    const size_t element = sample * kScatter % a.numElements();
    Load ofA(graph.getTarget().getNumTiles()), ofB = ofA;
    alike(a)({element, element + 1}, ofA);
    alike(b)({element, element + 1}, ofB);
    if (ofA != ofB)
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
      Load elements = nothing;
      variable.mapping({0, variable.size}, elements);
      (variable.role == Role::Constant ? constants : temporaries[&variable]) +=
          scaled(elements, graph.getTarget().getTypeSize(variable.type));
    }

  std::vector<const Step *> steps;
  unroll(program, steps);
  std::set<std::pair<const Step *, Variables>> seen;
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
    for (const Variable *variable : overwritten(step))
      alive.erase(variable);
    std::for_each(step.reads.begin(), step.reads.end(), add);
  }
  return {peak, sizeOfCode(steps)};
}

} // namespace standin
