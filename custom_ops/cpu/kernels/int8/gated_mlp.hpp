// The gated MLP of int8 layers, on a chunk of rows at a time, so that its activations stay in
// cache.
#pragma once

#include "linear.hpp"

namespace popsparse_py::cpu {
namespace {

inline Tensor rowsOf(Tensor matrix, Range rows) {
  const Index bytes = matrix.dtype == DType::Float32 ? 4 : 2;
  matrix.data = static_cast<char *>(matrix.data) + rows.begin * matrix.stride[2] * bytes;
  matrix.size[2] = rows.size();
  return matrix;
}

/// gates = activation(gates) * ups, for a whole number of vectors.
inline void applyGate(const GatedMlp &problem, float *gates, const float *ups, Index count) {
  const float linear = -problem.linearTerm, cubic = -problem.cubicTerm;
  for (Index n = 0; n < count; n += kLanes<float>) {
    const Vec<float> x = load(gates + n), power = x * (x * cubic * x + linear);
    const Vec<float> sigmoidsInverse = 1 + exponential<float>(power > 79 ? splat(79.f) : power);
    store(gates + n, x / sigmoidsInverse * load(ups + n));
  }
}

inline void gatedMlp(const GatedMlp &problem, int threads) {
  // Fewer rows would not repay the packing of the weights.
  constexpr Index mostRows = 384;
  const Index rows = problem.input.size[2], hidden = problem.gate.layout->rows;
  const Index chunks = rows <= mostRows ? 1 : roundUp(ceilDiv(rows, mostRows), threads);
  const Index step = roundUp(ceilDiv(rows, chunks), IntTile::kWidth<IntWord>);
  const Index stride = paddedStride<float>(hidden);
  forEachProblem(ceilDiv(rows, step), threads, [&](Index chunk, int ownThreads) {
    const Range own = piece(chunk, step, rows);
    const Buffer<float> gates(own.size() * stride), ups(own.size() * stride);
    const auto matrix = [&](float *data) {
      return Tensor{data, DType::Float32, {1, 1, own.size(), hidden}, {0, 0, stride, 1}};
    };
    const Tensor input = rowsOf(problem.input, own);
    quantizedLinear({problem.gate, input, matrix(gates)}, ownThreads);
    quantizedLinear({problem.up, input, matrix(ups)}, ownThreads);
    const Index padded = roundUp(hidden, kLanes<float>), parts = lesser(own.size(), ownThreads);
    parallelFor(parts, ownThreads, [&](Index part) {
      for (Index row = own.size() * part / parts; row < own.size() * (part + 1) / parts; ++row) {
        zero(gates + row * stride + hidden, padded - hidden);
        zero(ups + row * stride + hidden, padded - hidden);
        applyGate(problem, gates + row * stride, ups + row * stride, padded);
      }
    });
    quantizedLinear({problem.down, matrix(gates), rowsOf(problem.out, own)}, ownThreads);
  });
}

} // namespace
} // namespace popsparse_py::cpu
