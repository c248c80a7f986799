// Compiled once for each instruction set, with POPSPARSE_ISA naming the table to define and
// POPSPARSE_VECTOR_BYTES the vector width. Everything in kernels/ has internal linkage; otherwise
// the linker could give one instruction set another's copy of a function.
#include "kernels/activations.hpp"
#include "kernels/attention/backward.hpp"
#include "kernels/attention/forward.hpp"
#include "kernels/matmul/float_strips.hpp"
#include "kernels/matmul/sddmm.hpp"
#include "kernels/matmul/spmm.hpp"
#include "kernels/rms_norm.hpp"
#include "kernels/simd/peak.hpp"
#include "kernels/softmax.hpp"
#include "kernels/topk/select.hpp"

namespace popsparse_py::cpu {
namespace {

template <class Problem, void (*single)(const Layout &, const Problem &, int),
          void (*precise)(const Layout &, const Problem &, int)>
void byPrecision(const Layout &layout, const Problem &problem, int threads) {
  (problem.out.dtype == DType::Float64 ? precise : single)(layout, problem, threads);
}

} // namespace

const Kernels POPSPARSE_ISA = {
    byPrecision<Spmm, spmm<float>, spmm<double>>,
    byPrecision<Sddmm, sddmm<float>, sddmm<double>>,
    byPrecision<Softmax, softmax<float>, softmax<double>>,
    byPrecision<Attention, attentionForward<float>, attentionForward<double>>,
    byPrecision<Attention, attentionBackward<float>, attentionBackward<double>>,
    [](const Layout &layout, const Choice &problem, int threads) {
      const bool precise = problem.attention.k.dtype == DType::Float64;
      (precise ? choose<double> : choose<float>)(layout, problem, threads);
    },
    [](const Summarise &problem, int threads) {
      const bool precise = problem.attention.k.dtype == DType::Float64;
      (precise ? summarise<double> : summarise<float>)(problem, threads);
    },
    rmsNorm,
    peakLoop,
    kPreparedKernels<FloatStrips>,
    kActivations,
};

} // namespace popsparse_py::cpu
