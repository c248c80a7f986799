// The kernels on bfloat16's dot-product instruction, compiled as kernels.cpp is for the instruction
// sets that have one. Work that memory bounds, or that makes no pairs, is left to kernels.cpp.
#include "kernels/attention/backward.hpp"
#include "kernels/attention/forward.hpp"
#include "kernels/matmul.hpp"
#include "kernels/sampled.hpp"

namespace popsparse_py::cpu {
namespace {

bool suitsPairs(const Layout &layout, const Matmul &problem) {
  const Index summed = problem.byColumns ? layout.blockHeight : layout.blockWidth;
  return summed % 2 == 0;
}

bool suitsPairs(const Layout &, const Sampled &problem) {
  return problem.a.size[3] >= 2 * kLanes<Pair>;
}

/// Both passes get the same answer, as they must.
bool suitsPairs(const Layout &layout, const Attention &problem) {
  const Schedule schedule = scheduleOf(layout, problem);
  return schedule == Schedule::Panels ||
         (schedule == Schedule::KeyBlocks && problem.listWidth >= kLanes<Pair>);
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
    ifSuited<Matmul, matmul<Pair>>,
    ifSuited<Sampled, sampled<Pair>>,
    ifSuited<Attention, attentionForward<Pair>>,
    ifSuited<Attention, attentionBackward<Pair>>,
};

} // namespace popsparse_py::cpu
