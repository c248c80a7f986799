// The activations that a prepared linear layer applies to its results. NaN stays NaN.
#pragma once

#include "simd/vec.hpp"

namespace popsparse_py::cpu {
namespace {

/// Several vectors go through a polynomial together, which hides the latency of its steps.
constexpr int kVectorsTogether = kRegisters / 8;
using SomeVectors = Vec<float>[kVectorsTogether];

/// The highest term comes first.
template <int Terms>
POPSPARSE_INLINE void polynomial(const float (&terms)[Terms], const SomeVectors &x,
                                 SomeVectors &out) {
  POPSPARSE_UNROLL
  for (int n = 0; n < Terms; ++n) {
    POPSPARSE_UNROLL
    for (int v = 0; v < kVectorsTogether; ++v)
      out[v] = n == 0 ? splat(terms[0]) : out[v] * x[v] + terms[n];
  }
}

POPSPARSE_INLINE Vec<float> relu(Vec<float> x) { return larger(Vec<float>{}, x); }

/// x * P(X < x) for a normal X, which is relu(x) - |x| * P(X > |x|).
POPSPARSE_INLINE void gelu(SomeVectors &x) {
  // Minimax fits, which each leave an error of 1e-7: of log2(2 * P(X > a)) / a up to 6, and of
  // 2^r / 2 within a half of 0.
  constexpr float logTerms[] = {2.79811699e-5f, -7.22887161e-4f, 7.92235966e-3f,
                                -0.0531561379f, -0.458971019f,   -1.1511338f};
  constexpr float powerTerms[] = {6.63237127e-4f, 4.835759e-3f, 0.0277536688f,
                                  0.12011121f,    0.346573489f, 0.5f};
  constexpr float shifter = 3 << 22; // adding it leaves the nearest integer in the lowest bits
  using Bits = Vec<std::uint32_t>;
  SomeVectors a, slopes, shifted, rests, powers;
  POPSPARSE_UNROLL
  for (int v = 0; v < kVectorsTogether; ++v) {
    const Bits magnitude = bitCast<Bits>(x[v]) & 0x7fffffff, limit = bitCast<Bits>(splat(6.f));
    a[v] = bitCast<Vec<float>>(magnitude < limit ? magnitude : limit);
  }
  polynomial(logTerms, a, slopes);
  POPSPARSE_UNROLL
  for (int v = 0; v < kVectorsTogether; ++v) {
    shifted[v] = slopes[v] * a[v] + shifter;
    rests[v] = slopes[v] * a[v] - (shifted[v] - shifter);
  }
  polynomial(powerTerms, rests, powers);
  POPSPARSE_UNROLL
  for (int v = 0; v < kVectorsTogether; ++v) {
    const Bits tail = bitCast<Bits>(powers[v]) + (bitCast<Bits>(shifted[v]) << 23);
    x[v] = relu(x[v]) - a[v] * bitCast<Vec<float>>(tail);
  }
}

POPSPARSE_INLINE Vec<float> timesSigmoid(Vec<float> x, Vec<float> argument) {
  const Vec<float> quotient = x / (1 + exponential<float>(-argument));
  return argument < -79 ? x * 0 : quotient;
}

POPSPARSE_INLINE Vec<float> geluTanh(Vec<float> x) {
  return timesSigmoid(x, x * (x * x * 0.0713548163f + 1.5957691216f));
}

POPSPARSE_INLINE Vec<float> silu(Vec<float> x) { return timesSigmoid(x, x); }

template <Vec<float> (*function)(Vec<float>)> POPSPARSE_INLINE void eachVector(SomeVectors &x) {
  POPSPARSE_UNROLL
  for (int v = 0; v < kVectorsTogether; ++v)
    x[v] = function(x[v]);
}

/// An `Activation`. The last few floats of a row go through vectors too, so that all round alike.
template <void (*function)(SomeVectors &)>
void activate(const float *from, Index fromStride, float *to, Index toStride, Index rows,
              Index cols) {
  constexpr Index step = kVectorsTogether * kLanes<float>;
  const Index whole = cols / step * step;
  for (Index r = 0; r < rows; ++r) {
    for (Index c = 0; c < whole; c += step) {
      SomeVectors x;
      POPSPARSE_UNROLL
      for (int v = 0; v < kVectorsTogether; ++v)
        x[v] = load(from + r * fromStride + c + v * kLanes<float>);
      function(x);
      POPSPARSE_UNROLL
      for (int v = 0; v < kVectorsTogether; ++v)
        store(to + r * toStride + c + v * kLanes<float>, x[v]);
    }
  }
  for (Index r = 0; r < rows && whole < cols; ++r) {
    float last[step] = {};
    std::memcpy(last, from + r * fromStride + whole, (cols - whole) * sizeof(float));
    activate<function>(last, 0, last, 0, 1, step);
    std::memcpy(to + r * toStride + whole, last, (cols - whole) * sizeof(float));
  }
}

constexpr Activations kActivations = {activate<eachVector<relu>>, activate<gelu>,
                                      activate<eachVector<geluTanh>>, activate<eachVector<silu>>,
                                      activate<eachVector<hyperbolicTangent<float>>>};

} // namespace
} // namespace popsparse_py::cpu
