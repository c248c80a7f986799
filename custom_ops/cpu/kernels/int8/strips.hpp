// The `Kind` of matmul/strips.hpp for int8 weights.
#pragma once

#include "../matmul/strip_product.hpp"
#include "gather.hpp"
#include "scaling.hpp"

namespace popsparse_py::cpu {
namespace {

struct Int8Strips {
  using Word = IntWord;

  static bool suits(const Layout &layout) { return layout.blockHeight % kStripSize == 0; }

  /// Whether a single call is faster by strips, if it has to pack the weights itself.
  static bool repaysPacking(const Layout &layout, Index rows) {
    // Fewer rows are quicker by gemv.hpp, which is slow on narrow blocks.
    const Index fewestRows = layout.blockWidth == 4 ? 2 : 4;
    // Longer rows fill the cache in small groups, for each of which the weights are packed anew.
    const bool areGroupsLarge = panelWords<IntWord>(SparseRows(layout, 0)) <= 768;
    return Strips<Int8Strips>::suits(layout) && rows >= fewestRows &&
           (areGroupsLarge || rows <= kStripSize);
  }

  static POPSPARSE_INLINE Words madd(Words sum, Words weights, Words inputs) {
    return addDots(sum, weights, inputs);
  }

  /// A sum starts with minus what the inputs' offset will add to it.
  static void packWeights(const SparseRows &sparse, const Tensor &weight, const Band &band,
                          std::uint32_t *starts, IntWord *to) {
    const Index depth = band.blocks.size() * wordsFor<IntWord>(sparse.width);
    if (sparse.width == 4) {
      copyNarrowBlocks(sparse, weight, band, to);
    } else if (sparse.width % kVectorWeights == 0) {
      transposeWideBlocks(sparse, weight, band, to);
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
  static void transposeWideBlocks(const SparseRows &sparse, const Tensor &weight, const Band &band,
                                  IntWord *to) {
    constexpr int lanes = kLanes<IntWord>;
    const Index width = sparse.width, step = sparse.height * width;
    const std::int8_t *from = static_cast<const std::int8_t *>(weight.data) +
                              band.blocks.begin * step + band.rowInBlock * width;
    for (Index block = band.blocks.size(); block > 0; --block, from += step)
      for (Index c = 0; c < width; c += kVectorWeights, to += lanes * kStripSize)
        for (Index r = 0; r < kStripSize; r += lanes) {
          Words square[lanes];
          POPSPARSE_UNROLL
          for (int n = 0; n < lanes; ++n)
            square[n] = loadWeights(from + (r + n) * width + c);
          transpose<std::uint32_t>(square);
          POPSPARSE_UNROLL
          for (int n = 0; n < lanes; ++n)
            store(to + n * kStripSize + r, square[n]);
        }
  }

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
