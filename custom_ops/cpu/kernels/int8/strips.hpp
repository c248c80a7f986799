// The `Kind` of matmul/strips.hpp for int8 weights.
#pragma once

#include "../matmul/strips.hpp"
#include "gather.hpp"
#include "scaling.hpp"

namespace popsparse_py::cpu {
namespace {

struct Int8Strips {
  using Word = IntWord;

  static bool suits(const Layout &layout) { return layout.blockHeight % kStripSize == 0; }

  /// Whether a single call is faster by strips, if it has to pack the weights itself.
  /// That is a plain copy for blocks of four columns, and a transposition for others.
  static bool repaysPacking(const Layout &layout, Index rows) {
    return Strips<Int8Strips>::suits(layout) &&
           (layout.blockWidth == 4 ? rows > 1 : rows > 4 && rows <= 24);
  }

  static POPSPARSE_INLINE Words madd(Words sum, Words weights, IntWord input) {
    return addDots(sum, weights, splat(bitCast<std::uint32_t>(input)));
  }

  /// A sum starts with minus what the inputs' offset will add to it.
  static void packWeights(const SparseRows &sparse, const Tensor &weight, const Band &band,
                          std::uint32_t *starts, IntWord *to) {
    const Index depth = band.blocks.size() * wordsFor<IntWord>(sparse.width);
    if (sparse.width == 4) {
      copyNarrowBlocks(sparse, weight, band, to);
    } else {
      const Index stride = paddedStride<IntWord>(depth);
      const Buffer<IntWord> rows(kStripSize * stride);
      gatherWeights(sparse, weight, band, rows, stride);
      copyTransposed<std::uint32_t>(&rows[0], stride, to, kStripSize, kStripSize, depth);
    }
    for (Index n = 0; n < kStripSize; n += kLanes<IntWord>) {
      Words sums[4] = {}; // several, to hide the latency
      for (Index k = 0; kInputOffset && k < depth; k += 4) {
        POPSPARSE_UNROLL
        for (int part = 0; part < 4; ++part)
          if (k + part < depth)
            sums[part] = addOffsets(sums[part], load(to + (k + part) * kStripSize + n));
      }
      store(starts + n, -(sums[0] + sums[1] + sums[2] + sums[3]));
    }
  }

  static void packInputs(const SparseRows &sparse, const PreparedLinear &problem, Range rows,
                         IntWord *panel, float *scales) {
    RowQuantizer(sparse, problem.input, problem.rotation)
        .runTransposed(rows, panel, kStripSize, scales);
  }

  static POPSPARSE_INLINE Vec<float> result(Words sum, Vec<float> scale, float inputScale,
                                            Vec<float> bias) {
    return rescale(__builtin_convertvector(IntVec<float>(sum), Vec<float>), scale, inputScale,
                   bias);
  }

private:
  /// Blocks of four columns are stored with a word for each output, as a strip has them.
  static void copyNarrowBlocks(const SparseRows &sparse, const Tensor &weight, const Band &band,
                               IntWord *to) {
    const std::int8_t *from = static_cast<const std::int8_t *>(weight.data) +
                              (band.blocks.begin * sparse.height + band.rowInBlock) * 4;
    const Index step = sparse.height * 4;
    for (Index block = band.blocks.size(); block > 0; --block) {
      POPSPARSE_UNROLL
      for (Index n = 0; n < kStripSize; n += kLanes<IntWord>) {
        const Words low = loadWeights(from + 4 * n);
        if constexpr (kElementsOf<IntWord> == 4) {
          store(to + n, low);
        } else {
          const Words high = loadWeights(from + 4 * n + kVectorWeights);
          store(to + n, everySecond<std::uint32_t, 0>(low, high));
          store(to + kStripSize + n, everySecond<std::uint32_t, 1>(low, high));
        }
      }
      from += step, to += kStripSize * wordsFor<IntWord>(4);
    }
  }
};

} // namespace
} // namespace popsparse_py::cpu
