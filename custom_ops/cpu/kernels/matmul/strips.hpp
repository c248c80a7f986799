// A weight as strips of 16 outputs, packed in the order in which strip_tile.hpp reads it.
//
// A `Kind` says how weights and inputs become words, and what becomes of the sums:
//   suits(layout)
//   packWeights(sparse, weight, band, starts, to)      [depth][16], and each sum's first value
//   packInputs(sparse, problem, rows, panel, scales)   [panelWords][16], and each row's scale
//   madd(sums, weights, inputs)
//   result(sum, scale, inputScale, bias)
#pragma once

#include "spmm_packed.hpp"

namespace popsparse_py::cpu {
namespace {

/// The outputs of a strip, and the input rows of a panel: a cache line of words.
constexpr Index kStripSize = 16;

/// Packed weights. A strip holds the first value of each sum, `depth` x 16 words, and then where
/// the inputs of each of those `depth` steps lie in a panel.
template <class Kind> class Strips {
public:
  using W = typename Kind::Word;
  using Sum = SumOf<W>;

  struct Strip {
    Sum *starts;
    W *weights;
    std::uint32_t *places;
    Index depth;
  };

  explicit Strips(const Layout &layout)
      : sparse(layout, 0), count(ceilDiv(layout.rows, kStripSize)), offsets_(layout.rowOffsets),
        perBlock_(layout.blockHeight / kStripSize), blockWords_(wordsFor<W>(layout.blockWidth)) {}

  static bool suits(const Layout &layout) {
    return Kind::suits(layout) && panelWords<W>(SparseRows(layout, 0)) * kStripSize <= UINT32_MAX;
  }

  const SparseRows sparse;
  const Index count;

  /// The steps of all strips before strip n.
  Index depthBefore(Index n) const {
    const Index blockRow = n / perBlock_, inside = n % perBlock_;
    const Index own = inside ? inside * (offsets_[blockRow + 1] - offsets_[blockRow]) : 0;
    return (offsets_[blockRow] * perBlock_ + own) * blockWords_;
  }

  /// In words. Each strip starts at a cache line, which costs at most one more of them.
  Index start(Index n) const {
    return roundUp(depthBefore(n) * (kStripSize + 1), kStripSize) + 2 * kStripSize * n;
  }

  /// Strip n, which lies at `words`.
  Strip at(Index n, W *words) const {
    const Index depth = blocks(n).size() * blockWords_;
    return {reinterpret_cast<Sum *>(words), words + kStripSize,
            reinterpret_cast<std::uint32_t *>(words + kStripSize * (1 + depth)), depth};
  }

  void pack(const Tensor &weight, Range strips, W *to) const {
    for (Index n = strips.begin, first = start(n); n < strips.end; ++n) {
      const Strip strip = at(n, to + (start(n) - first));
      const Band band = {n * kStripSize, kStripSize, n % perBlock_ * kStripSize, blocks(n)};
      Kind::packWeights(sparse, weight, band, strip.starts, strip.weights);
      sparse.listColumns(band.blocks, blockWords_, strip.places);
      for (Index k = 0; k < strip.depth; ++k)
        strip.places[k] *= kStripSize;
    }
  }

private:
  Range blocks(Index n) const { return {offsets_[n / perBlock_], offsets_[n / perBlock_ + 1]}; }

  const std::int32_t *const offsets_;
  const Index perBlock_, blockWords_;
};

} // namespace
} // namespace popsparse_py::cpu
