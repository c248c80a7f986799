// A loop of multiply-adds alone, against which the benchmarks measure the kernels.
#pragma once

#include "vec.hpp"

namespace popsparse_py::cpu {
namespace {

inline double peakLoop(Index steps, int threads) {
  constexpr int chains = kRegisters * 3 / 4;
  parallelFor(threads, threads, [&](Index) {
    volatile float opaque = 0.5f; // keeps the compiler from working the loop out
    const float factor = opaque;
    Vec<float> sums[chains];
    for (Vec<float> &sum : sums)
      sum = splat<float>(opaque);
    for (Index step = 0; step < steps; ++step) {
      POPSPARSE_UNROLL
      for (int n = 0; n < chains; ++n)
        sums[n] = sums[n] * factor + factor;
    }
    for (const Vec<float> &sum : sums)
      opaque = sumLanes<float>(sum);
  });
  return 2.0 * kLanes<float> * chains * steps * threads;
}

} // namespace
} // namespace popsparse_py::cpu
