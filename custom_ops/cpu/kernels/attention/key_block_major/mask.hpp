// Which of a few consecutive keys each query attends to, by the layout, the key mask and the
// segments.
#pragma once

#include "../query_panels.hpp"

namespace popsparse_py::cpu {
namespace {

/// Bits stand for the keys. It is quickest when asked about queries in rising order.
class BlockMask {
public:
  BlockMask(const Layout &layout, const Head &head)
      : layout_(layout), head_(head), panels_(layout, head),
        hasSegments_(head.problem.kSegments.data) {}

  /// Finds keys that the layout keeps for all these queries, as it does most under causality.
  void startTile(Range queries) {
    const Range rows = panels_.blockRows(queries);
    Range cols = {0, layout_.cols};
    for (Index row = rows.begin; row < rows.end && cols.size() > 0; ++row) {
      const Range run = longestFullRun(panels_.blocks(row));
      cols = {greater(cols.begin, run.begin), lesser(cols.end, run.end)};
    }
    common_ = {cols.begin * layout_.blockWidth, cols.end * layout_.blockWidth};
  }

  /// At most 64 keys.
  void start(Range keys) {
    keys_ = keys, firstCol_ = keys.begin / layout_.blockWidth, queries_ = {0, 0};
    unhidden_ = lowBits(keys.size());
    for (Index n = 0; n < keys.size() && head_.problem.keyMask.data; ++n)
      unhidden_ ^= std::uint64_t(head_.isMasked(keys.begin + n)) << n;
    if (hasSegments_)
      enterSegment(head_.keySegment(keys.begin));
  }

  std::uint64_t unhidden() const { return unhidden_; }

  /// Whether each query of the tile sees just the unmasked keys, so that none need be asked about.
  bool isAlikeForAll() const {
    return !hasSegments_ && keys_.begin >= common_.begin && keys_.end <= common_.end;
  }

  POPSPARSE_INLINE std::uint64_t seenBy(Index query) {
    if (query < queries_.begin || query >= queries_.end)
      readLayout(query);
    if (hasSegments_ && head_.querySegment(query) != segment_)
      enterSegment(head_.querySegment(query));
    return kept_ & inSegment_;
  }

private:
  /// In block columns.
  Range longestFullRun(Range blocks) const {
    Range longest = {0, 0}, run = {0, 0};
    for (Index block = blocks.begin; block < blocks.end; ++block)
      if (const Index col = layout_.blockCols[block]; !panels_.tile(block)) {
        run = {col == run.end ? run.begin : col, col + 1};
        longest = run.size() > longest.size() ? run : longest;
      }
    return longest;
  }

  /// The answer holds for the query's whole block row, unless a tile has a part in it.
  void readLayout(Index query) {
    const Index height = layout_.blockHeight, width = layout_.blockWidth, row = query / height;
    const Range blocks = panels_.blocks(row);
    queries_ = {row * height, (row + 1) * height};
    kept_ = 0;
    for (Index block = panels_.find(blocks, firstCol_); block < blocks.end; ++block) {
      const Index left = layout_.blockCols[block] * width, first = greater(left, keys_.begin);
      const Index count = lesser(left + width, keys_.end) - first;
      if (count <= 0)
        break;
      std::uint64_t bits = lowBits(count);
      if (const std::uint8_t *tile = panels_.tile(block)) {
        bits = readBits(tile, (query - row * height) * width + first - left, count);
        queries_ = {query, query + 1};
      }
      kept_ |= bits << (first - keys_.begin);
    }
    kept_ &= unhidden_;
  }

  void enterSegment(std::int64_t segment) {
    segment_ = segment, inSegment_ = 0;
    for (Index n = 0; n < keys_.size(); ++n)
      inSegment_ |= std::uint64_t(head_.keySegment(keys_.begin + n) == segment) << n;
  }

  const Layout &layout_;
  const Head &head_;
  const QueryPanels panels_;
  const bool hasSegments_;
  Range keys_ = {0, 0}, queries_ = {0, 0}; // `kept_` is known for these queries
  Range common_ = {0, 0};                  // keys that the layout keeps for the whole tile
  Index firstCol_ = 0;
  std::int64_t segment_ = 0;
  std::uint64_t unhidden_ = 0, kept_ = 0, inSegment_ = ~std::uint64_t(0);
};

} // namespace
} // namespace popsparse_py::cpu
