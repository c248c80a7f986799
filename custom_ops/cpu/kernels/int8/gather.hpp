// Lays the int8 blocks of a band side by side, as words.
#pragma once

#include "../common/sparse_rows.hpp"
#include "dot_traits.hpp"

namespace popsparse_py::cpu {
namespace {

template <int Count>
void gatherWeightsBy(const SparseRows &sparse, const Tensor &weight, const Band &band,
                     IntWord *words, Index stride) {
  const Index width = sparse.width, blockSize = sparse.height * width, rows = band.rows;
  const std::int8_t *from = static_cast<const std::int8_t *>(weight.data) +
                            band.blocks.begin * blockSize + band.rowInBlock * width;
  for (Index n = band.blocks.size(); n > 0; --n) {
    Integer *const to = reinterpret_cast<Integer *>(words);
    for (Index c = 0; c < width; c += Count)
      for (Index r = 0; r < rows; ++r)
        copyWeights<Count>(from + r * width + c, to + r * stride * kElementsOf<IntWord> + c);
    from += blockSize, words += wordsFor<IntWord>(width);
  }
}

/// Each block starts at a word.
inline void gatherWeights(const SparseRows &sparse, const Tensor &weight, const Band &band,
                          IntWord *to, Index stride) {
  const Index width = sparse.width;
  if (width % kElementsOf<IntWord>)
    zero(to, band.rows * stride);
  if (width % 16 == 0)
    gatherWeightsBy<16>(sparse, weight, band, to, stride);
  else if (width % 8 == 0)
    gatherWeightsBy<8>(sparse, weight, band, to, stride);
  else if (width % 4 == 0)
    gatherWeightsBy<4>(sparse, weight, band, to, stride);
  else
    gatherWeightsBy<1>(sparse, weight, band, to, stride);
}

} // namespace
} // namespace popsparse_py::cpu
