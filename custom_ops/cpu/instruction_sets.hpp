// Which builds of the kernels this machine can run.
#pragma once

#include "problems.hpp"

#include <string>
#include <utility>
#include <vector>

namespace popsparse_py::cpu {

/// Fastest first.
inline std::vector<std::pair<std::string, const Kernels *>> availableKernels() {
  std::vector<std::pair<std::string, const Kernels *>> found;
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA also has F16C.
  const bool hasAvx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (hasAvx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    found.emplace_back("avx512", &avx512);
  if (hasAvx2)
    found.emplace_back("avx2", &avx2);
#endif
#if defined(__aarch64__)
  found.emplace_back("neon", &neon); // part of the architecture, so it is also the baseline
#else
  found.emplace_back("baseline", &baseline);
#endif
#ifdef POPSPARSE_WIDE
  found.emplace_back("wide", &wide);
#endif
  return found;
}

} // namespace popsparse_py::cpu
