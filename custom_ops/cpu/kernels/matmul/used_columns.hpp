// The block columns that hold a stored block. A product needs its dense operand only there.
#pragma once

#include "../common/sparse_rows.hpp"

namespace popsparse_py::cpu {
namespace {

/// Numbers the block columns of some blocks from 0, in order.
class UsedColumns {
public:
  UsedColumns(const SparseRows &sparse, Range blocks)
      : words_(ceilDiv(sparse.gridCols(), 64)), bits_(words_), before_(words_) {
    zero<std::uint64_t>(bits_, words_);
    const Index all = sparse.gridCols();
    Index seen = 0;
    for (Index block = blocks.begin; block < blocks.end && seen < all; ++block) {
      const std::uint32_t column = sparse.blockColumn(block);
      seen += ~bits_[column / 64] >> column % 64 & 1;
      bits_[column / 64] |= std::uint64_t(1) << column % 64;
    }
    for (Index word = 0; word < words_; ++word) {
      before_[word] = std::int32_t(count_);
      count_ += __builtin_popcountll(bits_[word]);
    }
  }

  Index count() const { return count_; }

  std::int32_t numberOf(std::uint32_t column) const {
    const std::uint64_t earlier = (std::uint64_t(1) << column % 64) - 1;
    return before_[column / 64] + __builtin_popcountll(bits_[column / 64] & earlier);
  }

private:
  const Index words_;
  const Buffer<std::uint64_t> bits_;
  const Buffer<std::int32_t> before_; // how many bits the earlier words hold
  Index count_ = 0;
};

/// Calls `f` with the matrix, less its empty block columns if that saves time. The dense operand
/// has `length` elements for each column.
template <class F> void withoutEmptyColumns(const SparseRows &sparse, Index length, const F &f) {
  // Numbering a block costs about as much as packing 8 elements.
  const Range blocks = sparse.blocksOf({0, sparse.bandCount()});
  if (double(sparse.cols) * length < 8.0 * blocks.size() + 1024)
    return f(sparse);
  // Scattered columns are packed more slowly than a run of them.
  const UsedColumns used(sparse, blocks);
  if (used.count() * (sparse.width + 4) >= sparse.cols)
    return f(sparse);
  const Buffer<std::int32_t> numbers(blocks.size()), sources(used.count());
  for (Index block = blocks.begin; block < blocks.end; ++block) {
    const std::int32_t column = sparse.blockColumn(block), number = used.numberOf(column);
    numbers[block - blocks.begin] = number;
    sources[number] = column;
  }
  f(SparseRows(sparse, numbers, sources, used.count()));
}

} // namespace
} // namespace popsparse_py::cpu
