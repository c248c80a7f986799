// Which builds of the kernels this machine can run.
#pragma once

#include "problems.hpp"

#include <string>
#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace popsparse_py::cpu {

struct InstructionSet {
  std::string name;
  const Kernels *general;
  const Int8Kernels *int8;
  const BFloat16Kernels *bfloat16 = nullptr;
  const Int8Kernels *narrowInt8 = nullptr; ///< With 16 weights to a vector.

  void spmm(const Layout &layout, const Spmm &problem, int threads) const {
    if (!bfloat16 || !bfloat16->spmm(layout, problem, threads))
      general->spmm(layout, problem, threads);
  }
  void sddmm(const Layout &layout, const Sddmm &problem, int threads) const {
    if (!bfloat16 || !bfloat16->sddmm(layout, problem, threads))
      general->sddmm(layout, problem, threads);
  }
  void attentionForward(const Layout &layout, const Attention &problem, int threads) const {
    attend(general->attentionForward, bfloat16 ? bfloat16->attentionForward : nullptr, layout,
           problem, threads);
  }
  void attentionBackward(const Layout &layout, const Attention &problem, int threads) const {
    attend(general->attentionBackward, bfloat16 ? bfloat16->attentionBackward : nullptr, layout,
           problem, threads);
  }
  void softmax(const Layout &layout, const Softmax &problem, int threads) const {
    general->softmax(layout, problem, threads);
  }
  void choose(const Layout &layout, const Choice &problem, int threads) const {
    general->choose(layout, problem, threads);
  }
  void quantizedLinear(const QuantizedLinear &problem, int threads) const {
    // A few rows are quick only if a block fills whole vectors. All sets give the same bits.
    const Index width = problem.layout->blockWidth, weights = problem.layout->blockElements();
    const bool suitsNarrow = problem.input.size[2] <= 4 && width >= 4 && !(width & (width - 1)) &&
                             weights % 16 == 0 && weights % 64 != 0;
    (narrowInt8 && suitsNarrow ? narrowInt8 : int8)->linear(problem, threads);
  }

private:
  static void attend(decltype(Kernels::attentionForward) kernel,
                     decltype(BFloat16Kernels::attentionForward) bfloat16Kernel,
                     const Layout &layout, Attention problem, int threads) {
    bool needsSecondPass = false;
    problem.needsSecondPass = &needsSecondPass;
    if (!bfloat16Kernel || !bfloat16Kernel(layout, problem, threads))
      kernel(layout, problem, threads);
    problem.isSecondPass = true;
    if (needsSecondPass && problem.instructionCount == 0)
      kernel(layout, problem, threads);
  }
};

/// Fastest first.
inline std::vector<InstructionSet> availableInstructionSets() {
  std::vector<InstructionSet> found;
  const auto add = [&](bool runs, const InstructionSet &set) {
    if (runs && set.int8)
      found.push_back(set);
  };
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA also has F16C.
  const bool hasAvx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool hasAvx512 = hasAvx2 && __builtin_cpu_supports("avx512f") &&
                         __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                         __builtin_cpu_supports("avx512vl");
  const bool hasVnni = hasAvx512 && __builtin_cpu_supports("avx512vnni");
  unsigned newer = 0, unused; // features for which GCC 9 has no name
  __get_cpuid_count(7, 1, &newer, &unused, &unused, &unused);
  const bool hasAvxVnni = hasAvx2 && newer >> 4 & 1;
  const bool hasBf16 = hasVnni && newer >> 5 & 1 && &bfloat16::avx512bf16;
  const InstructionSet withBf16 = {"avx512bf16", &avx512, &int8::avx512vnni, &bfloat16::avx512bf16};
  // Intel's bfloat16 instruction is slower than the two float32 ones that it replaces.
  add(hasBf16 && __builtin_cpu_is("amd"), withBf16);
  add(hasVnni, {"avx512vnni", &avx512, &int8::avx512vnni});
  add(hasBf16 && !__builtin_cpu_is("amd"), withBf16);
  add(hasAvx512, {"avx512", &avx512, &int8::avx512});
  add(hasAvxVnni, {"avxvnni", &avx2, &int8::avxvnni});
  add(hasAvx2, {"avx2", &avx2, &int8::avx2});
  for (InstructionSet &set : found)
    set.narrowInt8 = &int8::avx2;
#endif
#if defined(__aarch64__)
#if defined(__APPLE__)
  const auto has = [](const char *feature) {
    int value = 0;
    std::size_t size = sizeof value;
    return sysctlbyname(feature, &value, &size, nullptr, 0) == 0 && value != 0;
  };
  const bool hasDot = has("hw.optional.arm.FEAT_DotProd"),
             hasBf16 = has("hw.optional.arm.FEAT_BF16");
#else
  const bool hasDot = getauxval(AT_HWCAP) >> 20 & 1, hasBf16 = getauxval(AT_HWCAP2) >> 14 & 1;
#endif
  add(hasDot && hasBf16 && &bfloat16::neonbf16,
      {"neonbf16", &neon, &int8::neondot, &bfloat16::neonbf16});
  add(hasDot, {"neondot", &neon, &int8::neondot});
  add(true, {"neon", &neon, &int8::neon}); // part of the architecture, so it is also the baseline
#else
  add(true, {"baseline", &baseline, &int8::baseline});
#endif
  add(true, {"wide", &wide, &int8::wide, &bfloat16::wide});
  return found;
}

} // namespace popsparse_py::cpu
