// The kernels on bfloat16's dot-product instruction, compiled as kernels.cpp is for the instruction
// sets that have one. Work that is memory-bound, or whose sums cannot be taken in pairs, is left to
// kernels.cpp.
#include "kernels/attention/backward.hpp"
#include "kernels/attention/forward.hpp"
#include "kernels/matmul/sddmm.hpp"
#include "kernels/matmul/spmm.hpp"

namespace popsparse_py::cpu {
namespace {

bool suitsPairs(const Layout &layout, const Spmm &problem) {
  const Index summed = problem.byColumns ? layout.blockHeight : layout.blockWidth;
  return summed % 2 == 0;
}

bool suitsPairs(const Layout &, const Sddmm &problem) {
  return problem.a.size[3] >= 2 * kLanes<Pair>;
}

/// Forward and backward get the same answer, so they round alike.
bool suitsPairs(const Layout &layout, const Attention &problem) {
  const Schedule schedule = scheduleOf(layout, problem);
  return schedule == Schedule::QueryTiled ||
         (schedule == Schedule::KeyBlockMajor && problem.kvBlockSize >= kLanes<Pair>);
}

template <class Problem, void (*kernel)(const Layout &, const Problem &, int)>
bool ifSuited(const Layout &layout, const Problem &problem, int threads) {
  const bool suits = problem.out.dtype == DType::BFloat16 && suitsPairs(layout, problem);
  if (suits)
    kernel(layout, problem, threads);
  return suits;
}

} // namespace

const BFloat16Kernels bfloat16::POPSPARSE_ISA = {
    ifSuited<Spmm, spmm<Pair>>,
    ifSuited<Sddmm, sddmm<Pair>>,
    ifSuited<Attention, attentionForward<Pair>>,
    ifSuited<Attention, attentionBackward<Pair>>,
};

} // namespace popsparse_py::cpu
