// From a row of floats to integers, and from the integer sums back to floats.
#pragma once

#include "../matmul/spmm_packed.hpp"
#include "dot_traits.hpp"
#include "rotation.hpp"

namespace popsparse_py::cpu {
namespace {

/// Rotates and quantizes rows of the input, so that each block column starts at a word.
class RowQuantizer {
public:
  RowQuantizer(const SparseRows &sparse, const Tensor &input, Index rotation)
      : sparse_(sparse), input_(matrixOf(input, 0, 0)), rotation_(rotation),
        length_(sparse.paddedCols()), floats_(roundUp(length_, kLargestRotation)),
        isSpread_(sparse.width % kElementsOf<IntWord>), together_(isSpread_ ? length_ : 0) {}

  /// Writes `panelWords` words, and returns their scale: NaN unless the whole row is finite.
  float run(Index row, IntWord *words) const {
    Integer *const to = reinterpret_cast<Integer *>(words);
    const Index padded = roundUp(length_, kLargestRotation);
    const Matrix from = input_.at(row, 0);
    const bool isReady =
        from.dtype == DType::Float32 && from.colStride == 1 && sparse_.cols == padded;
    if (!isReady)
      pack<float>(from, 1, sparse_.cols, floats_, 0, padded);
    const float *const x = isReady ? static_cast<const float *>(from.data) + from.offset : floats_;
    const float scale = scaleFor(rotation_.apply(x, floats_, padded));
    round(floats_, length_, 1 / scale, isSpread_ ? together_ : to);
    const Index width = sparse_.width, spread = roundUp(width, kElementsOf<IntWord>);
    for (Index block = 0; isSpread_ && block < sparse_.gridCols(); ++block)
      for (Index c = 0; c < spread; ++c)
        to[block * spread + c] = c < width ? together_[block * width + c] : 0;
    return scale;
  }

  /// Writes some rows as columns of a panel, padded with zeros to whole vectors, and their scales.
  void runTransposed(Range rows, IntWord *panel, Index width, float *scales) const {
    constexpr Index lanes = kLanes<IntWord>;
    const Index depth = panelWords<IntWord>(sparse_), stride = paddedStride<IntWord>(depth);
    const Buffer<IntWord> words(lanes * stride);
    for (Index first = 0; first < rows.size(); first += lanes) {
      const Index count = lesser(lanes, rows.size() - first);
      for (Index n = 0; n < count; ++n)
        scales[first + n] = run(rows.begin + first + n, words + n * stride);
      zero(words + count * stride, (lanes - count) * stride);
      copyTransposed<SumOf<IntWord>>(&words[0], stride, panel + first, width, lanes, depth);
    }
  }

private:
  static float scaleFor(float magnitude) {
    // A smaller scale would have no finite inverse.
    return magnitude < kInfinity<float> ? larger(magnitude / 127, __FLT_MIN__) : __builtin_nanf("");
  }

  static void round(const float *__restrict x, Index count, float factor, Integer *__restrict to) {
    // Adding this leaves the nearest integer, or the even one, in the lowest bits.
    constexpr float shifter = (3 << 22) + kInputOffset;
    for (Index n = 0; n < count; ++n)
      to[n] = Integer(bitCast<std::uint32_t>(x[n] * factor + shifter));
  }

  const SparseRows &sparse_;
  const Matrix input_;
  const Rotation rotation_;
  const Index length_;
  const Buffer<float> floats_;
  const bool isSpread_;
  const Buffer<Integer> together_;
};

/// Each output's scale and bias.
struct OutputScaling {
  OutputScaling(const QuantizedLinear &problem, Index outputs) : scales(outputs), biases(outputs) {
    pack<float>(matrixOf(problem.scale, 0, 0), 1, outputs, scales, 0);
    if (problem.bias.data)
      pack<float>(matrixOf(problem.bias, 0, 0), 1, outputs, biases, 0);
    else
      zero<float>(biases, outputs);
  }

  const Buffer<float> scales, biases;
};

/// For floats or vectors of them. Every method rounds in this order.
template <class Sum, class Output, class Input>
POPSPARSE_INLINE Sum rescale(Sum sum, Output outputScale, Input inputScale, Output bias) {
  return sum * outputScale * inputScale + bias;
}

} // namespace
} // namespace popsparse_py::cpu
