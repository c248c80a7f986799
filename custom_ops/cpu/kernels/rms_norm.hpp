// RMSNorm in one pass over memory, where torch takes seven.
#pragma once

#include "common/matrix.hpp"

namespace popsparse_py::cpu {
namespace {

inline void rmsNorm(const RmsNorm &problem, int threads) {
  constexpr Index rowsPerTask = 64, lanes = kLanes<float>;
  const Index rows = problem.input.size[2], width = problem.input.size[3];
  const Index padded = roundUp(width, lanes);
  const Buffer<float> weight(padded);
  pack<float>(matrixOf(problem.weight, 0, 0), 1, width, weight, 0, padded);
  parallelFor(ceilDiv(rows, rowsPerTask), threadsFor(8.0 * rows * width, threads), [&](Index task) {
    const Buffer<float> x(padded);
    const Range own = piece(task, rowsPerTask, rows);
    for (Index row = own.begin; row < own.end; ++row) {
      pack<float>(matrixOf(problem.input, 0, 0).at(row, 0), 1, width, x, 0, padded);
      Vec<float> squares = {};
      for (Index n = 0; n < padded; n += lanes)
        squares += load(x + n) * load(x + n);
      const float factor = 1 / __builtin_sqrtf(sumLanes<float>(squares) / width + problem.epsilon);
      for (Index n = 0; n < padded; n += lanes)
        store(x + n, load(x + n) * factor * (load(weight + n) + problem.weightOffset));
      unpack<float>(x, 0, 1, width, matrixOf(problem.out, 0, 0).at(row, 0));
    }
  });
}

} // namespace
} // namespace popsparse_py::cpu
