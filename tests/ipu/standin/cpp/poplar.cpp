// Graphs and programs.
#include "poplar.hpp"

#include <cmath>
#include <cstdlib>
#include <stdexcept>

#include "exchange.hpp"

using std::size_t;

namespace standin {

void require(bool condition, const std::string &fault) {
  if (!condition)
    throw std::runtime_error(fault);
}

double rounded(double value, poplar::Type type) {
  if (type != poplar::HALF)
    return type == poplar::FLOAT ? float(value) : value;
  if (std::isfinite(value) && value != 0) {
    const int lastPlace = std::max(std::ilogb(value), -14) - 10;
    value = std::ldexp(std::nearbyint(std::ldexp(value, -lastPlace)), lastPlace);
  }
  if (!(std::fabs(value) > 65504))
    return value;
  ++counters()["infinities in half"];
  return value * INFINITY;
}

size_t product(const Shape &shape, size_t first) {
  size_t result = 1;
  for (size_t axis = first; axis < shape.size(); ++axis)
    result *= shape[axis];
  return result;
}

std::map<std::string, size_t> &counters() {
  static std::map<std::string, size_t> counts;
  return counts;
}

void requireWriteable(const poplar::Tensor &tensor) {
  require(tensor.isParallelWriteable(), "a write to a constant or to a repeated element");
  require(!tensor.holds(Role::Input), "an op writes to its input");
}

} // namespace standin

namespace poplar {

using namespace standin;

Target::Target() : tiles_(std::getenv("POPTORCH_SMALL_IPU_MODEL") ? 4 : 1472) {}

Tensor Graph::addVariable(const Type &type, const Shape &shape, const DebugContext &) {
  variables_.push_back({type, product(shape), Role::Variable, {}, {}});
  return {variables_.back(), shape};
}

Tensor Graph::constant(const Type &type, const Shape &shape, const std::vector<double> &values) {
  const Tensor tensor = addVariable(type, shape);
  variables_.back().role = Role::Constant;
  for (const double value : values)
    variables_.back().cells.push_back({rounded(value, type)});
  counters()["constant bytes"] += values.size() * target_.getTypeSize(type);
  counters()["bool constants"] += type == BOOL;
  return tensor;
}

Function Graph::addFunction(const program::Program &body) {
  ++counters()["Function"];
  return {std::make_shared<program::Program>(body)};
}

void Graph::requireMapped() const {
  for (const Variable &variable : variables_)
    require(variable.mapping.piece || variable.mapping.like || !variable.size,
            "a tensor has no tile mapping");
}

namespace program {
namespace {

Step copying(const Tensor &from, const Tensor &to) {
  require(from.shape() == to.shape(), "copy between mismatched shapes");
  require(from.elementType() == to.elementType(), "copy between mismatched types");
  requireWriteable(to);
  const auto run = [from, to] {
    auto target = to.cells().begin();
    for (const Cell *cell : from.cells())
      **target++ = *cell;
  };
  return {Step::Copy, {from}, to,
          run,        {},     [from, to](Traffic &traffic) { traffic.addCopy(from, to); }};
}

Step undefining(const Tensor &tensor) {
  counters()["undefined elements"] += tensor.numElements();
  const auto run = [tensor] {
    for (Cell *cell : tensor.cells())
      cell->value = NAN;
  };
  return {Step::Undefine, {}, tensor, run, {}};
}

} // namespace

void Program::run() const {
  if (step)
    step->run();
  for (size_t time = 0; time < times; ++time)
    for (const auto &part : parts)
      part->run();
}

Copy::Copy(const Tensor &from, const Tensor &to, bool, const DebugContext &)
    : Program(copying(from, to)) {}

WriteUndef::WriteUndef(const Tensor &tensor, const DebugContext &) : Program(undefining(tensor)) {}

Repeat::Repeat(unsigned count, const Program &body, const DebugContext &) {
  parts = {std::make_shared<Program>(body)};
  times = count;
  ++counters()["Repeat"];
}

} // namespace program
} // namespace poplar
