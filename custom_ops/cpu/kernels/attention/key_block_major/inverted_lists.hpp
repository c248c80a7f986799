// For a tile of queries, which of them list each block of keys. A block is then packed once, and
// meets all its queries in one product.
#pragma once

#include "../block_indices.hpp"

namespace popsparse_py::cpu {
namespace {

constexpr Index kBatchRows = 48; // queries that meet a block at a time

/// A tile is as small as still gives each block enough queries to repay its packing.
inline Index tileQueries(const Head &head) {
  constexpr Index queriesPerBlock = 96, fewest = 256, mostBytes = 24 << 20;
  const BlockLists lists(head);
  const Index bytes = 4 * (lists.length + 3 * greater(head.dim, head.valueDim) + 16);
  const Index wanted = greater(fewest, queriesPerBlock * lists.blocks / lists.length);
  return clamped(mostBytes / bytes, 1, wanted);
}

class InvertedLists {
public:
  InvertedLists(const Head &head, Index mostQueries)
      : lists(head), ends_(lists.blocks), latest_(lists.blocks),
        capacity_(mostQueries * lesser(lists.length, lists.blocks)), rows_(capacity_ + kBatchRows),
        listed_(lesser(lists.blocks, capacity_)), distinct_(capacity_), counts_(mostQueries) {}

  const BlockLists lists;
  Range queries = {0, 0};

  /// A counting sort, which also drops repeats. It reads each index once, so it stays in bounds
  /// even if another thread changes them meanwhile.
  void invert(Range tile) {
    queries = tile;
    zero<std::int32_t>(ends_, lists.blocks);
    std::fill_n(&latest_[0], lists.blocks, -1);
    Index total = 0;
    for (std::int32_t row = 0; row < tile.size(); ++row) {
      const Index before = total;
      const Index list = (tile.begin + row) / lists.height;
      lists.expect(list + 4);
      lists.forEachBlock(list, [&](Index block) {
        if (latest_[block] != row)
          latest_[block] = row, ++ends_[block], distinct_[total++] = std::int32_t(block);
      });
      counts_[row] = std::int32_t(total - before);
    }
    listedCount_ = 0;
    for (std::int32_t block = 0, start = 0; block < lists.blocks; ++block)
      if (const std::int32_t count = ends_[block]) {
        listed_[listedCount_++] = block;
        ends_[block] = start, start += count;
      }
    for (Index row = 0, n = 0; row < tile.size(); ++row)
      for (const Index end = n + counts_[row]; n < end; ++n)
        rows_[ends_[distinct_[n]]++] = std::int32_t(row);
    zero(rows_ + total, kBatchRows);
  }

  /// The blocks that some query lists, in rising order.
  Index listedCount() const { return listedCount_; }
  Range keys(Index n) const { return lists.keys(listed_[n]); }

  /// The n-th of those blocks' queries, as places in `rows()`.
  Range places(Index n) const { return {n ? ends_[listed_[n - 1]] : 0, ends_[listed_[n]]}; }
  /// Queries, counted from the tile's first: block after block, and rising within each. A batch of
  /// zeros follows, so that prefetching stays in bounds.
  const std::int32_t *rows() const { return rows_; }

private:
  const Buffer<std::int32_t> ends_, latest_; // for each block
  const Index capacity_;
  const Buffer<std::int32_t> rows_, listed_, distinct_, counts_;
  Index listedCount_ = 0;
};

} // namespace
} // namespace popsparse_py::cpu
