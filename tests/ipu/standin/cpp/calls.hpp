// What the doubles of PopLibs' calls share.
#pragma once

#include "memory.hpp"
#include "poplibs.hpp"

namespace standin {

using Values = std::vector<double>;

inline Values read(const poplar::Tensor &tensor) {
  Values values;
  values.reserve(tensor.cells().size());
  for (const Cell *cell : tensor.cells())
    values.push_back(cell->value);
  return values;
}

inline std::size_t ceilDiv(std::size_t a, std::size_t b) { return (a + b - 1) / b; }

/// Counts a call, and adds the step in which `compute` fills `out`.
inline void addCall(const std::string &name, poplar::program::Sequence &prog,
                    const std::vector<poplar::Tensor> &operands, const poplar::Tensor &out,
                    std::function<Values()> compute, std::function<Load()> scratch = {}) {
  for (const poplar::Tensor &operand : operands)
    require(operand.numElements(), name + " of an empty tensor");
  requireWriteable(out);
  ++counters()[name];
  const auto run = [out, compute] {
    auto cell = out.cells().begin();
    for (const double value : compute())
      (*cell++)->value = rounded(value, out.elementType());
  };
  prog.add(Step{Step::Compute, operands, out, run, scratch});
}

} // namespace standin
