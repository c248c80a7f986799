// The gated MLP of int8 layers, on a chunk of rows at a time, so that its activations stay in
// cache.
#pragma once

#include "linear.hpp"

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

/// Each panel holds gates beside their ups, so that only their products are stored.
inline void gateTogether(const GatedMlp &problem, const Tensor &input, const Tensor &hidden,
                         int threads) {
  constexpr Index half = kPanelOutputs / 2;
  const QuantizedRows inputs(problem.gate, input, threads);
  parallelFor(ceilDiv(hidden.size[3], half), threads, [&](Index task) {
    const Range own = piece(task, half, hidden.size[3]);
    const Matrix to = matrixOf(hidden, 0, 0).at(0, own.begin);
    WeightPanel panel(inputs);
    panel.pack({0, half}, problem.gate, own.begin);
    panel.pack({half, kPanelOutputs}, problem.up, own.begin);
    panel.multiply([&](Range rows, float *results) {
      for (float *row = results; row != results + rows.size() * kPanelOutputs; row += kPanelOutputs)
        applyGate(problem, row, row + half, half);
      unpack(results, kPanelOutputs, rows.size(), own.size(), to.at(rows.begin, 0));
    });
  });
}

inline void gateApart(const GatedMlp &problem, const Tensor &input, const Tensor &hidden,
                      int threads) {
  const Index rows = hidden.size[2], width = hidden.size[3], stride = hidden.stride[2];
  const Buffer<float> ups(rows * stride);
  float *const gates = static_cast<float *>(hidden.data);
  quantizedLinear({problem.gate, input, hidden}, threads);
  quantizedLinear({problem.up, input, floatMatrix(ups, rows, width, stride)}, threads);
  const Index padded = roundUp(width, kLanes<float>), parts = lesser(rows, threads);
  parallelFor(parts, threads, [&](Index part) {
    for (Index row = rows * part / parts; row < rows * (part + 1) / parts; ++row) {
      zero(gates + row * stride + width, padded - width);
      zero(ups + row * stride + width, padded - width);
      applyGate(problem, gates + row * stride, ups + row * stride, padded);
    }
  });
}

inline void gatedMlp(const GatedMlp &problem, int threads) {
  const Index width = problem.gate.layout->rows, stride = paddedStride<float>(width);
  forEachRowChunk(problem.input.size[2], threads, [&](Range own, int ownThreads) {
    const Buffer<float> buffer(own.size() * stride);
    const Tensor hidden = floatMatrix(buffer, own.size(), width, stride);
    const bool together = suitsDense(problem.gate, own.size()) &&
                          suitsDense(problem.up, own.size()) &&
                          quantizeAlike(problem.gate, problem.up);
    (together ? gateTogether : gateApart)(problem, rowsOf(problem.input, own), hidden, ownThreads);
    quantizedLinear({problem.down, hidden, rowsOf(problem.out, own)}, ownThreads);
  });
}

} // namespace
} // namespace popsparse_py::cpu
