// The activations that a prepared linear layer applies to its results. NaN stays NaN.
#pragma once

#include "simd/vec.hpp"

namespace popsparse_py::cpu {
namespace {

POPSPARSE_INLINE Vec<float> relu(Vec<float> x) { return larger(Vec<float>{}, x); }

/// x * P(X < x) for a normal X, which is relu(x) - |x| * P(X > |x|).
POPSPARSE_INLINE Vec<float> gelu(Vec<float> x) {
  // A minimax fit of log(2 * P(X > a)) / a up to 6, which leaves an error below 1e-7 in the result.
  constexpr float terms[] = {4.48134441e-6f, -2.50678761e-5f, -3.32382971e-4f, 5.18310692e-3f,
                             -0.0365655989f, -0.318248989f,   -0.797889805f};
  const Vec<float> magnitude = bitCast<Vec<float>>(bitCast<IntVec<float>>(x) & 0x7fffffff);
  const Vec<float> limit = splat(6.f), a = magnitude < limit ? magnitude : limit;
  Vec<float> fit = splat(terms[0]);
  POPSPARSE_UNROLL
  for (int n = 1; n < 7; ++n)
    fit = fit * a + terms[n];
  const Exponential<float> tails(fit * a);
  return relu(x) - a * 0.5f * (tails.fraction * tails.power + tails.power);
}

POPSPARSE_INLINE Vec<float> timesSigmoid(Vec<float> x, Vec<float> argument) {
  const Vec<float> quotient = x / (1 + exponential<float>(-argument));
  return argument < -79 ? x * 0 : quotient;
}

POPSPARSE_INLINE Vec<float> geluTanh(Vec<float> x) {
  return timesSigmoid(x, x * (x * x * 0.0713548163f + 1.5957691216f));
}

POPSPARSE_INLINE Vec<float> silu(Vec<float> x) { return timesSigmoid(x, x); }

/// An `Activation`. The last few floats go through a vector too, so that all round alike.
template <Vec<float> (*function)(Vec<float>)> void applyToEach(float *x, Index count) {
  for (; count >= kLanes<float>; count -= kLanes<float>, x += kLanes<float>)
    store(x, function(load(x)));
  if (count > 0) {
    Vec<float> last = {};
    std::memcpy(&last, x, count * sizeof *x);
    last = function(last);
    std::memcpy(x, &last, count * sizeof *x);
  }
}

} // namespace
} // namespace popsparse_py::cpu
