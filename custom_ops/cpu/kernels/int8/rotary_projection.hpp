// The int8 projections to queries, keys and values, with RoPE, written head by head.
#pragma once

#include "linear.hpp"

#include <optional>

namespace popsparse_py::cpu {
namespace {

inline void applyRope(float *__restrict x, const float *cos, const float *sin, Index half) {
  for (Index d = 0; d < half; ++d) {
    const float first = x[d], second = x[half + d];
    x[d] = first * cos[d] - second * sin[d];
    x[half + d] = second * cos[half + d] + first * sin[half + d];
  }
}

/// `projected` has the row's queries, keys and values side by side. `table` is scratch.
inline void writeHeads(const RotaryProjection &problem, Index row, float *projected, float *table) {
  const Index length = problem.outs[0].size[2], dim = problem.outs[0].size[3];
  const Index batch = row / length, token = row % length;
  pack(matrixOf(problem.cos, 0, batch).at(token, 0), 1, dim, table, 0);
  pack(matrixOf(problem.sin, 0, batch).at(token, 0), 1, dim, table + dim, 0);
  for (int n = 0; n < 3; ++n)
    for (Index head = 0; head < problem.outs[n].size[1]; ++head, projected += dim) {
      if (n < 2)
        applyRope(projected, table, table + dim, dim / 2);
      unpack(projected, 0, 1, dim, matrixOf(problem.outs[n], batch, head).at(token, 0));
    }
}

inline void rotaryProjection(const RotaryProjection &problem, int threads) {
  constexpr Index rowsPerTask = 32;
  Index starts[4] = {};
  for (int n = 0; n < 3; ++n)
    starts[n + 1] = starts[n] + problem.layers[n].layout->rows;
  const Index stride = paddedStride<float>(starts[3]);
  forEachRowChunk(problem.input.size[2], threads, [&](Range own, int ownThreads) {
    const Buffer<float> projected(own.size() * stride);
    const Tensor input = rowsOf(problem.input, own);
    std::optional<QuantizedRows> shared;
    for (int n = 0; n < 3; ++n) {
      const Int8Layer &layer = problem.layers[n];
      const Tensor out = floatMatrix(projected + starts[n], own.size(), layer.layout->rows, stride);
      if (suitsDense(layer, own.size()) && quantizeAlike(layer, problem.layers[0]))
        denseLinear(layer, shared ? *shared : shared.emplace(layer, input, ownThreads), out,
                    ownThreads);
      else
        quantizedLinear({layer, input, out}, ownThreads);
    }
    parallelFor(ceilDiv(own.size(), rowsPerTask), ownThreads, [&](Index task) {
      const Buffer<float> table(2 * problem.cos.size[3]);
      const Range rows = piece(task, rowsPerTask, own.size());
      for (Index row = rows.begin; row < rows.end; ++row)
        writeHeads(problem, own.begin + row, projected + row * stride, table);
    });
  });
}

} // namespace
} // namespace popsparse_py::cpu
