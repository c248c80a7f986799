// One key head's summaries with the blocks in the lanes, packed in strips as they are first needed.
#pragma once

#include "../simd/prefetch.hpp"
#include "../simd/register_tile.hpp"
#include "pooled_keys.hpp"

namespace popsparse_py::cpu {
namespace {

template <class T> class SummaryColumns {
public:
  static constexpr Index kStripBlocks = DenseTile::kWidth<T>;

  SummaryColumns(const Head &head, const Summaries &summaries, const Summariser<T> &summariser)
      : blocks(ceilDiv(head.problem.k.size[2], summaries.width)),
        strips(ceilDiv(blocks, kStripBlocks)), head_(head), summaries_(summaries),
        summariser_(summariser), features_(summariser.features),
        columns_(strips * features_ * kStripBlocks), fresh_(features_), isPacked_(strips) {
    zero<bool>(isPacked_, strips);
  }

  const Index blocks, strips;

  Range keys(Index block) const { return piece(block, summaries_.width, head_.problem.k.size[2]); }

  /// scores[row][block] = rows[row] . the block's summary, at least for the blocks in `wanted`.
  void score(const T *rows, Index count, Range wanted, T *scores) const {
    for (Index strip = wanted.begin / kStripBlocks; strip * kStripBlocks < wanted.end; ++strip) {
      T *const columns = columns_ + strip * features_ * kStripBlocks;
      if (!isPacked_[strip])
        packStrip(piece(strip, kStripBlocks, blocks), columns), isPacked_[strip] = true;
      multiplyRows<DenseTile>(count, Scalars<T>{rows, features_, 1},
                              StridedRows<T>{columns, kStripBlocks}, features_,
                              scores + strip * kStripBlocks, stride(), false);
    }
  }

  /// Of the rows of `scores`.
  Index stride() const { return paddedStride<T>(strips * kStripBlocks); }

private:
  void packStrip(Range own, T *columns) const {
    const Index given = clamped(summaries_.values.size[2] - own.begin, 0, own.size());
    const Matrix values = matrixOf(summaries_.values, head_.batch, head_.keyHead);
    const Index ahead = clamped(summaries_.values.size[2] - own.end, 0, kStripBlocks);
    for (Index n = 0; n < ahead; ++n) // in decoding they come from memory
      prefetchRow(static_cast<const T *>(values.data) + values.at(own.end + n, 0).offset,
                  features_);
    if (given > 0)
      pack(values.at(own.begin, 0).transposed(), features_, given, columns, kStripBlocks,
           kStripBlocks);
    else
      zero(columns, features_ * kStripBlocks);
    const auto isUnhidden = [&](Index key) { return !head_.isMasked(key); };
    for (Index n = 0; n < own.size(); ++n)
      if (n >= given || isStale(own.begin + n)) {
        summariser_.summarise(keys(own.begin + n), isUnhidden, fresh_);
        for (Index d = 0; d < features_; ++d)
          columns[d * kStripBlocks + n] = fresh_[d];
      }
  }

  /// As when a KV cache that was allocated ahead has since been filled further.
  bool isStale(Index block) const {
    const Range own = keys(block);
    Index count = own.size();
    for (Index key = own.begin; key < own.end && head_.problem.keyMask.data; ++key)
      count -= head_.isMasked(key);
    const Tensor &counts = summaries_.counts;
    return count !=
           element<std::int64_t>(counts, head_.batch * counts.stride[2] + block * counts.stride[3]);
  }

  const Head &head_;
  const Summaries &summaries_;
  const Summariser<T> &summariser_;
  const Index features_;
  const Buffer<T> columns_, fresh_;
  const Buffer<bool> isPacked_;
};

} // namespace
} // namespace popsparse_py::cpu
