// What the doubles of PopLibs' calls share.
#pragma once

#include <cmath>

#include "exchange.hpp"
#include "memory.hpp"
#include "poplibs.hpp"

namespace standin {

using Values = std::vector<double>;

/// Of a half, in IEEE's format.
inline double bitsOf(double value) {
  const double size = std::fabs(value);
  if (!std::isfinite(size))
    return std::isnan(size) ? 0x7E00 : value < 0 ? 0xFC00 : 0x7C00;
  const int exponent = std::ilogb(std::fmax(size, 0x1p-14));
  return 0x8000 * std::signbit(value) + 1024 * (exponent + 14) + std::ldexp(size, 10 - exponent);
}

/// As an operand or a result of arithmetic. Half has no infinity there, and one becomes NaN.
inline Values computed(Values values, poplar::Type type) {
  if (type == poplar::HALF)
    for (double &value : values)
      value = std::isinf(rounded(value, type)) ? NAN : value;
  return values;
}

inline Values read(const poplar::Tensor &tensor) {
  const bool areBits =
      tensor.elementType() == poplar::UNSIGNED_SHORT && tensor.variables()[0]->type == poplar::HALF;
  Values values;
  values.reserve(tensor.cells().size());
  for (const Cell *cell : tensor.cells())
    values.push_back(areBits ? bitsOf(cell->value) : cell->value);
  return values;
}

inline std::size_t ceilDiv(std::size_t a, std::size_t b) { return (a + b - 1) / b; }

/// Counts a call, and adds the step in which `compute` fills `out`.
inline void addCall(const std::string &name, poplar::program::Sequence &prog,
                    const std::vector<poplar::Tensor> &operands, const poplar::Tensor &out,
                    std::function<Values()> compute, std::function<Load()> scratch = {},
                    std::function<void(Traffic &)> exchange = {}) {
  for (const poplar::Tensor &operand : operands)
    require(operand.numElements(), name + " of an empty tensor");
  requireWriteable(out);
  ++counters()[name];
  const auto run = [out, compute] {
    auto cell = out.cells().begin();
    for (const double value : compute())
      (*cell++)->value = rounded(value, out.elementType());
  };
  prog.add(Step{Step::Compute, operands, out, run, scratch, exchange});
}

} // namespace standin
