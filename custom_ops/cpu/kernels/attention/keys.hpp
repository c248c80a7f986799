// Which keys a panel of queries sees. The layout, the key mask and the segments all end here, as
// one list of keys with a bit for each query; a key that no query sees is never read.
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
        offsets_(layout.rowOffsets + groupOf(layout, head) * gridRows_) {}

  Index count() const { return ceilDiv(layout_.rows, kPanelQueries); }
  Range queries(Index panel) const { return piece(panel, kPanelQueries, layout_.rows); }
  Range blocks(Index blockRow) const { return {offsets_[blockRow], offsets_[blockRow + 1]}; }

  Range blockRows(Range rows) const {
    return {rows.begin / layout_.blockHeight, ceilDiv(rows.end, layout_.blockHeight)};
  }

  /// The n-th of `parts` ranges of panels with about as many stored elements.
  Range share(Index n, Index parts) const {
    return shareOfWork(n, parts, count(), [&](Index panel) {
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
  static Index groupOf(const Layout &layout, const Head &head) {
    const Index perSample = layout.groups / layout.samples;
    return (layout.samples > 1 ? head.batch * perSample : 0) + (perSample > 1 ? head.head : 0);
  }

  const Layout &layout_;
  const Index gridRows_;
  const std::int32_t *const offsets_;
};

/// Some of a panel's keys, in rising order.
struct KeyChunk {
  const std::int32_t *keys;
  const QueryBits *seenBy;
  Index count;

  /// Calls `f(run)` for each run of consecutive keys within `range`, by position in the chunk.
  template <class F> void forEachRun(Range range, const F &f) const {
    const Index last = range.end - 1;
    for (Index first = range.begin, end; first <= last; first = end) {
      end = keys[last] - keys[first] == last - first ? last + 1 : first + 1;
      while (end <= last && keys[end] == keys[end - 1] + 1)
        ++end;
      f(Range{first, end});
    }
  }

  /// Copies these keys' rows of `from` into scratch.
  template <class T>
  void packRows(const Matrix &from, Index cols, T *to, Index stride, Index paddedCols = 0) const {
    forEachRun({0, count}, [&](Range run) {
      pack(from.at(keys[run.begin], 0), run.size(), cols, to + run.begin * stride, stride,
           paddedCols);
    });
  }
};

class KeyList {
public:
  /// With room for any of `range`.
  KeyList(const Layout &layout, const Attention &problem, const QueryPanels &panels, Range range)
      : layout_(layout), problem_(problem), panels_(panels), mostBlocks_(panels.mostBlocks(range)),
        capacity_(lesser(mostBlocks_ * layout.blockWidth, layout.cols)), entries_(mostBlocks_),
        keys_(capacity_), seenBy_(capacity_) {}

  /// `queries` are a panel's, or some of those.
  void collect(Index batch, Range queries) {
    count_ = 0;
    if (queries.size() == 1 && layout_.blockHeight == 1 && layout_.blockWidth == 1)
      collectElements(panels_.blocks(queries.begin));
    else
      collectBlocks(queries);
    if (problem_.keyMask.data || problem_.kSegments.data)
      applySampleMasks(batch, queries);
  }

  /// The position after the last key.
  Index end() const { return count_ ? keys_[count_ - 1] + 1 : 0; }

  /// Calls `f(chunk)` for pieces of at most `most` keys, of nearly equal size.
  template <class F> void forEachChunk(Index most, const F &f) const {
    const Index step = count_ <= most ? count_ : ceilDiv(count_, ceilDiv(count_, most));
    for (Index first = 0; first < count_; first += step)
      f(KeyChunk{keys_ + first, seenBy_ + first, lesser(step, count_ - first)});
  }

private:
  struct Entry {
    std::int32_t col, row, block;
  };

  void collectElements(Range blocks) {
    count_ = blocks.size();
    for (Index n = 0; n < count_; ++n)
      keys_[n] = layout_.blockCols[blocks.begin + n], seenBy_[n] = 1;
  }

  void collectBlocks(Range queries) {
    const Range rows = panels_.blockRows(queries);
    Entry *const entries = entries_;
    Index blocks = 0;
    for (Index row = rows.begin; row < rows.end; ++row)
      for (Index block = panels_.blocks(row).begin; block < panels_.blocks(row).end; ++block)
        entries[blocks++] = {layout_.blockCols[block], std::int32_t(row), std::int32_t(block)};
    if (rows.size() > 1)
      std::sort(entries, entries + blocks,
                [](const Entry &a, const Entry &b) { return a.col < b.col; });
    for (Index n = 0; n < blocks;) {
      const Range keys = piece(entries[n].col, layout_.blockWidth, layout_.cols);
      QueryBits *const seenBy = seenBy_ + count_;
      zero(seenBy, keys.size());
      for (const std::int32_t col = entries[n].col; n < blocks && entries[n].col == col; ++n)
        addBlock(entries[n], queries, seenBy, keys.size());
      keepSeen(keys, seenBy);
    }
  }

  void addBlock(const Entry &entry, Range queries, QueryBits *seenBy, Index keys) const {
    const Index height = layout_.blockHeight, top = entry.row * height;
    const Index first = greater(top, queries.begin),
                count = lesser(top + height, queries.end) - first;
    const Index lane = first - queries.begin, id = layout_.tileIds[entry.block];
    if (id == kFullTile) {
      for (Index key = 0; key < keys; ++key)
        seenBy[key] |= lowBits(count) << lane;
      return;
    }
    const std::uint8_t *tile =
        layout_.transposedTiles + id * ceilDiv(height * layout_.blockWidth, 32) * 4;
    for (Index key = 0; key < keys; ++key)
      seenBy[key] |= readBits(tile, key * height + first - top, count) << lane;
  }

  /// Appends without a branch: an unseen key is overwritten by the next.
  void append(Index &count, Index key, QueryBits bits) const {
    keys_[count] = std::int32_t(key);
    seenBy_[count] = bits;
    count += bits != 0;
  }

  void keepSeen(Range keys, const QueryBits *seenBy) {
    Index count = count_;
    for (Index key = keys.begin; key < keys.end; ++key)
      append(count, key, seenBy[key - keys.begin]);
    count_ = count;
  }

  template <class Element> static Element at(const Tensor &tensor, Index batch, Index position) {
    return element<Element>(tensor, batch * tensor.stride[2] + position * tensor.stride[3]);
  }

  void applySampleMasks(Index batch, Range queries) {
    Index count = 0;
    std::int64_t segment = 0;
    QueryBits inSegment = ~QueryBits(0);
    for (Index n = 0; n < count_; ++n) {
      const Index key = keys_[n];
      if (problem_.kSegments.data &&
          (n == 0 || at<std::int64_t>(problem_.kSegments, batch, key) != segment)) {
        segment = at<std::int64_t>(problem_.kSegments, batch, key);
        inSegment = 0;
        for (Index lane = 0; lane < queries.size(); ++lane)
          inSegment |= QueryBits(at<std::int64_t>(problem_.qSegments, batch,
                                                  queries.begin + lane) == segment)
                       << lane;
      }
      const bool hidden = problem_.keyMask.data && !at<std::uint8_t>(problem_.keyMask, batch, key);
      append(count, key, hidden ? 0 : seenBy_[n] & inSegment);
    }
    count_ = count;
  }

  const Layout &layout_;
  const Attention &problem_;
  const QueryPanels &panels_;
  const Index mostBlocks_, capacity_;
  const Buffer<Entry> entries_;
  const Buffer<std::int32_t> keys_;
  const Buffer<QueryBits> seenBy_;
  Index count_ = 0;
};

} // namespace
} // namespace popsparse_py::cpu
