// One head's block indices. They are user data, so any value must be safe.
#pragma once

#include "../simd/prefetch.hpp"
#include "head.hpp"

#include <algorithm>

namespace popsparse_py::cpu {
namespace {

class BlockLists {
public:
  explicit BlockLists(const Head &head)
      : height(head.problem.qBlockSize), width(head.problem.kvBlockSize),
        length(head.problem.indices.size[3]), blocks(ceilDiv(head.problem.k.size[2], width)),
        keyCount_(head.problem.k.size[2]), rows_(head.problem.indices.size[2]),
        indices_(matrixOf(head.problem.indices, head.batch,
                          head.problem.indices.size[1] == head.problem.q.size[1] ? head.head
                                                                                 : head.keyHead)) {}

  const Index height, width; ///< Of a block.
  const Index length;        ///< Of a list.
  const Index blocks;        ///< That exist.

  bool exist() const { return indices_.data; }
  Range keys(Index block) const { return piece(block, width, keyCount_); }

  /// How many entries the lists of any `queries` neighbours can have.
  Index mostBlocks(Index queries) const { return (ceilDiv(queries - 1, height) + 1) * length; }

  /// Starts to fetch a row's list, if there is such a row.
  void expect(Index row) const {
    const Index bytes = indices_.dtype == DType::Int32 ? 4 : 8;
    if (row < rows_ && indices_.colStride == 1)
      prefetchRow(static_cast<const char *>(indices_.data) + indices_.at(row, 0).offset * bytes,
                  length * bytes);
  }

  /// Calls `f(block)` for each entry of a row's list that names a block, repeats included.
  template <class F> POPSPARSE_INLINE void forEachBlock(Index row, const F &f) const {
    const auto read = [&](const auto *list) __attribute__((always_inline)) {
      list += indices_.at(row, 0).offset;
      for (Index n = 0; n < length; ++n)
        if (const Index block = list[n * indices_.colStride]; block >= 0 && block < blocks)
          f(block);
    };
    if (indices_.dtype == DType::Int32)
      read(static_cast<const std::int32_t *>(indices_.data));
    else
      read(static_cast<const std::int64_t *>(indices_.data));
  }

private:
  const Index keyCount_, rows_;
  const Matrix indices_;
};

/// Sorts items by their bits from `shift` up, a number below `end`. Returns where they then lie: in
/// `items` or in `spare`.
inline std::uint64_t *sortByBlock(std::uint64_t *items, std::uint64_t *spare, Index count,
                                  int shift, Index end) {
  constexpr Index digits = 256, fewest = 48; // a radix sort has no branch to mispredict
  if (std::is_sorted(items, items + count))
    return items;
  if (count < fewest) {
    std::sort(items, items + count);
    return items;
  }
  for (; end > 1; end = ceilDiv(end, digits), shift += 8, std::swap(items, spare)) {
    Index starts[digits + 1] = {};
    for (Index n = 0; n < count; ++n)
      ++starts[(items[n] >> shift) % digits + 1];
    for (Index digit = 1; digit < digits; ++digit)
      starts[digit] += starts[digit - 1];
    for (Index n = 0; n < count; ++n)
      spare[starts[(items[n] >> shift) % digits]++] = items[n];
  }
  return items;
}

} // namespace
} // namespace popsparse_py::cpu
