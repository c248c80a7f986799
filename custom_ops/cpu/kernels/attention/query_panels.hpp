// The rows of a layout as one head of attention sees them.
#pragma once

#include "head.hpp"

#include <algorithm>

namespace popsparse_py::cpu {
namespace {

using QueryBits = std::uint64_t;
constexpr Index kPanelQueries = 64;
constexpr Index kFewQueries = 8; // up to which they are taken one by one

constexpr QueryBits lowBits(Index count) {
  return count >= 64 ? ~QueryBits(0) : (QueryBits(1) << count) - 1;
}

/// The panels of queries of the group of a layout that a head uses.
class QueryPanels {
public:
  QueryPanels(const Layout &layout, const Head &head)
      : layout_(layout), gridRows_(ceilDiv(layout.rows, layout.blockHeight)),
        offsets_(layout.rowOffsets + groupOf(layout, head) * gridRows_),
        selects_(head.problem.indices.data) {}

  Index count() const { return ceilDiv(layout_.rows, kPanelQueries); }
  Range queries(Index panel) const { return piece(panel, kPanelQueries, layout_.rows); }
  Range blocks(Index blockRow) const { return {offsets_[blockRow], offsets_[blockRow + 1]}; }

  Range blockRows(Range rows) const {
    return {rows.begin / layout_.blockHeight, ceilDiv(rows.end, layout_.blockHeight)};
  }

  /// The first stored block of a block row whose column is `col` or more, or the end of that row.
  Index find(Range blocks, Index col) const {
    const std::int32_t *const cols = layout_.blockCols;
    if (blocks.size() == 0 || col <= cols[blocks.begin])
      return blocks.begin;
    const Index ifNoGaps = blocks.begin + col - cols[blocks.begin];
    if (ifNoGaps < blocks.end && cols[ifNoGaps] == col)
      return ifNoGaps;
    return std::lower_bound(cols + blocks.begin, cols + lesser(ifNoGaps, blocks.end), col) - cols;
  }

  /// A block's row-major bits, or null if it is full.
  const std::uint8_t *tile(Index block) const { return tileIn(layout_.tiles, block); }
  const std::uint8_t *transposedTile(Index block) const {
    return tileIn(layout_.transposedTiles, block);
  }

  /// The n-th of `parts` ranges of panels with about as much work.
  Range share(Index n, Index parts) const {
    return shareOfWork(n, parts, count(), [&](Index panel) {
      if (selects_)
        return panel;
      const Index height = layout_.blockHeight, row = lesser(panel * kPanelQueries, layout_.rows);
      const Index inside = row % height ? row % height * blocks(row / height).size() : 0;
      return offsets_[row / height] * height + inside + panel;
    });
  }

  Index mostBlocks(Range panels) const {
    Index most = 0;
    for (Index panel = panels.begin; panel < panels.end; ++panel) {
      const Range rows = blockRows(queries(panel));
      most = greater(most, offsets_[rows.end] - offsets_[rows.begin]);
    }
    return most;
  }

private:
  const std::uint8_t *tileIn(const std::uint8_t *pool, Index block) const {
    const Index id = layout_.tileIds[block];
    const Index bytes = ceilDiv(layout_.blockHeight * layout_.blockWidth, 32) * 4;
    return id == kFullTile ? nullptr : pool + id * bytes;
  }

  static Index groupOf(const Layout &layout, const Head &head) {
    const Index perSample = layout.groups / layout.samples;
    return (layout.samples > 1 ? head.batch * perSample : 0) + (perSample > 1 ? head.head : 0);
  }

  const Layout &layout_;
  const Index gridRows_;
  const std::int32_t *const offsets_;
  const bool selects_;
};

} // namespace
} // namespace popsparse_py::cpu
