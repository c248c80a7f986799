// The gated MLP of int8 layers, on a chunk of rows at a time, so that its activations stay in
// cache.
#pragma once

#include "row_chunks.hpp"

namespace popsparse_py::cpu {
namespace {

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
  const Index hidden = problem.gate.layout->rows, stride = paddedStride<float>(hidden);
  forEachRowChunk(problem.input.size[2], threads, [&](Range own, int ownThreads) {
    const Buffer<float> gates(own.size() * stride), ups(own.size() * stride);
    const auto matrix = [&](float *data) { return floatMatrix(data, own.size(), hidden, stride); };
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
