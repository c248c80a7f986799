// The `Kind` of strips.hpp for float32 weights.
#pragma once

#include "strip_product.hpp"

namespace popsparse_py::cpu {
namespace {

struct FloatStrips {
  using Word = float;

  /// A masked slot would let NaN through; see spmm_second_pass.hpp.
  static bool suits(const Layout &layout) {
    return layout.blockHeight % kStripSize == 0 && layout.numTiles == 0;
  }

  static POPSPARSE_INLINE Vec<float> madd(Vec<float> sum, Vec<float> weights, Vec<float> inputs) {
    return sum + weights * inputs;
  }

  static void packWeights(const SparseRows &sparse, const Tensor &weight, const Band &band,
                          float *starts, float *to) {
    const Index depth = band.blocks.size() * sparse.width;
    const Index stride = paddedStride<float>(depth + kLanes<float>);
    const Buffer<float> rows(kStripSize * stride);
    sparse.gather<float>(weight, 0, band, 0, rows, stride);
    copyTransposed<float>(&rows[0], stride, to, kStripSize, kStripSize, depth);
    zero(starts, kStripSize);
  }

  static void packInputs(const SparseRows &sparse, const PreparedLinear &problem, Range rows,
                         float *panel, float *scales) {
    const Matrix input = matrixOf(problem.input, 0, 0).at(rows.begin, 0);
    pack<float>(input.transposed(), sparse.cols, rows.size(), panel, kStripSize,
                roundUp(rows.size(), kBroadcastRows));
    zero(scales, rows.size());
  }

  static POPSPARSE_INLINE Vec<float> result(Vec<float> sum, Vec<float>, float, Vec<float> bias) {
    return sum + bias;
  }
};

} // namespace
} // namespace popsparse_py::cpu
